"""What the labels say about the boxes, and about themselves."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from deploytool.analysis.doubles.confusions import ClassPair, class_pairs
from deploytool.analysis.doubles.results import (
    BINS,
    FATES,
    Box,
    Ceiling,
    Fate,
    LabelEvidence,
    Suppressed,
    histogram,
)
from deploytool.boxes.detections import Detections
from deploytool.boxes.geometry import Indices, Mask
from deploytool.boxes.hits import NONE, Objects, find_hits
from deploytool.boxes.matches import best_matches, clusters_of
from deploytool.boxes.pairs import CAUSES, NEAR, Stage, find_pairs
from deploytool.boxes.ragged import run_starts

CEILINGS = (0.3, 0.4, 0.45, 0.5, 0.6, 0.7, 0.8)
SAME_BOX = 0.9


@dataclass(frozen=True, eq=False)
class Judged:
    """One image, before suppression."""

    fates: Sequence[Fate]
    lost: tuple[Box, ...]
    on_two_objects: Mask  # for each pair


class LabelTally:
    def __init__(self, categories: Indices, threshold: float, name: Callable[[int], str]) -> None:
        self._categories, self._threshold, self._name = categories, threshold, name
        self._thresholds = sorted({*CEILINGS, threshold})
        self._objects = self._found = self._twice = 0
        self._overlaps, self._fates = np.zeros(BINS, np.intp), np.zeros(len(FATES), np.intp)
        self._unreachable = np.zeros((len(self._thresholds), 2), np.intp)
        self._together: Counter[ClassPair] = Counter()
        self._lost: dict[str, tuple[Box, ...]] = {}

    def add(self, image: str, objects: Objects, before: Stage, kept: Indices, after: Detections) -> Judged:
        """`kept` are the rows of `before` that suppression left."""
        targets = self._targets(before.boxes, objects)
        found = find_hits([after], [objects], self._categories, np.zeros(1, np.intp)).objects
        is_kept = np.isin(np.arange(len(targets)), kept)
        real = ~is_kept & (targets != NONE) & ~np.isin(targets, found)
        fates = np.select(
            [is_kept, targets == NONE, real],
            list(map(FATES.index, ("kept", "background", "real"))),
            FATES.index("duplicate"),
        )
        self._fates += np.bincount(fates, minlength=len(FATES))
        self._found += int((found != NONE).sum())
        lost, witnesses = np.unique(targets[real], return_index=True)
        named = zip(
            objects.boxes_xyxy[lost].round(2).tolist(),
            before.boxes.classes[real][witnesses].tolist(),
            strict=True,
        )
        if boxes := tuple(Box(tuple(box), self._name(kind), None) for box, kind in named):
            # Pydantic writes no key that is not UTF-8, as a file's name may be.
            self._lost[image.encode(errors="backslashreplace").decode()] = boxes

        first, second = targets[before.pairs.better], targets[before.pairs.worse]
        on_two = (first != second) & (first != NONE) & (second != NONE)
        both = on_two & (before.pairs.causes == CAUSES.index("class-confusion"))
        stacked = class_pairs(objects.categories[first[both]], objects.categories[second[both]])
        self._together.update({*stacked, *self._add_labels(objects)})
        return Judged([FATES[each] for each in fates.tolist()], boxes, on_two)

    @property
    def recall(self) -> float:
        return self._found / max(1, self._objects)

    def together(self, classes: ClassPair) -> int | None:
        low, high = sorted(self._categories[list(classes)].tolist())
        return None if low == NONE else self._together[low, high]

    def evidence(self) -> LabelEvidence:
        shares = (self._unreachable / max(1, self._objects)).tolist()
        return LabelEvidence(
            self._objects,
            tuple(self._overlaps.tolist()),
            self._twice,
            tuple(Ceiling(threshold, *own) for threshold, own in zip(self._thresholds, shares, strict=True)),
            Suppressed(*self._fates[1:].tolist()),
            self._lost,
        )

    def _targets(self, boxes: Detections, objects: Objects) -> Indices:
        """The object of its category that each box overlaps most, or NONE."""
        single = np.flatnonzero(~objects.crowds)
        box, target, _ = best_matches(
            boxes.boxes_xyxy,
            self._categories[boxes.classes],
            objects.boxes_xyxy[single],
            objects.categories[single],
        )
        targets = np.full(len(boxes), NONE)
        targets[box] = single[target]
        return targets

    def _add_labels(self, objects: Objects) -> list[ClassPair]:
        """Gives the categories whose objects would suppress each other if they competed."""
        real = ~objects.crowds & np.isin(objects.categories, self._categories)
        boxes, categories = objects.boxes_xyxy[real].astype(np.float32), objects.categories[real]
        pairs = find_pairs(
            Detections(boxes, np.ones(len(boxes), np.float32), categories),
            self._thresholds[0],
            self._threshold,
        )
        first, second = categories[pairs.better], categories[pairs.worse]
        alike = first == second
        self._objects += len(boxes)
        self._twice += int((alike & (pairs.iou > SAME_BOX)).sum())
        self._overlaps += histogram(pairs.iou[alike & (pairs.iou > NEAR)])
        for row, threshold in enumerate(self._thresholds):
            for column, compete in enumerate((alike, True)):
                rivals = (pairs.iou > np.float32(threshold)) & compete
                self._unreachable[row, column] += _fewest_lost(pairs.better[rivals], pairs.worse[rivals])
        close = ~alike & (pairs.iou > self._threshold)
        return class_pairs(first[close], second[close])


def _fewest_lost(first: Indices, second: Indices) -> int:
    """Of each of these pairs one must go. Each cluster keeps its object with the fewest rivals, in turn."""
    lost = 0
    while len(first):
        members, cluster = np.concatenate([first, second]), np.tile(clusters_of(first, second), 2)
        order = np.lexsort((members, np.bincount(members)[members], cluster))
        kept = members[order[run_starts(cluster[order])]]
        gone = np.concatenate([second[np.isin(first, kept)], first[np.isin(second, kept)]])
        left = ~(np.isin(first, gone) | np.isin(second, gone))
        first, second, lost = first[left], second[left], lost + len(gone)
    return lost
