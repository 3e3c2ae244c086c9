"""One candidate's trial, from its claims to its verdict."""

import math
from collections.abc import Iterator

from deploytool.boxes.outputs import FinalBoxes
from deploytool.boxes.suppress import candidates
from deploytool.heads.detector import Detector, RawHead
from deploytool.parity.claims import Claims
from deploytool.parity.reference import Reference
from deploytool.parity.results import Comparison, Finding, Run
from deploytool.parity.tally import Tally
from deploytool.runtimes.model import Model
from deploytool.spec.tensors import Precision
from deploytool.spec.tolerances import TOLERANCES

FEWEST_EXCUSES = 2  # one swap of near ties leaves a box unmatched on each side
LEAN_SIGMAS = 3.3  # fair coins lean further once in a thousand runs


def run_of(model: Model) -> Run:
    return Run(model.label, model.runtime, model.runtime_version, model.emulated)


class Trial:
    def __init__(
        self, reference: Reference, detector: Detector, claims: Claims, precision: Precision
    ) -> None:
        self.reference, self.detector, self.claims, self.precision = reference, detector, claims, precision
        self.tally = Tally(
            claims.settings.suppression, TOLERANCES[precision], may_excuse=not claims.lacks_nms
        )
        self._defects: dict[str, str] = {}

    def add(self, image: str, expected: RawHead | FinalBoxes, actual: RawHead | FinalBoxes) -> None:
        spec = self.tally.spec
        if isinstance(actual, RawHead):
            boxes = candidates(actual.anchors, spec)
        else:
            boxes = actual.detections
            for defect in actual.defects():
                self._defects.setdefault(defect, image)
        anchors = expected.anchors if isinstance(expected, RawHead) else None
        self.tally.add(image, self.reference.boxes(expected, spec), boxes, anchors)

    def findings_without_matching(self) -> list[Finding]:
        """Those that hold however few boxes there were to compare."""
        malformed = [
            Finding(
                "malformed-output",
                f"the candidate returns {defect}, first on '{image}'",
                "export the model again",
            )
            for defect, image in self._defects.items()
        ]
        return [*self.claims.findings, *self.reference.implausibilities(), *malformed]

    def conclude(self) -> Comparison:
        tally, claims = self.tally, self.claims
        findings = (*self.findings_without_matching(), *self._differences())
        shared = tally.spec in self.reference.shared_decoding
        return Comparison(
            candidate=run_of(self.detector.model),
            passed=not findings,
            findings=findings,
            precision=self.precision,
            tolerances=tally.tolerances,
            settings=claims.settings,
            declared=claims.contract.suppression.model_dump() if claims.contract else {},
            in_graph=claims.in_graph,
            observed_in_reference=tally.reference,
            observed_in_candidate=tally.candidate,
            counts=tally.counts,
            drift=tally.drift,
            worst_images=tuple(tally.worst),
            not_verified=("decoding", "preprocessing") if shared else ("preprocessing",),
        )

    def _hint(self) -> str:
        hint = "compare the thresholds seen, and check that both have the same weights"
        if self.detector.batch_size > 1:
            hint += f"; it ran in batches of {self.detector.batch_size}, so also that it serves them whole"
        if self.reference.detector.survey.reading is None and self.precision != "fp32":
            hint += "; a reference without NMS lets rounding be told from faults"
        return hint

    def _differences(self) -> Iterator[Finding]:
        counts = self.tally.counts
        if self.claims.lacks_nms:
            return
        if counts.differing_images:
            yield Finding(
                "boxes-differ",
                f"{counts.missing} missing and {counts.extra} extra, on {counts.differing_images} images",
                self._hint(),
            )
        budget = max(FEWEST_EXCUSES, math.floor(self.tally.tolerances.excused_share * counts.reference))
        if counts.excused > budget:
            yield Finding(
                "too-many-excuses",
                f"{counts.excused} boxes differ at a threshold or tie; rounding explains at most {budget}",
                "look for a shifted threshold; with few images, use more",
            )
        elif abs(2 * counts.excused_missing - counts.excused) > LEAN_SIGMAS * math.sqrt(counts.excused):
            yield Finding(
                "excuses-lean",
                f"{counts.excused_missing} of {counts.excused} excused boxes are missing, not about half",
                "look for a shifted threshold, or scores that are all a little off",
            )
        elif counts.reference and not counts.matched and not counts.differing_images:
            yield Finding("nothing-matched", "every box was excused and none was matched", "more images")
