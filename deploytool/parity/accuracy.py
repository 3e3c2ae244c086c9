"""Average precision against the user's labels."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from deploytool.boxes.detections import Detections
from deploytool.data.evaluation import GroundTruth
from deploytool.data.preprocess import Placement
from deploytool.parity.results import Accuracy, Finding, Precisions


class Scorecard:
    def __init__(self, truth: GroundTruth, categories: Sequence[int | None], max_drop: float) -> None:
        self._truth, self._categories, self._max_drop = truth, categories, max_drop
        self._sides: tuple[list[Detections], list[Detections]] = [], []

    def add(self, placement: Placement, expected: Detections, actual: Detections) -> None:
        for side, detections in zip(self._sides, (expected, actual), strict=True):
            side.append(replace(placement.restore(detections).upright(), extras={}))

    def accuracy(self) -> Accuracy:
        reference, candidate = (
            Precisions(*self._truth.average_precision(side, self._categories)) for side in self._sides
        )
        return Accuracy(reference, candidate, self._max_drop)


def accuracy_findings(accuracy: Accuracy | None) -> Iterator[Finding]:
    if accuracy is None:
        return
    before, after = accuracy.reference.ap, accuracy.candidate.ap
    if before - after > accuracy.max_drop:
        message = f"AP falls from {before:.4f} to {after:.4f}, by more than --max-ap-drop {accuracy.max_drop}"
        yield Finding(
            "ap-drop", message, "a higher precision, or a larger --max-ap-drop if the loss is acceptable"
        )
    elif before == 0:
        message = "the reference has an AP of 0, so no drop could show"
        yield Finding("labels-mismatch", message, "check --labels, --names and --preprocess")
