"""One candidate's trial, from its claims to its verdict."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from deploytool.boxes.detections import Detections
from deploytool.boxes.outputs import FinalBoxes
from deploytool.boxes.suppress import candidates, postprocess
from deploytool.compare.budgets import FEWEST_EXCUSES
from deploytool.compare.closeness import score_slack
from deploytool.compare.heads import HeadDifference
from deploytool.compare.judging import Judge
from deploytool.compare.matching import match
from deploytool.data.batches import Batch, with_pixels, without_pixels
from deploytool.parity.accuracy import Scorecard
from deploytool.parity.caps import CapTally
from deploytool.parity.claims import EXPORT_AGAIN, Claims, nms_missing
from deploytool.parity.diagnosis.causes import Evidence, likely_causes, malformations
from deploytool.parity.diagnosis.sample import Sample
from deploytool.parity.diagnosis.stages import fault_in
from deploytool.parity.duplicates import DuplicateTally
from deploytool.parity.extras import ExtrasTally
from deploytool.parity.gallery import Gallery
from deploytool.parity.halves import HEAD_IMAGES, probe_halves
from deploytool.parity.limits import broken_limits
from deploytool.parity.probes import Outcome, ProbeJudge
from deploytool.parity.reference import Expected, Reference
from deploytool.parity.results import Cause, Comparison, Finding, Run, Stage, Unexercised
from deploytool.parity.tally import Tally
from deploytool.runs.probe_images import BusiestImages, probed_corner
from deploytool.runs.subject import Crash, HeadOutput, Output, Subject
from deploytool.spec.frozen import flag
from deploytool.spec.preprocess import Preprocess
from deploytool.spec.tensors import Precision
from deploytool.spec.tolerances import TOLERANCES, overridden, tolerances_for

Truth = HeadOutput | FinalBoxes


def run_of(subject: Subject) -> Run:
    facts = subject.facts
    recorded_from = facts.label if subject.probed_tensor else None
    return Run(
        subject.label, facts.runtime, facts.runtime_version, facts.emulated, recorded_from, subject.is_current
    )


@dataclass(frozen=True, eq=False)
class _ProbedImage:
    image: Batch  # without its pixels
    truth: Expected
    corner: Sequence[float]


class Trial:
    def __init__(
        self,
        reference: Subject,
        candidate: Subject,
        claims: Claims,
        precision: Precision,
        overrides: Mapping[str, float | None],
        scorecard: Scorecard | None = None,
    ) -> None:
        """`overrides` holds the tolerance options."""
        spec = claims.settings.suppression
        candidate.require_threshold(spec.conf)
        head = reference.facts.head or claims.head  # a contract cannot claim its way to wider limits
        one_to_one = reference.facts.one_to_one or bool(head and head.one_to_one)
        tolerances = overridden(tolerances_for(precision, one_to_one), overrides)
        self._judge = Judge(spec, tolerances, may_excuse=not claims.lacks_nms)
        self._exact_judge = Judge(spec, overridden(TOLERANCES["fp32"], overrides))
        self.candidate, self.claims = candidate, claims
        self.tally = Tally(self._judge, reference.facts.input_size)
        lowest = max(spec.conf, tolerances.faint_score)
        floor = min(
            spec.conf - score_slack(spec.conf, tolerances), lowest - score_slack(lowest, tolerances.ceiling())
        )
        self._reference = Reference(reference, spec, max(0, float(floor)))
        self._precision, self._scorecard = precision, scorecard
        self._overridden = any(value is not None for value in overrides.values())
        self._gallery, self._sample = Gallery(tolerances), Sample(spec)
        self._extras = ExtrasTally(
            tolerances, may_lack=bool(claims.contract and claims.contract.outputs == "flat")
        )
        self._duplicates = DuplicateTally(claims.settings)
        self._caps = CapTally(reference, candidate, claims, self._judge)
        self._busiest = BusiestImages(max(candidate.probed_batch, HEAD_IMAGES))
        self._probed: _ProbedImage | None = None
        self._saw_suppression = False
        self._audited = [
            Finding(found.code, f"{found.message} (at {found.location})", found.fix)
            for found in candidate.defects()
        ]
        # Each with the first image that showed it.
        self._defects: dict[str, str] = {}
        self._crash: tuple[str, str] | None = None
        self._broken: dict[str, str] = {}

    def add(self, image: Batch, truth: Truth, output: Output) -> None:
        (file,), (placement,) = image.files, image.placements
        spec, tolerances = self._judge.spec, self._judge.tolerances
        expected, anchors = self._reference.read(truth)
        self._reference.note(truth, expected)
        is_busiest, recorded = self._busiest.add(image, len(expected)), self.candidate.probed_tensor
        if image.digests[0] == recorded if recorded else is_busiest:
            corner = probed_corner(output, self.candidate.facts.input_size)
            self._probed = _ProbedImage(without_pixels(image), (expected, anchors), corner)
        if anchors and not self._saw_suppression:
            unsuppressed = candidates(anchors, spec)[: spec.max_det]
            matched = len(match(unsuppressed, expected, tolerances).iou)
            self._saw_suppression = matched < len(unsuppressed) - FEWEST_EXCUSES
        actual = expected[:0] if isinstance(output, Crash) else self._boxes_of(output)
        judged = self._judge(expected, actual, anchors)
        self.tally.add(judged)
        self._caps.add(image, truth, anchors, output, judged)
        self._gallery.add(file, judged)
        if self._scorecard:
            self._scorecard.add(placement, expected, actual)
        if isinstance(output, Crash):
            self._crash = self._crash or (output.message, file.name)
            return
        self._extras.add(file.name, judged, anchors, (truth.prototypes, output.prototypes))
        self._sample.add(file, placement, judged, None if isinstance(truth, FinalBoxes) else truth)
        self._duplicates.add(actual)
        if isinstance(output, FinalBoxes):
            self._defects = dict.fromkeys(output.defects(), file.name) | self._defects
            # Against a raw head, only an excused box can break a limit unnoticed.
            if isinstance(truth, FinalBoxes) or judged.excused or judged.tail:
                size = self.candidate.facts.input_size
                for name, proof in broken_limits(actual, self.claims.settings, tolerances, size):
                    self._broken.setdefault(name, f"{proof} on '{file.name}'")

    def _boxes_of(self, output: Truth) -> Detections:
        if isinstance(output, FinalBoxes):
            return output.detections
        spec = self._judge.spec
        return (candidates if self.claims.lacks_nms else postprocess)(output.above(spec.conf), spec)

    def findings_without_matching(self) -> list[Finding]:
        """Those that hold however few boxes there were to compare."""
        findings = [
            *self._audited,
            *self.claims.findings,
            *self._reference.implausibilities(),
            *self._caps.findings(),
        ]
        for defect, image in self._defects.items():
            message = f"the candidate returns {defect}, first on '{image}'"
            findings.append(Finding("malformed-output", message, "export the model again"))
        reported = self._reference.subject.facts.head and self.tally.counts.differing_images
        for name, proof in () if reported else self._broken.items():
            message = f"{flag(name)} should be {getattr(self._judge.spec, name)}, but it returns {proof}"
            findings.append(Finding("limit-broken", message, EXPORT_AGAIN))
        if self._crash:
            message = "{}; first in the batch with '{}'".format(*self._crash)
            findings.append(Finding("candidate-crashed", message, "see what the probes found"))
        return findings

    def conclude(self, preprocess: Preprocess) -> Comparison:
        tally, claims = self.tally, self.claims
        accuracy, against_labels = self._scorecard.conclude() if self._scorecard else (None, [])
        findings = self.findings_without_matching()
        if claims.lacks_nms:
            cause = Cause(
                "nms-missing", "nothing suppresses its boxes", "deploytool export MODEL -o OUT.onnx"
            )
            examined = _Examination([], [], [cause], (), None)
        else:
            examined = self._examine(preprocess)
        findings += [*examined.findings, *against_labels]
        unproven = not (self.candidate.facts.has_nms or claims.lacks_nms or self._judge.spec.nms == "none")
        shown = any(cause.code == "nms-missing" for cause in examined.causes)
        crowds = {outcome.probe.status for outcome in examined.probes if outcome.probe.name == "crowd"}
        if unproven and (shown or not (self._saw_suppression or "passed" in crowds)):
            findings.insert(len(self._audited), nms_missing(self.candidate.label, certain=shown))
        # A defect that the graph shows needs no theory.
        causes = [Cause(found.code, found.message, found.hint) for found in self._audited] or examined.causes
        # When a tail is too long, its images are the worst.
        worst, excused = self._gallery.images(real=True), self._gallery.images(real=False)
        if not worst and tally.budgets.long_tail():
            worst, excused = (
                tuple(image for image in excused if bool(image.tail) == kept) for kept in (True, False)
            )
        return Comparison(
            candidate=run_of(self.candidate),
            passed=not findings,
            findings=tuple(findings),
            diagnosis=tuple(causes),
            fault_in=examined.stages,
            judged_by="raw head" if self._reference.subject.facts.head else "final boxes",
            precision=self._precision,
            tolerances=self._judge.tolerances,
            tolerances_overridden=self._overridden,
            settings=claims.settings,
            declared=claims.contract.suppression.model_dump() if claims.contract else {},
            in_graph=self.candidate.facts.in_graph,
            caps=self.candidate.facts.caps,
            caps_reached=self._caps.reached,
            caps_in_force=self._caps.in_force,
            observed_in_reference=tally.reference,
            observed_in_candidate=tally.candidate,
            counts=tally.counts,
            reasons=dict((+tally.reasons).most_common()),
            drift=tally.drift,
            distributions=tally.distributions(),
            probes=tuple(outcome.probe for outcome in examined.probes),
            accuracy=accuracy,
            worst_images=worst,
            excused_images=excused,
            not_verified=(
                *["decoding"] * self._reference.shares_decoding,
                "preprocessing",
                *self._extras.not_verified(),
            ),
            unexercised=self._unexercised(examined.heads),
        )

    def _examine(self, preprocess: Preprocess) -> "_Examination":
        """Judges the sample as a whole, runs the probes, and looks for the cause of what fails."""
        judge, settings, reference = self._judge, self.claims.settings, self._reference.subject
        wrong_extras = list(self._extras.findings())
        proven = reference.facts.head is not None
        differences = list(self.tally.findings(proven, settings.names or (), bool(wrong_extras)))
        halves = probe_halves(reference, self.candidate, settings, self._busiest, judge, self._exact_judge)
        on_inputs = list(self._probe_inputs(preprocess))

        findings = [*differences, *wrong_extras]
        causes: list[Cause] = []
        # A probe that fails for a fault which is known already adds nothing. The surest come first.
        for probe in (*halves.outcomes, *on_inputs):
            if probe.finding and not (probe.may_echo and (findings or self.claims.findings)):
                findings.append(probe.finding)
                causes += filter(None, [probe.cause])
        findings += [] if differences else self._duplicates.findings()
        stages: tuple[Stage, ...] = ()
        # Boxes that are lost to a crash, the batch or one path would mislead every theory.
        if not self._crash and not any(cause.code in ("batch-position", "one-path") for cause in causes):
            cases = self._sample.cases() if differences else []
            stages = fault_in(self._sample.differing() if differences else [], halves, judge, preprocess)
            evidence = Evidence(
                self.claims, reference.facts, self.candidate.facts, judge, cases, self.tally, stages, halves
            )
            causes = [*(self._caps.causes(self.tally.counts) or likely_causes(evidence)), *causes]
        causes += list(malformations(self._defects, causes))
        return _Examination([*on_inputs, *halves.outcomes], findings, causes, stages, halves.heads)

    def _probe_inputs(self, preprocess: Preprocess) -> Iterator[Outcome]:
        assert self._probed
        candidate, reference = self.candidate, self._reference
        judge = ProbeJudge(self._judge, self._boxes_of, self._defects)
        blank = reference.read_probe(reference.subject.on_blank(preprocess))
        yield judge.blank(candidate.on_blank(preprocess), blank)
        yield judge.positions(candidate.at_each_position(self._busiest))
        image, corner = with_pixels(self._probed.image), self._probed.corner
        if paths := candidate.on_each_path(image):
            yield judge.paths(paths, self._probed.truth, image.files[0].name)
        if sizes := candidate.at_other_sizes(image, corner):
            truths = {
                size: reference.read_probe(reference.subject.at_size(image, corner, size)) for size in sizes
            }
            yield judge.sizes(sizes, truths)

    def _unexercised(self, heads: HeadDifference | None) -> Unexercised:
        head = self.claims.head
        sizes: tuple[str, ...]
        if heads is not None:
            classes, sizes = heads.unread, ()
        else:
            count = head.classes if head else len(self.claims.settings.names or ())
            classes, sizes = (
                tuple(range(count)),
                self.tally.unseen_sizes(max(self.candidate.facts.input_size)),
            )
        objects = [index for index in classes if not head or index != head.background]
        return Unexercised(self.tally.unseen_classes(objects), sizes)


@dataclass(frozen=True)
class _Examination:
    probes: Sequence[Outcome]
    findings: Sequence[Finding]
    causes: Sequence[Cause]
    stages: tuple[Stage, ...]
    heads: HeadDifference | None
