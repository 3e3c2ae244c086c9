"""A spatial index of boxes, so that a crowd is not compared pair by pair."""

import math
from collections.abc import Iterator

import numpy as np

from deploytool.boxes.geometry import Floats, Indices, Mask, blocks, centres, sides

LEAF_SIZE = 128
FEWEST_TO_INDEX = 1024  # below this, comparing every box is faster
# In longer sides. Beyond it, two Gaussians overlap by under 2^-25, and ProbIoU is exactly 0 in float32.
ORIENTED_REACH = 2.5


def reach_of(shapes: Floats, margin: Floats | float = 1) -> Floats:
    """Returns upright boxes such that two shapes have an IoU of 0 unless theirs touch.

    `margin` widens each side. The default covers `--pixel-offset`.
    """
    with np.errstate(all="ignore"):
        if shapes.shape[-1] > 4:
            half = ORIENTED_REACH * np.abs(sides(shapes)).max(-1, keepdims=True)
            low, high = centres(shapes) - half, centres(shapes) + half
        else:
            low, high = (
                np.minimum(shapes[..., :2], shapes[..., 2:]),
                np.maximum(shapes[..., :2], shapes[..., 2:]),
            )
        return np.concatenate([low - margin, high + margin], axis=-1)


class BoxIndex:
    """A packed R-tree of one level: leaves of nearby boxes, each with the box that encloses them."""

    def __init__(self, boxes_xyxy: Floats) -> None:
        self._boxes, self._rows = boxes_xyxy, np.arange(len(boxes_xyxy))
        self._leaves: list[Indices] = []
        if len(boxes_xyxy) >= FEWEST_TO_INDEX:
            self._leaves = _leaves(boxes_xyxy)
            self._bounds = np.array([_enclosing(boxes_xyxy[leaf]) for leaf in self._leaves])

    def near(self, box: Floats) -> Indices:
        """Returns the rows of all boxes that touch this one, and of some others, in no order."""
        if not self._leaves:
            return self._rows
        touched = np.flatnonzero(_touches(self._bounds, box))
        return np.concatenate([self._rows[:0], *(self._leaves[leaf] for leaf in touched)])

    def blocks_near(self, boxes_xyxy: Floats) -> Iterator[tuple[Indices, Indices]]:
        """Yields rows of these boxes with rows of the indexed ones. Each touching pair is in one block."""
        for rows in _leaves(boxes_xyxy) if self._leaves and len(boxes_xyxy) else [np.arange(len(boxes_xyxy))]:
            columns = self._rows
            if self._leaves and len(rows):
                bounds = _enclosing(boxes_xyxy[rows])
                columns = self.near(bounds)
                columns = columns[_touches(self._boxes[columns], bounds)]
            yield from ((rows[part], columns) for part in blocks(len(rows), len(columns)))


def _leaves(boxes_xyxy: Floats) -> list[Indices]:
    """Sort-tile-recursive packing: strips from left to right, each cut from top to bottom."""
    with np.errstate(all="ignore"):
        x, y = centres(boxes_xyxy).T
    strips = np.array_split(np.argsort(x), math.ceil(math.sqrt(len(x) / LEAF_SIZE)))
    return [
        leaf
        for strip in strips
        for leaf in np.array_split(strip[np.argsort(y[strip])], math.ceil(len(strip) / LEAF_SIZE))
    ]


def _enclosing(boxes_xyxy: Floats) -> Floats:
    """A coordinate that is NaN is passed over, as its box touches nothing."""
    return np.concatenate([np.fmin.reduce(boxes_xyxy[:, :2]), np.fmax.reduce(boxes_xyxy[:, 2:])])


def _touches(boxes: Floats, box: Floats) -> Mask:
    across = (boxes[:, 0] <= box[2]) & (boxes[:, 2] >= box[0])
    return np.asarray(across & (boxes[:, 1] <= box[3]) & (boxes[:, 3] >= box[1]))
