"""What the values in an output say about a reading of it. Each function takes one image's [channels,N]."""

import math
from dataclasses import dataclass

import numpy as np

from deploytool.boxes.geometry import Floats
from deploytool.spec.head import BOX_CHANNELS

STRIDES = (4, 8, 16, 32, 64, 128)
ROUNDING = 1e-3

Size = tuple[int, int]


@dataclass(frozen=True)
class Grid:
    anchors_per_cell: int
    strides: tuple[int, ...]


def grid_of(anchors: int, size: Size) -> Grid | None:
    """The feature pyramid that has this many anchors, if a usual one does."""
    for per_cell in (1, 2, 3, 4, 6, 9):
        for finest in range(len(STRIDES)):
            for coarsest in range(finest, len(STRIDES)):
                strides = STRIDES[finest : coarsest + 1]
                cells = sum(math.ceil(size[0] / stride) * math.ceil(size[1] / stride) for stride in strides)
                if cells * per_cell == anchors:
                    return Grid(per_cell, strides)
    return None


def huddled(extent: float, size: Size) -> str | None:
    """`extent` is the largest coordinate of any box."""
    if 0 < extent <= min(16, max(size) / 8):
        return (
            f"every box lies within {math.ceil(extent)} px of the origin, so they are undecoded or normalised"
        )
    return None


def objections(channels: Floats, size: Size | None) -> list[str]:
    """Why these cannot be pixel cxcywh boxes followed by probabilities. A sound head raises none."""
    channels = _finite(channels)
    if not channels.size:
        return ["its values are not finite"]
    centres, sizes, scores = channels[:2], channels[2:BOX_CHANNELS], channels[BOX_CHANNELS:]
    found = []
    if not are_probabilities(scores):
        found.append(
            f"its scores run from {scores.min():.3g} to {scores.max():.3g}, so they are not all probabilities"
        )
    if size and (huddle := huddled(float((np.abs(centres) + np.abs(sizes) / 2).max()), size)):
        found.append(huddle)
    elif (sizes < 0).any(0).mean() > 0.1:
        found.append("many of its widths and heights are negative")
    elif _are_corners(centres, sizes):
        found.append("its boxes are pairs of corners, not centres and sizes")
    return found


def are_probabilities(scores: Floats) -> bool:
    return not ((scores < -ROUNDING) | (scores > 1 + ROUNDING)).any()


def coverage_doubt(channels: Floats, size: Size) -> str | None:
    """A dense head answers all over the image, row by row."""
    centres = _finite(channels[:2]) / np.array(size[::-1])[:, None]
    low, high = np.quantile(centres, [0.02, 0.98], axis=1)
    if (high - low).min() < 0.4 or ((centres >= 0) & (centres <= 1)).all(0).mean() < 0.6:
        return f"its centres do not cover the {size[0]}x{size[1]} input"
    across, down = np.abs(np.diff(centres)).sum(1) * size[::-1]
    return "its second coordinate changes fastest, as if y came before x" if down > 2 * across else None


def objectness_by_values(channels: Floats) -> tuple[bool | None, str]:
    """Whether channel 4 is an objectness or the first class, judged on the background.

    There, classes that are conditional on an object still sum to about 1, and plain ones are all near 0.
    """
    scores = _finite(channels[BOX_CHANNELS:])
    if (scores[0] == 1).all():
        return True, "channel 4 is always 1, like YOLOv6's objectness"
    first, best, total = (
        float(np.median(each)) for each in (scores[0], scores[1:].max(0), scores[1:].sum(0))
    )
    seen = f"on background, channel 4 is {first:.1g} and the later scores sum to {total:.1g}"
    if total > 0.3 and best > 0.05 and first < best / 100:
        return True, f"{seen}, so it is an objectness"
    if total < 1e-3:
        return False, f"{seen}, so there is no objectness"
    return None, f"{seen}, which fits either reading"


def background_class(channels: Floats) -> int | None:
    typical = np.median(_finite(channels[BOX_CHANNELS:]), axis=1)
    return int(typical.argmax()) if typical.max() > 0.9 and typical.sum() < 1.1 else None


def _finite(channels: Floats) -> Floats:
    finite = np.isfinite(channels).all(0)
    return channels if finite.all() else channels[:, finite]


def _are_corners(first: Floats, second: Floats) -> bool:
    # Huge boxes on a small input also have sizes above their centres, but those do not move together.
    if first.shape[1] < 50 or (second >= first).all(0).mean() < 0.98:
        return False
    with np.errstate(all="ignore"):
        return all(np.corrcoef(low, high)[0, 1] > 0.3 for low, high in zip(first, second, strict=True))
