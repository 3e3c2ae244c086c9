"""One image: the candidate's boxes against the reference's."""

from dataclasses import dataclass

from deploytool.boxes.detections import Anchors, Detections
from deploytool.compare.excuses import all_real, explain
from deploytool.compare.matching import Matching, match
from deploytool.compare.reasons import Reason
from deploytool.spec.suppression import Suppression
from deploytool.spec.tolerances import Tolerances


@dataclass(frozen=True, eq=False)
class Judgement:
    expected: Detections
    actual: Detections
    pairs: Matching
    missing: Detections
    extra: Detections
    why_missing: list[Reason]
    why_extra: list[Reason]

    @property
    def unmatched(self) -> int:
        return len(self.missing) + len(self.extra)

    @property
    def real(self) -> int:
        return self.why_missing.count("real") + self.why_extra.count("real")


@dataclass(frozen=True)
class Judge:
    spec: Suppression
    tolerances: Tolerances
    may_excuse: bool = True

    def __call__(self, expected: Detections, actual: Detections, anchors: Anchors | None) -> Judgement:
        """`anchors` is the reference's raw head, if it has one."""
        pairs = match(expected, actual, self.tolerances)
        unmatched = pairs.leftovers(expected, actual)
        reasons = (
            explain((expected, actual), unmatched, anchors, self.spec, self.tolerances)
            if self.may_excuse
            else all_real(unmatched)
        )
        return Judgement(expected, actual, pairs, *unmatched, *reasons)
