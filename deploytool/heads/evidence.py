"""What the values of one image's output say about a reading of it. Channels come as [channels,N]."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deploytool.boxes.arrays import NUMPY
from deploytool.boxes.decode import channels_first, class_probabilities, decode_batch
from deploytool.boxes.detections import Anchors
from deploytool.boxes.geometry import Floats, Mask, centres, sides
from deploytool.compare.heads import Level
from deploytool.spec.head import SCORING, Head, Size, cells_of

STRIDES = (4, 8, 16, 32, 64, 128)
ROUNDING = 1e-3
FEWEST_ANCHORS = 50  # for a correlation to mean anything
USUAL_LEVEL_ENDS = (0.75, 0.9375, 0.985)  # as shares of all anchors, with the finest level first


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
                cells = sum(math.prod(cells_of(size, stride, "up")) for stride in strides)
                if cells * per_cell == anchors:
                    return Grid(per_cell, strides)
    return None


def levels_of(head: Head, size: Size | None, anchors: int) -> list[Level]:
    """Returns the rows of each feature map, or stretches of about those sizes if the maps are unknown."""
    if head.one_to_one:
        return [Level("", slice(0, anchors))]
    if size and not head.strides and (grid := grid_of(anchors, size)):
        head = head.changed(strides=grid.strides, per_cell=grid.anchors_per_cell)
    if size and head.strides and sum(counts := head.anchors_by_level(size)) == anchors:
        spans = pairwise(accumulate(counts, initial=0))
        return [
            Level(f"stride {stride}", slice(*span)) for stride, span in zip(head.strides, spans, strict=True)
        ]
    ends = sorted({0, anchors, *(int(share * anchors) for share in USUAL_LEVEL_ENDS)})
    return [Level(f"anchors {start} to {end - 1}", slice(start, end)) for start, end in pairwise(ends)]


def huddled(extent: float, size: Size) -> str | None:
    """`extent` is the largest coordinate of any box."""
    if 0 < extent <= min(16, max(size) / 8):
        return (
            f"every box lies within {math.ceil(extent)} px of the origin, so they are undecoded or normalised"
        )
    return None


def objections(table: Floats, head: Head, size: Size | None) -> list[str]:
    """Why a batch of one table cannot be that head's. A sound head raises none."""
    channels, found = channels_first(table, head)[0], []
    scores = _finite(channels[head.span(*SCORING)])
    boxes = _finite(decode_batch(table, head, size)[0].boxes_xyxy.T).T
    if not scores.size or len(boxes) < (channels.shape[1] / 2 if head.has_grid else 1):
        return ["its values are not finite"]
    if are_probabilities(scores) != (head.scores == "probabilities"):
        what = "are not all" if head.scores == "probabilities" else "seem already to be"
        found.append(
            f"its scores run from {scores.min():.3g} to {scores.max():.3g}, so they {what} probabilities"
        )
    if "label" in head.roles and not are_labels(channels[head.span("label")]):
        found.append("its labels are not whole numbers")
    return [*found, *filter(None, [_box_objection(boxes, head, size)])]


def _box_objection(boxes: Floats, head: Head, size: Size | None) -> str | None:
    with np.errstate(all="ignore"):
        middles, sizes = centres(boxes), sides(boxes)
    if size and (huddle := huddled(float(np.abs(boxes).max()), size)):
        return huddle
    # Centres and sizes that are read as corners invert most boxes.
    if (sizes < 0).any(1).mean() > (0.45 if head.one_to_one and head.corners else 0.1):
        return "many of its widths and heights are negative"
    if size and head.needs_size and (np.abs(middles / size[::-1] - 0.5) > 1).any(1).mean() > 0.5:
        return "most of its boxes lie far outside the input"
    if not (head.corners or head.has_grid or head.one_to_one) and _are_corners(middles.T, sizes.T):
        return "its boxes are pairs of corners, not centres and sizes"
    return None


def probability_channels(channels: Floats) -> Mask:
    return np.asarray(~((channels < -ROUNDING) | (channels > 1 + ROUNDING)).any(1))


def are_probabilities(scores: Floats) -> bool:
    return not ((scores < -ROUNDING) | (scores > 1 + ROUNDING)).any()


def sum_to_one(scores: Floats) -> bool:
    return np.allclose(scores.sum(0), 1, atol=3 * ROUNDING)


def are_labels(values: Floats) -> bool:
    return bool(((values >= 0) & (values == values.round())).all())


def as_probabilities(scores: Floats, head: Head) -> Floats:
    with np.errstate(all="ignore"):
        return np.asarray(class_probabilities(scores, head, NUMPY, axis=0))


