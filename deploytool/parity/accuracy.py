"""Average precision against the user's labels."""

import numpy as np

from deploytool.boxes.detections import Detections
from deploytool.boxes.geometry import Indices
from deploytool.boxes.hits import Hits, Objects, find_hits
from deploytool.boxes.precision import Sample, summarised
from deploytool.data.preprocess import Placement
from deploytool.data.truth import GroundTruth
from deploytool.heads.settings import Settings
from deploytool.mismatch.check import UNLESS_RIGHT
from deploytool.mismatch.fit import LabelFit
from deploytool.parity.results import Accuracy, Finding, Precisions


class Scorecard:
    def __init__(
        self,
        truth: GroundTruth,
        categories: Indices,
        max_drop: float,
        settings: Settings,
        fit: LabelFit | None,
    ) -> None:
        """`fit` holds the labels against the reference's boxes, since labels that miss them hide any drop."""
        self._truth, self._categories, self._max_drop, self._fit = truth, categories, max_drop, fit
        self._by_name = settings.names is not None
        self._most_boxes = settings.suppression.max_det  # a model without a contract may return more
        self._objects: list[Objects] = []
        self._sides: tuple[list[Hits], list[Hits]] = [], []

    def add(self, placement: Placement, expected: Detections, actual: Detections) -> None:
        """For each image in its turn."""
        place = len(self._objects)
        self._objects.append(self._truth.objects(place, placement.picture))
        if self._fit:
            known = expected[np.isin(expected.classes, np.arange(len(self._categories)))]
            self._fit.add(placement.restore(known.ranked()).upright(), self._objects[-1])
        for side, detections in zip(self._sides, (expected, actual), strict=True):
            self._most_boxes = max(self._most_boxes, len(detections))
            found = placement.restore(detections).upright()
            side.append(
                find_hits([found], self._objects[-1:], self._categories, self._truth.numbers[[place]])
            )

    def conclude(self) -> tuple[Accuracy, list[Finding]]:
        sample = Sample(self._objects, self._truth.numbers, self._categories, max_det=self._most_boxes)
        hits = list(map(Hits.joined, self._sides))
        before, after = (Precisions(*summarised(sample.average_precisions(side)[0])) for side in hits)
        warnings = tuple(self._truth.warnings(self._categories))
        accuracy = Accuracy(before, after, self._max_drop, sample.max_dets, warnings)
        findings = []
        if before.ap - after.ap > self._max_drop:
            fall = f"AP falls from {before.ap:.4f} to {after.ap:.4f}"
            hint = "a higher precision, or a larger --max-ap-drop if the loss is acceptable"
            findings.append(Finding("ap-drop", f"{fall}, by more than --max-ap-drop {self._max_drop}", hint))
        recall = hits[0].hit[:, 0].sum() / max(1, sample.objects)
        mismatch = self._fit and (self._fit.misplaced(self._by_name, recall) or self._fit.in_other_terms())
        if before.ap == 0:
            message = "the reference has an AP of 0, so no drop could show"
            findings.append(Finding("labels-mismatch", message, "check --labels, --names and --preprocess"))
        elif mismatch:
            message = f"{mismatch.problem}; {mismatch.evidence}"
            findings.append(Finding("labels-mismatch", message, mismatch.hint + UNLESS_RIGHT))
        return accuracy, findings
