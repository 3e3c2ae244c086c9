"""What the labels say about the boxes, and about themselves."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from deploytool.analysis.doubles.confusions import ClassPair, class_pairs
from deploytool.analysis.doubles.results import BINS, Ceiling, LabelEvidence, Suppressed, histogram
from deploytool.boxes.detections import Detections
from deploytool.boxes.geometry import Doubles, Indices, blocks, iou
from deploytool.boxes.hits import NONE, THRESHOLDS, Objects, find_hits
from deploytool.boxes.pairs import NEAR, find_pairs

CEILINGS = (0.3, 0.4, 0.45, 0.5, 0.6, 0.7, 0.8)
SAME_BOX = 0.9


@dataclass(frozen=True, eq=False)
class Judged:
    """One image."""

    targets: Indices  # for each box before suppression, the object of its class that it lies on, or NONE
    lost: Indices  # objects


class LabelTally:
    def __init__(self, categories: Indices, overlap: float, threshold: float) -> None:
        self._categories, self._overlap = categories, overlap
        self._thresholds = sorted({*CEILINGS, threshold})
        self._objects = self._found = self._twice = 0
        self._overlaps = np.zeros(BINS, np.intp)
        self._unreachable = np.zeros((len(self._thresholds), 2), np.intp)
        self._fates = np.zeros(4, np.intp)
        self._together: Counter[ClassPair] = Counter()

    def add(self, objects: Objects, before: Detections, kept: Indices, after: Detections) -> Judged:
        """Of boxes in the picture. `kept` are the rows of `before` that suppression left."""
        self._add_labels(objects)
        targets = self._targets(before, objects)
        found = find_hits([after], [objects], self._categories, np.zeros(1, np.intp)).objects
        self._found += int((found != NONE).sum())
        dropped = np.delete(targets, kept)
        placed = dropped[dropped != NONE]
        real = placed[~np.isin(placed, found)]
        lost = np.unique(real)
        self._fates += len(placed) - len(real), len(real), len(dropped) - len(placed), len(lost)
        return Judged(targets, lost)

    @property
    def recall(self) -> float:
        return self._found / max(1, self._objects)

    def together(self, classes: ClassPair) -> int:
        low, high = sorted(self._categories[list(classes)].tolist())
        return self._together[low, high]

    def evidence(self) -> LabelEvidence:
        shares = (self._unreachable / max(1, self._objects)).tolist()
        return LabelEvidence(
            self._objects,
            tuple(self._overlaps.tolist()),
            self._twice,
            tuple(Ceiling(threshold, *own) for threshold, own in zip(self._thresholds, shares, strict=True)),
            Suppressed(*self._fates.tolist()),
        )

    def _targets(self, boxes: Detections, objects: Objects) -> Indices:
        targets = np.full(len(boxes), NONE)
        for block in blocks(len(boxes), len(objects.crowds)) if len(objects.crowds) else ():
            own = (self._categories[boxes.classes[block], None] == objects.categories) & ~objects.crowds
            overlaps: Doubles = iou(boxes.boxes_xyxy[block, None], objects.boxes_xyxy) * own
            targets[block] = np.where(overlaps.max(1) >= THRESHOLDS[0], overlaps.argmax(1), NONE)
        return targets

    def _add_labels(self, objects: Objects) -> None:
        real = ~objects.crowds & np.isin(objects.categories, self._categories)
        boxes, categories = objects.boxes_xyxy[real].astype(np.float32), objects.categories[real]
        pairs = find_pairs(
            Detections(boxes, np.ones(len(boxes), np.float32), categories), self._overlap, self._thresholds[0]
        )
        first, second = categories[pairs.better], categories[pairs.worse]
        alike = first == second
        self._objects += len(boxes)
        self._twice += int((alike & (pairs.iou > SAME_BOX)).sum())
        self._overlaps += histogram(pairs.iou[alike & (pairs.iou > NEAR)])
        close = ~alike & (pairs.iou > self._overlap)
        self._together.update(set(class_pairs(first[close], second[close])))
        for row, threshold in enumerate(self._thresholds):
            for column, compete in enumerate((alike, True)):
                rivals = (pairs.iou > np.float32(threshold)) & compete
                self._unreachable[row, column] += _fewest_lost(pairs.better[rivals], pairs.worse[rivals])


def _fewest_lost(first: Indices, second: Indices) -> int:
    """Of each of these pairs one must go. The object with the fewest rivals is kept, again and again."""
    lost = 0
    while len(first):
        rivals = np.bincount(np.concatenate([first, second]))
        kept = np.where(rivals > 0, rivals, len(first) + 1).argmin()
        gone = np.concatenate([second[first == kept], first[second == kept]])
        left = ~(np.isin(first, gone) | np.isin(second, gone))
        first, second, lost = first[left], second[left], lost + len(gone)
    return lost
