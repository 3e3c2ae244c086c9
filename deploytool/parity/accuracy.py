"""Average precision against the user's labels."""

from collections.abc import Iterator

from deploytool.boxes.detections import Detections
from deploytool.boxes.geometry import Indices
from deploytool.boxes.hits import Hits, Objects, find_hits
from deploytool.boxes.precision import Sample, summarised
from deploytool.data.backgrounds import Backgrounds
from deploytool.data.preprocess import Placement
from deploytool.data.truth import GroundTruth
from deploytool.parity.results import Accuracy, Finding, Precisions


class Scorecard:
    def __init__(self, truth: GroundTruth, categories: Indices, max_drop: float, max_det: int) -> None:
        self._truth, self._categories, self._max_drop = truth, categories, max_drop
        self._most_boxes = max_det  # a model without a contract may return more
        self._objects: list[Objects] = []
        self._sides: tuple[list[Hits], list[Hits]] = [], []
        self._backgrounds = Backgrounds()

    def add(self, placement: Placement, expected: Detections, actual: Detections) -> None:
        """For each image in its turn."""
        place = len(self._objects)
        self._objects.append(self._truth.objects(place, placement.picture))
        best = placement.restore(expected.ranked()[:1]).upright()
        self._backgrounds.add(best, self._objects[-1], self._categories)
        for side, detections in zip(self._sides, (expected, actual), strict=True):
            self._most_boxes = max(self._most_boxes, len(detections))
            found = placement.restore(detections).upright()
            side.append(
                find_hits([found], self._objects[-1:], self._categories, self._truth.numbers[[place]])
            )

    def accuracy(self) -> Accuracy:
        self._backgrounds.require_empty()
        sample = Sample(self._objects, self._truth.numbers, self._categories, max_det=self._most_boxes)
        reference, candidate = (
            Precisions(*summarised(sample.average_precisions(Hits.joined(side))[0])) for side in self._sides
        )
        return Accuracy(reference, candidate, self._max_drop, sample.max_dets)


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
