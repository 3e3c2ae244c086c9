"""Pairs of boxes that lie on each other, and what kind of pair each is."""

from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np

from deploytool.boxes.detections import Detections
from deploytool.boxes.geometry import (
    TINY,
    Floats,
    Indices,
    Mask,
    area,
    centres,
    intersection,
    iou,
    sides,
)
from deploytool.boxes.neighbours import BoxIndex, reach_of
from deploytool.errors import InputError

Cause = Literal[
    "weak-duplicate", "strong-duplicate", "class-confusion", "neighbours", "split", "nested", "tiny"
]
CAUSES: tuple[Cause, ...] = get_args(Cause)
NO_CAUSE = -1
NEAR = 0.3  # the lowest IoU that is plotted
HIGH_SCORE = 0.5
INSIDE = 0.9  # of the smaller box's area
APART = 0.1  # of the side
TINY_SIDE = 16
MOST_PAIRS = 2**23  # in one image


@dataclass(frozen=True, eq=False)
class Pairs:
    better: Indices
    worse: Indices
    iou: Floats
    causes: Indices  # places in CAUSES, or NO_CAUSE for boxes that are only near each other

    def of(self, cause: Cause) -> Indices:
        return np.flatnonzero(self.causes == CAUSES.index(cause))


@dataclass(frozen=True, eq=False)
class Stage:
    """One image before or after suppression."""

    boxes: Detections
    pairs: Pairs

    @property
    def count(self) -> int:
        return int((self.pairs.causes != NO_CAUSE).sum())


def find_pairs(ranked: Detections, overlap: float, threshold: float) -> Pairs:
    """Those with an IoU over `overlap` have a cause, as do nested ones, and tiny ones near `threshold`."""
    upright, oriented = ranked.upright().boxes_xyxy, "angles" in ranked.extras
    better, worse, ious, inside = _touching(ranked, min(overlap, NEAR, threshold / 2))
    small = (sides(upright).min(1) < TINY_SIDE) & (not oriented)
    alike, close = ranked.classes[better] == ranked.classes[worse], ious > np.float32(overlap)
    nested = alike & inside & ~close
    tiny, apart = alike & small[better] & small[worse], close.copy()
    apart[close] = _apart(upright.take(better[close], axis=0), upright.take(worse[close], axis=0))
    tiny[tiny] = _rounding_decides(upright[better[tiny]], upright[worse[tiny]], np.float32(threshold))
    tests: dict[Cause, Mask] = {
        "tiny": tiny,
        "split": _among_several(upright, better, worse, nested),
        "nested": nested,
        "neighbours": apart,
        "class-confusion": close & ~alike,
        "strong-duplicate": close & (ranked.scores[worse] >= HIGH_SCORE),
        "weak-duplicate": close,
    }
    return Pairs(
        better, worse, ious, np.select(list(tests.values()), list(map(CAUSES.index, tests)), NO_CAUSE)
    )


def _touching(ranked: Detections, floor: float) -> tuple[Indices, Indices, Floats, Mask]:
    """The pairs over that IoU or with one box inside the other, their IoU, and which are inside."""
    shapes, areas = ranked.shapes, area(ranked.boxes_xyxy)
    reach, count = reach_of(shapes), 0
    parts = [(np.empty(0, np.intp), np.empty(0, np.intp), np.empty(0, np.float32), np.empty(0, np.bool_))]
    for rows, columns in BoxIndex(reach).blocks_near(reach):
        columns = columns[columns > rows.min()]
        # Each coordinate in one piece makes the table of all pairs twice as fast.
        own, later = (np.asfortranarray(shapes[part]) for part in (rows, columns))
        overlaps = iou(own[:, None], later)
        smaller = np.minimum(areas[rows, None], areas[columns])
        inside = (intersection(own[:, None], later) > INSIDE * smaller + TINY) & (
            "angles" not in ranked.extras
        )
        wanted = ((overlaps > np.float32(floor)) | inside) & (rows[:, None] < columns)
        row, column = np.nonzero(wanted)
        parts.append((rows[row], columns[column], overlaps[wanted], inside[wanted]))
        if (count := count + len(row)) > MOST_PAIRS:
            raise InputError(
                f"an image's {len(ranked):,} boxes overlap in over {MOST_PAIRS:,} pairs",
                hint="a higher --conf, or --max-candidates",
            )
    better, worse, ious, inside = map(np.concatenate, zip(*parts, strict=True))
    return better, worse, ious, inside


def _apart(a: Floats, b: Floats) -> Mask:
    """Each reaches past the other. A box that is only longer has another centre too, but the same object."""
    low, high = a[:, :2] - b[:, :2], a[:, 2:] - b[:, 2:]
    shift = np.minimum(np.abs(low), np.abs(high)) * (low * high > 0)
    return np.asarray((shift > APART * (sides(a) + sides(b)) / 2).any(1))


def _rounding_decides(a: Floats, b: Floats, threshold: np.float32) -> Mask:
    exact, rounded, cut = (iou(how(a), how(b)) > threshold for how in (np.positive, np.round, np.trunc))
    return np.asarray((rounded != exact) | (cut != exact))


def _among_several(boxes: Floats, better: Indices, worse: Indices, nested: Mask) -> Mask:
    """The outer box holds boxes in different places: the centre of one is outside another."""
    first_is_outer = area(boxes)[better] >= area(boxes)[worse]
    outer, inner = (
        np.where(first_is_outer, better, worse),
        boxes[np.where(first_is_outer, worse, better)[nested]],
    )
    # The corners of what all the inner boxes share, the far one negated.
    shared = np.full_like(boxes, -np.inf)
    np.maximum.at(shared, outer[nested], inner * np.array([1, 1, -1, -1], np.float32))
    middle = centres(inner)
    beyond = (np.hstack([middle, -middle]) < shared[outer[nested]]).any(1)
    return nested & np.isin(outer, outer[nested][beyond])
