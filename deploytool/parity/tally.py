"""Comparing one candidate with the reference, image by image, in constant memory."""

from collections.abc import Callable

import numpy as np

from deploytool.boxes.detections import Anchors, Detections
from deploytool.boxes.excuses import unexcused
from deploytool.boxes.geometry import Floats, blocks, iou
from deploytool.boxes.matching import match
from deploytool.boxes.suppress import groups
from deploytool.parity.results import Box, Counts, Drift, ImageDifference, Observed
from deploytool.spec.suppression import Suppression
from deploytool.spec.tolerances import Tolerances

WORST_IMAGES = 20


class Tally:
    def __init__(self, spec: Suppression, tolerances: Tolerances, may_excuse: bool) -> None:
        self.spec, self.tolerances, self.may_excuse = spec, tolerances, may_excuse
        self.counts, self.drift = Counts(), Drift()
        self.reference, self.candidate = Observed(), Observed()
        self.worst: list[ImageDifference] = []

    def add(self, image: str, expected: Detections, actual: Detections, anchors: Anchors | None) -> None:
        """`anchors` is the reference's raw head, if it has one."""
        pairs = match(expected, actual, self.tolerances)
        self._note_drift(expected[pairs.expected], actual[pairs.actual], pairs.iou)
        self._observe(self.reference, expected)
        self._observe(self.candidate, actual)

        missing, extra = pairs.leftovers(expected, actual)
        lacking, differing = len(missing), len(missing) + len(extra)
        if differing and self.may_excuse:
            missing, extra = unexcused(expected, actual, pairs, anchors, self.spec, self.tolerances)

        counts = self.counts
        counts.reference += len(expected)
        counts.candidate += len(actual)
        counts.matched += len(pairs.iou)
        counts.missing += len(missing)
        counts.extra += len(extra)
        counts.excused += differing - len(missing) - len(extra)
        counts.excused_missing += lacking - len(missing)
        if len(missing) or len(extra):
            counts.differing_images += 1
            difference = ImageDifference(
                image,
                len(expected),
                len(actual),
                len(missing),
                len(extra),
                _best(missing, actual),
                _best(extra, expected),
            )
            self.worst = sorted([*self.worst, difference], key=lambda each: -each.missing - each.extra)[
                :WORST_IMAGES
            ]

    def _note_drift(self, expected: Detections, actual: Detections, overlap: Floats) -> None:
        drift = self.drift
        drift.lowest_iou = _extreme(min, drift.lowest_iou, overlap)
        drift.score = _extreme(max, drift.score, np.abs(expected.scores - actual.scores))
        drift.box_px = _extreme(max, drift.box_px, np.abs(expected.boxes_xyxy - actual.boxes_xyxy))

    def _observe(self, observed: Observed, detections: Detections) -> None:
        observed.lowest_score = _extreme(min, observed.lowest_score, detections.scores)
        if len(detections):
            observed.highest_iou = max(observed.highest_iou or 0, _highest_overlap(detections, self.spec))
        observed.most_boxes = max(observed.most_boxes, len(detections))


def _highest_overlap(detections: Detections, spec: Suppression) -> float:
    """The highest IoU between two boxes that compete."""
    boxes, group, order = detections.boxes_xyxy, groups(detections.classes, spec), np.arange(len(detections))
    highest = 0.0
    for block in blocks(len(boxes), len(boxes)):
        rows, columns = np.nonzero((group[block, None] == group) & (order[block, None] < order))
        overlap = iou(boxes[block][rows], boxes[columns], spec.pixel_offset)
        highest = max(highest, float(np.nanmax(overlap, initial=0)))
    return highest


def _extreme(pick: Callable[[list[float]], float], so_far: float | None, values: Floats) -> float | None:
    numbers = values[np.isfinite(values)].tolist() + ([] if so_far is None else [so_far])
    return pick(numbers) if numbers else None


def _best(boxes: Detections, other_side: Detections) -> Box | None:
    if not len(boxes):
        return None
    row = boxes.scores.argmax()
    box = boxes.boxes_xyxy[row]
    nearest = float(iou(box, other_side.boxes_xyxy).max(initial=0))
    return Box(tuple(box.tolist()), float(boxes.scores[row]), int(boxes.classes[row]), nearest)