def is_quiet(scores: Floats) -> bool:
    """Of [N,C]. The probe is nearly all background."""
    return bool(np.median(np.nan_to_num(scores).max(1)) < 0.3)


def logit_doubts(logits: Floats, scores: Floats) -> list[str]:
    if probability_channels(logits).mean() > 0.5:
        return ["most of its scores are probabilities, but not all"]
    return [] if is_quiet(scores) else ["as logits, its scores would find objects all over the background"]


def scoring(head: Head) -> str:
    kind = "scores in 0..1" if head.scores == "probabilities" else f"logits for a {head.scores}"
    return kind if head.background is None else f"{kind}, of which {head.background} is the background"


def pyramid(per_cell: Sequence[int], strides: Sequence[int]) -> str:
    counts = "/".join(map(str, per_cell if len(set(per_cell)) > 1 else per_cell[:1]))
    return f"its anchors are {counts} per cell at strides {', '.join(map(str, strides))}"


def coding(boxes: Floats) -> str:
    """The likeliest way for four channels to hold decoded boxes."""
    boxes = _finite(boxes)
    form = "xyxy" if _are_corners(boxes[:2], boxes[2:]) else "cxcywh"
    return form if np.abs(boxes).max(initial=0) > 3 else f"{form}-normalised"


def coverage_doubt(boxes: Floats, size: Size) -> str | None:
    """A dense head answers all over the image, row by row."""
    middles = centres(_finite(boxes.T).T).T / np.array(size[::-1])[:, None]
    low, high = np.quantile(middles, [0.02, 0.98], axis=1)
    if (high - low).min() < 0.4 or ((middles >= 0) & (middles <= 1)).all(0).mean() < 0.6:
        return f"its centres do not cover the {size[0]}x{size[1]} input"
    half = np.nan_to_num(sides(boxes), posinf=0, neginf=0).mean(0) / 2
    if (half > 10).all() and ((middles.mean(1) - 0.5) * size[::-1] < -0.7 * half).all():
        return "its boxes lie half their size up and left of their cells, as if a corner stood for the centre"
    across, down = np.abs(np.diff(middles)).sum(1) * size[::-1]
    return "its second coordinate changes fastest, as if y came before x" if down > 2 * across else None


def go_down_the_image(boxes: Floats) -> bool:
    """The first fifth of a dense head's anchors lie on its finest level."""
    rows = centres(boxes[: max(2, len(boxes) // 5)])[:, 1]
    return len(boxes) >= FEWEST_ANCHORS and correlation(rows, np.arange(len(rows))) > 0.7


def follow_their_boxes(found: Anchors) -> bool:
    points, middles = found.extras["keypoints"], centres(found.boxes_xyxy)
    return all(
        correlation(points[:, point, axis], middles[:, axis]) > 0.4
        and points[:, point, axis].std() > 0.3 * middles[:, axis].std()
        for point in range(points.shape[1])
        for axis in (0, 1)
    )


def stands_out(scores: Floats) -> bool:
    """Whether the last is far above the others on background."""
    typical = np.median(scores, axis=1)
    return bool(len(typical) > 1 and typical[-1] > max(0.1, 20 * typical[:-1].max()))


def correlation(first: NDArray[Any], second: NDArray[Any]) -> float:
    with np.errstate(all="ignore"):
        return float(np.nan_to_num(np.corrcoef(first, second)[0, 1])) if len(first) > 1 else 0


def objectness_by_values(scores: Floats) -> tuple[bool | None, str]:
    """Whether channel 4 is an objectness or the first class, judged on the background.

    There, classes that are conditional on an object still sum to about 1, and plain ones are all near 0.
    """
    scores = _finite(scores)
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


def background_class(scores: Floats) -> int | None:
    """The one that is all but certain wherever nothing is, among probabilities or a softmax's logits."""
    scores = _finite(scores)
    if len(scores) < 2 or not scores.size:
        return None
    logits = not are_probabilities(scores)
    typical = np.median(NUMPY.softmax(scores, 0) if logits else scores, axis=1)
    best = int(typical.argmax())
    # Among sigmoids, the commonest class is the highest too, but still far from certain.
    certain = typical[best] > 0.8 and typical.sum() < 1.1 and np.median(scores[best]) > 0
    return best if certain else None


def _finite(channels: Floats) -> Floats:
    finite = np.isfinite(channels).all(0)
    return channels if finite.all() else channels[:, finite]


def _are_corners(first: Floats, second: Floats) -> bool:
    # Huge boxes on a small input also have sizes above their centres, but those do not move together.
    if first.shape[1] < FEWEST_ANCHORS or (second >= first).all(0).mean() < 0.98:
        return False
    return all(correlation(low, high) > 0.3 for low, high in zip(first, second, strict=True))
