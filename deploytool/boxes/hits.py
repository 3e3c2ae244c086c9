"""Which detections find a labelled object, by COCO's rules."""

from collections.abc import Sequence
from dataclasses import dataclass, fields

import numpy as np

from deploytool.boxes.detections import Detections
from deploytool.boxes.geometry import (
    TINY,
    Doubles,
    Floats,
    Indices,
    Mask,
    area,
    intersection,
    iou,
    well_formed,
)
from deploytool.boxes.matches import centred_in, clusters_of
from deploytool.boxes.ragged import by_turn, places_in_run, run_starts

THRESHOLDS = np.linspace(0.5, 0.95, 10)
NONE = -1


@dataclass(frozen=True, eq=False)
class Objects:
    """The labels of one image, in its pixels."""

    boxes_xyxy: Doubles
    categories: Indices
    crowds: Mask
    complete: Indices | None = None  # the categories that are labelled in full, where not all are
    presumed_empty: str | None = None  # the image's name, if it has no label file

    def are_complete(self, categories: Indices) -> Mask:
        """Returns, for each category, whether a box of it that finds no object is wrong."""
        return (
            np.ones(len(categories), np.bool_)
            if self.complete is None
            else np.isin(categories, self.complete)
        )

    def count(self, categories: Indices) -> int:
        """How many single objects are of these categories."""
        return int(np.isin(self.categories[~self.crowds], categories).sum())


@dataclass(frozen=True, eq=False)
class Hits:
    """A row for each detection, by image, category and falling score."""

    images: Indices
    categories: Indices
    scores: Floats
    hit: Mask  # [M,10], for each of THRESHOLDS
    ignored: Mask  # [M,10]: it finds no object, but lies in a crowd or its category is not labelled in full
    ranks: Indices  # from 0, among the boxes of its image and category
    objects: Indices  # the one that it finds at IoU 0.5, numbered through the images given; or NONE
    repeats: Mask  # it lies on an object that a better box has found

    @classmethod
    def joined(cls, parts: Sequence["Hits"]) -> "Hits":
        return cls(*(np.concatenate([getattr(part, each.name) for part in parts]) for each in fields(cls)))


def find_hits(
    detections: Sequence[Detections], objects: Sequence[Objects], categories: Indices, images: Indices
) -> Hits:
    """Of upright boxes. `categories` has each class's, or NONE, and `images` numbers the images."""
    found = Detections.joined(detections)
    place = np.repeat(np.arange(len(detections)), list(map(len, detections)))
    known = (found.classes >= 0) & (found.classes < len(categories))
    category = np.where(known, categories[found.classes * known], NONE)
    usable = np.flatnonzero((category != NONE) & well_formed(found.boxes_xyxy) & np.isfinite(found.scores))
    keys = place[usable] << 32 | category[usable]
    order = np.lexsort([-found.scores[usable], keys])
    rows, keys = usable[order], keys[order]

    truths = np.concatenate([each.boxes_xyxy for each in objects])
    crowds = np.concatenate([each.crowds for each in objects])
    own_keys = np.concatenate([number << 32 | each.categories for number, each in enumerate(objects)])
    ranked: Doubles = found.boxes_xyxy[rows].astype(np.float64)
    box, target = centred_in(ranked, keys, truths, own_keys)
    boxes = ranked[box]
    overlap, crowd = iou(boxes, truths[target]), crowds[target]

    in_crowd = np.zeros(len(rows))
    covered = intersection(boxes[crowd], truths[target[crowd]]) / np.maximum(area(boxes[crowd]), TINY)
    np.maximum.at(in_crowd, box[crowd], covered)
    close = (overlap >= THRESHOLDS[0]) & ~crowd
    chosen = _greedily(box[close], target[close], overlap[close], len(rows), len(truths))
    hit = chosen != NONE
    by_image = np.split(category, np.cumsum(list(map(len, detections)))[:-1])
    complete = np.concatenate([own.are_complete(part) for own, part in zip(objects, by_image, strict=True)])
    ignored = ~hit & ((in_crowd[:, None] >= THRESHOLDS) | ~complete[rows, None])
    return Hits(
        images=images[place[rows]],
        categories=category[rows],
        scores=found.scores[rows],
        hit=hit,
        ignored=ignored,
        ranks=places_in_run(keys),
        objects=chosen[:, 0].copy(),
        repeats=(np.bincount(box[close], minlength=len(rows)) > 0) & ~hit[:, 0] & ~ignored[:, 0],
    )


def _greedily(box: Indices, target: Indices, overlap: Floats, boxes: int, objects: int) -> Indices:
    """[M,10]: best box first, each takes the free object that it overlaps most, and the later of equals.

    Boxes that contend for different objects do not affect each other, so the n-th box of every cluster
    takes its turn at once.
    """
    cluster = clusters_of(box, boxes + target)
    order = np.lexsort((-target, -overlap, box, cluster))
    box, target, enough = box[order], target[order], overlap[order, None] >= THRESHOLDS
    contenders = run_starts(box)
    turns = np.repeat(places_in_run(cluster[order][contenders]), np.diff(contenders, append=len(box)))
    chosen = np.full((boxes, len(THRESHOLDS)), NONE, np.intp)
    taken = np.zeros((objects, len(THRESHOLDS)), np.bool_)
    for pairs in by_turn(turns):
        offers = np.where(enough[pairs] & ~taken[target[pairs]], pairs[:, None], len(box))
        best = np.minimum.reduceat(offers, run_starts(box[pairs]))
        row, level = np.nonzero(best < len(box))
        won = best[row, level]
        chosen[box[won], level], taken[target[won], level] = target[won], True
    return chosen
