"""One candidate's trial, from its claims to its verdict."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from deploytool.boxes.detections import Detections
from deploytool.boxes.outputs import FinalBoxes
from deploytool.boxes.suppress import candidates, postprocess
from deploytool.boxes.twins import count_twins, too_many_twins
from deploytool.compare.closeness import score_slack
from deploytool.compare.judging import Judge, Judgement
from deploytool.compare.matching import match
from deploytool.data.batches import Batch
from deploytool.parity.accuracy import Scorecard, accuracy_findings
from deploytool.parity.claims import EXPORT_AGAIN, Claims, nms_missing
from deploytool.parity.diagnosis.causes import (
    fault_in,
    likely_causes,
    malformations,
    other_head,
    other_settings,
)
from deploytool.parity.diagnosis.sample import Sample
from deploytool.parity.extras import ExtrasTally
from deploytool.parity.gallery import Gallery
from deploytool.parity.limits import broken_limits
from deploytool.parity.probes import Outcome, judge_blank, judge_paths, judge_positions
from deploytool.parity.reference import Reference
from deploytool.parity.results import Cause, Comparison, Finding, Run, Stage
from deploytool.parity.tally import FEWEST_EXCUSES, Tally
from deploytool.runs.subject import Crash, HeadOutput, Output, Subject
from deploytool.spec.frozen import flag
from deploytool.spec.preprocess import Preprocess
from deploytool.spec.tensors import Precision
from deploytool.spec.tolerances import Tolerances

Truth = HeadOutput | FinalBoxes


def run_of(subject: Subject) -> Run:
    facts = subject.facts
    recorded_from = facts.label if subject.probed_tensor else None
    return Run(
        subject.label, facts.runtime, facts.runtime_version, facts.emulated, recorded_from, subject.is_current
    )


@dataclass(frozen=True, eq=False)
class _Busiest:
    boxes: int
    image: Batch
    truth: Truth


class Trial:
    def __init__(
        self,
        reference: Subject,
        candidate: Subject,
        claims: Claims,
        precision: Precision,
        tolerances: Tolerances,
        scorecard: Scorecard | None = None,
    ) -> None:
        spec = claims.settings.suppression
        candidate.require_threshold(spec.conf)
        self.candidate, self.claims, self.tally = candidate, claims, Tally(spec)
        self._reference = Reference(
            reference, spec, max(0, spec.conf - float(score_slack(spec.conf, tolerances)))
        )
        self._judge = Judge(spec, tolerances, may_excuse=not claims.lacks_nms)
        self._precision, self._scorecard = precision, scorecard
        self._gallery, self._sample = Gallery(), Sample(spec)
        self._extras = ExtrasTally(
            tolerances, may_lack=bool(claims.contract and claims.contract.outputs == "flat")
        )
        self._twins = Counter[bool]()
        self._busiest: _Busiest | None = None
        self._saw_suppression = False
        # Each with the first image that showed it.
        self._defects: dict[str, str] = {}
        self._crash: tuple[str, str] | None = None
        self._broken: dict[str, str] = {}

    def add(self, image: Batch, truth: Truth, output: Output) -> None:
        (file,), (placement,) = image.files, image.placements
        expected, anchors = self._reference.read(truth)
        self._reference.note(truth, expected)
        self._note_busiest(image, truth, len(expected))
        if anchors and not self._saw_suppression:
            unsuppressed = candidates(anchors, self._judge.spec)[: self._judge.spec.max_det]
            self._saw_suppression = (
                len(match(unsuppressed, expected, self._judge.tolerances).iou)
                < len(unsuppressed) - FEWEST_EXCUSES
            )
        actual = self._boxes_of(output, truth, file.name) if not isinstance(output, Crash) else expected[:0]
        judged = self._judge(expected, actual, anchors)
        self.tally.add(judged)
        if isinstance(output, Crash):
            self._crash = self._crash or (output.message, file.name)
        else:
            self._extras.add(file.name, judged, anchors, (truth.prototypes, output.prototypes))
        if self._judge.spec.nms == "none" and "nms" not in self.claims.settings.given():
            self._twins += count_twins(actual)
        self._gallery.add(file, judged)
        if isinstance(output, FinalBoxes):
            self._sample.add(file, placement, judged, None if isinstance(truth, FinalBoxes) else truth)
        if self._scorecard:
            self._scorecard.add(placement, expected, actual)

    def _boxes_of(self, output: Truth, truth: Truth, image: str) -> Detections:
        spec = self._judge.spec
        if not isinstance(output, FinalBoxes):
            return (candidates if self.claims.lacks_nms else postprocess)(output.above(spec.conf), spec)
        self._defects = dict.fromkeys(output.defects(), image) | self._defects
        if isinstance(truth, FinalBoxes):
            size, tolerances = self.candidate.facts.input_size, self._judge.tolerances
            for name, proof in broken_limits(output.detections, self.claims.settings, tolerances, size):
                self._broken.setdefault(name, f"{proof} on '{image}'")
        return output.detections

    def findings_without_matching(self) -> list[Finding]:
        """Those that hold however few boxes there were to compare."""
        findings = [*self.claims.findings, *self._reference.implausibilities()]
        for defect, image in self._defects.items():
            message = f"the candidate returns {defect}, first on '{image}'"
            findings.append(Finding("malformed-output", message, "export the model again"))
        for name, proof in self._broken.items():
            message = f"{flag(name)} should be {getattr(self._judge.spec, name)}, but it returns {proof}"
            findings.append(Finding("limit-broken", message, EXPORT_AGAIN))
        if self._crash:
            message = "{}; first in the batch with '{}'".format(*self._crash)
            findings.append(Finding("candidate-crashed", message, "see what the probes found"))
        return findings

    def conclude(self, preprocess: Preprocess, blank: Output) -> Comparison:
        tally, claims, judge = self.tally, self.claims, self._judge
        accuracy = self._scorecard.accuracy() if self._scorecard else None
        raw = self._reference.subject.facts.head is not None
        differences = [] if claims.lacks_nms else list(tally.findings(judge.tolerances.excused_share, raw))
        probes = [] if claims.lacks_nms else list(self._probes(preprocess, blank))
        findings = [*self.findings_without_matching(), *differences, *accuracy_findings(accuracy)]
        findings += [] if claims.lacks_nms else [*self._extras.findings(), *self._doubled()]
        findings += [
            each.finding
            for each in probes
            if each.finding and each.finding.code not in {known.code for known in findings}
        ]

        stages = (
            fault_in(self._sample, self.candidate, judge, preprocess)
            if differences
            and not any(each.probe.status == "failed" and each.probe.name == "paths" for each in probes)
            else ()
        )
        causes = self._causes(probes, stages, differs=bool(differences))
        unproven = not (self.candidate.facts.has_nms or claims.lacks_nms or judge.spec.nms == "none")
        shown = any(cause.code == "nms-missing" for cause in causes)
        if unproven and (shown or not self._saw_suppression):
            findings.insert(0, nms_missing(self.candidate.label, certain=shown))
        return Comparison(
            candidate=run_of(self.candidate),
            passed=not findings,
            findings=tuple(findings),
            diagnosis=tuple(causes),
            fault_in=stages,
            judged_by="raw head" if raw else "final boxes",
            precision=self._precision,
            tolerances=judge.tolerances,
            settings=claims.settings,
            declared=claims.contract.suppression.model_dump() if claims.contract else {},
            in_graph=self.candidate.facts.in_graph,
            observed_in_reference=tally.reference,
            observed_in_candidate=tally.candidate,
            counts=tally.counts,
            reasons=dict(tally.reasons.most_common()),
            drift=tally.drift,
            distributions=tally.distributions(),
            probes=tuple(each.probe for each in probes),
            accuracy=accuracy,
            worst_images=self._gallery.images(real=True),
            excused_images=self._gallery.images(real=False),
            not_verified=(
                *["decoding"] * self._reference.shares_decoding,
                "preprocessing",
                *self._extras.not_verified(),
            ),
        )

    def _doubled(self) -> Iterator[Finding]:
        """Both sides can agree on double boxes, if a head that is taken for one-to-one is not."""
        if message := too_many_twins(self._twins[True], self._twins.total()):
            yield Finding(
                "nms-missing", message, "export it with --nms hard, or state --nms none here to accept them"
            )

    def _causes(self, probes: Sequence[Outcome], stages: Sequence[Stage], differs: bool) -> list[Cause]:
        if self.claims.lacks_nms:
            return [
                Cause("nms-missing", "nothing suppresses its boxes", "deploytool export MODEL -o OUT.onnx")
            ]
        causes = [each.cause for each in probes if each.cause]
        # Boxes that are lost to a crash, the batch or one path would mislead every theory.
        if (
            differs
            and not self._crash
            and not any(cause.code in ("batch-position", "one-path") for cause in causes)
        ):
            reference = self._reference.subject.facts
            known = other_settings(reference, self._judge.spec) or other_head(reference, self.claims.contract)
            causes = [
                *(
                    known
                    or likely_causes(self._sample, self._judge, self.tally, stages, self.candidate.facts)
                ),
                *causes,
            ]
        return [*causes, *malformations(self._defects, causes)]

    def _note_busiest(self, image: Batch, truth: Truth, boxes: int) -> None:
        """A recording has made its choice already."""
        if self.candidate.probed_tensor:
            chosen = image.digests[0] == self.candidate.probed_tensor
        else:
            chosen = self._busiest is None or boxes > self._busiest.boxes
        if chosen:
            self._busiest = _Busiest(boxes, image, truth)

    def _probes(self, preprocess: Preprocess, blank: Output) -> Iterator[Outcome]:
        def against(truth: Truth, output: FinalBoxes) -> Judgement:
            expected, anchors = self._reference.read(truth)
            return self._judge(expected, output.detections, anchors)

        yield judge_blank(
            self.candidate.on_blank(preprocess),
            None if isinstance(blank, Crash) else partial(against, blank),
            self._defects,
        )
        assert self._busiest
        image, truth = self._busiest.image, self._busiest.truth
        yield judge_positions(
            self.candidate.at_each_position(image, preprocess),
            partial(against, truth),
            self._defects,
            image.files[0].name,
        )
        if paths := self.candidate.on_each_path(image):
            yield judge_paths(paths, partial(against, truth), self._defects, image.files[0].name)
