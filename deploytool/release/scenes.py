"""Made-up heads on which a cap or a threshold that differs from the expected one changes the boxes."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from deploytool.boxes.detections import Detections
from deploytool.boxes.encode import anchor_centres, encode
from deploytool.boxes.geometry import Floats, Indices, blocks, centres, from_cxcywh
from deploytool.spec.head import Head, Size
from deploytool.spec.suppression import Suppression

MOST_CANDIDATES, MOST_CLASSES = 4096, 1300
BEST_SCORE = 0.98
FILLED = 0.7  # of a cell's side, by its box
SHORTEST_SIDE = 4
OTHER_CLASS_EVERY = 16
IOU_MARGIN, SCORE_MARGIN = 0.01, 0.01  # the second is a share of the threshold
PAIRS, RIVALS, OVERHANG_PX = 25, 3, 5
LOWEST_PROBED_CONF = 5e-4  # under this, the margin is within the error of a runtime's sigmoid


@dataclass(frozen=True)
class TableForm:
    """The table that a scene is written into."""

    head: Head
    anchors: int
    size: Size
    dtype: np.dtype[Any]

    @property
    def classes(self) -> Indices:
        """The classes that an object can have."""
        return np.flatnonzero(np.arange(self.head.classes) != self.head.background)


def crowd(form: TableForm, spec: Suppression) -> Floats:
    """Returns a table with a few more separate objects than `max_det`, nearly all of one class.

    Duplicates of the better objects push the last ones down to the last places among the candidates.
    """
    room = min(spec.max_candidates or form.anchors, form.anchors, MOST_CANDIDATES)
    side = max(SHORTEST_SIDE, 1.2 * math.sqrt(spec.min_area)) / FILLED
    fitting = max(1, int(min(form.size[0] / side, form.size[1] / side)) ** 2)
    count = min(spec.max_det + 4 + spec.max_det // 50, room, fitting)
    # Each object has one score for itself and the next for its duplicates, which are interchangeable.
    levels = np.linspace(spec.conf + 0.05 * (1 - spec.conf), max(BEST_SCORE, (1 + spec.conf) / 2), 2 * count)
    scores = np.unique(levels.astype(form.dtype))[::-1].astype(np.float32)
    ranks = np.arange(max(1, len(scores) // 2))

    classes = np.full(len(ranks), form.classes[0])
    rare = ranks[OTHER_CLASS_EVERY - 1 :: OTHER_CLASS_EVERY]
    classes[rare] = form.classes[np.linspace(len(form.classes) - 1, 0, len(rare), False).round().astype(int)]
    boxes = np.random.default_rng(0).permutation(_apart(len(ranks), form.size))
    objects = Detections(boxes, scores[2 * ranks], classes)
    copied = ranks[: max(1, min(spec.max_det, len(ranks)) - 1)]
    copied = copied[classes[copied] == form.classes[0]]

    places = _anchors_for(objects, form)
    spare, originals = _anchors_for_duplicates(objects[copied], places, room - len(places), form)
    originals = copied[originals]
    duplicates = Detections(boxes[originals], scores.take(2 * originals + 1, mode="clip"), classes[originals])
    everything = Detections.joined([objects, duplicates])
    return encode(everything, np.concatenate([places, spare]), form.head, form.anchors, form.size)


def borderline(form: TableForm, spec: Suppression) -> Floats | None:
    """Returns a table with a score just on each side of `conf`, and a pair just on each side of `iou`.

    These cannot be part of the crowd, where `max_det` removes the lowest scores.
    """
    if spec.conf < LOWEST_PROBED_CONF:
        return None
    cells = _apart(4, form.size)
    high = spec.conf + (1 - spec.conf) * np.array([0.9, 0.8, 0.7, 0.6])
    boxes = [*cells]
    scores = [high[0], high[1], min(spec.conf * (1 + SCORE_MARGIN), high[3]), spec.conf * (1 - SCORE_MARGIN)]
    for outer, overlap, score in zip(
        cells, spec.iou + IOU_MARGIN * np.array([-1, 1]), high[2:], strict=False
    ):
        if IOU_MARGIN < overlap < 1:
            # With the same centre, DIoU is the IoU too.
            inset = (outer[2] - outer[0] + spec.pixel_offset) * (1 - overlap) / 2
            boxes.append(outer + np.array([inset, 0, -inset, 0]))
            scores.append(score)
    classes = np.full(len(boxes), form.classes[0])
    objects = Detections(np.array(boxes, np.float32), np.array(scores, np.float32), classes)[: form.anchors]
    return encode(objects, _anchors_for(objects, form), form.head, form.anchors, form.size)


def graded_overlaps(form: TableForm, spec: Suppression) -> Floats:
    """Returns a table of pairs whose IoUs rise from 0 to 1, on which each method and threshold differs."""
    outer = _apart(PAIRS, form.size)
    insets = (outer[:, 2] - outer[:, 0]) * (1 - (np.arange(PAIRS) + 0.3) / PAIRS) / 2
    boxes = np.vstack([outer, outer + np.outer(insets, [1, 0, -1, 0])]).astype(np.float32)
    scores = spec.conf + (1 - spec.conf) * np.linspace(0.95, 0.75, len(boxes), dtype=np.float32)
    objects = Detections(boxes, scores, np.full(len(boxes), form.classes[0]))[: form.anchors]
    return encode(objects, _anchors_for(objects, form), form.head, form.anchors, form.size)


def every_class_and_size(form: TableForm, spec: Suppression) -> Floats:
    """Returns a table with boxes from the whole input down, a wide and a tall one, and one of every class."""
    shares = np.array([[0.96, 0.96], [0.55, 0.55], [0.3, 0.3], [0.15, 0.15], [0.9, 0.08], [0.08, 0.9]])
    sized = from_cxcywh(
        (np.hstack([np.full_like(shares, 0.5), shares]) * np.tile(form.size[::-1], 2)).astype(np.float32)
    )
    classes = form.classes[: max(1, min(spec.max_det, MOST_CLASSES) - len(sized))]
    boxes = np.vstack([sized, _apart(max(len(classes), 64), form.size)[: len(classes)]])
    scores = spec.conf + (1 - spec.conf) * np.linspace(0.9, 0.2, len(boxes))
    objects = Detections(
        boxes, scores.astype(np.float32), np.append(np.full(len(sized), classes[0]), classes)
    )
    objects = objects[: form.anchors]
    return encode(objects, _anchors_for(objects, form), form.head, form.anchors, form.size)


def class_rivals(form: TableForm, spec: Suppression) -> Floats:
    """Returns a table with boxes that two classes share, on two anchors and on one, and boxes that stick out.

    It shows whether classes compete, whether an anchor offers several, and whether boxes are clipped.
    """
    cells = _apart(3 * RIVALS, form.size)
    cells[-RIVALS:, 3] = form.size[0] + OVERHANG_PX
    scores = spec.conf + (1 - spec.conf) * np.linspace(0.6, 0.2, len(cells) + 2 * RIVALS)
    objects = Detections(
        np.vstack([cells, cells[: 2 * RIVALS]]),
        scores.astype(np.float32),
        np.repeat(form.classes[[0, -1]], [len(cells), 2 * RIVALS]),
    )[: form.anchors]
    places = _anchors_for(objects, form)
    shared = np.arange(len(cells) + RIVALS, len(objects))
    places[shared] = places[shared - len(cells)]
    return encode(objects, places, form.head, form.anchors, form.size)


def _apart(count: int, size: Size) -> Floats:
    """Returns boxes in the cells of a grid over the image."""
    across = math.ceil(math.sqrt(count))
    cell = np.array(size[::-1]) / across
    middles = (np.stack(np.divmod(np.arange(count), across)[::-1], 1) + 0.5) * cell
    sides = np.tile(cell * FILLED, (count, 1))
    return from_cxcywh(np.hstack([middles, sides]).astype(np.float32))


def _anchors_for(objects: Detections, form: TableForm) -> Indices:
    """Returns a different anchor for each object: on a grid the nearest, as some heads reach no farther."""
    if not form.head.has_grid:
        return _spare_anchors(np.empty(0, np.intp), form)[: len(objects)]
    x, y = np.ascontiguousarray(anchor_centres(np.arange(form.anchors), form.head, form.size).T)
    places = np.empty(len(objects), np.intp)
    for row, (centre_x, centre_y) in enumerate(centres(objects.boxes_xyxy)):
        places[row] = (np.abs(x - centre_x) + np.abs(y - centre_y)).argmin()
        x[places[row]] = np.inf
    return places


def _spare_anchors(taken: Indices, form: TableForm) -> Indices:
    """Returns the others in no order, so that a cap on unsorted anchors shows too."""
    # The first stays background if it can. It wins the ties at 0, and then suppresses the rest at once.
    shuffled = np.append(np.random.default_rng(0).permutation(np.arange(1, form.anchors)), 0)
    return shuffled[~np.isin(shuffled, taken)]


def _anchors_for_duplicates(
    objects: Detections, taken: Indices, count: int, form: TableForm
) -> tuple[Indices, Indices]:
    """Returns spare anchors, and for each the object that it repeats: on a grid the nearest."""
    spare = _spare_anchors(taken, form)
    if not form.head.has_grid:
        return spare[:count], np.resize(np.arange(len(objects)), len(spare[:count]))
    spare = spare[: 3 * count]
    points, targets = anchor_centres(spare, form.head, form.size), centres(objects.boxes_xyxy)
    nearest = np.empty(len(spare), np.intp)
    for rows in blocks(len(points), len(targets)):
        across, down = (np.abs(points[rows, axis, None] - targets[:, axis]) for axis in (0, 1))
        nearest[rows] = np.maximum(across, down).argmin(1)
    # A head of distances in bins can only give a box that holds the anchor.
    closest = np.abs(points - targets[nearest]).max(1).argsort(kind="stable")[:count]
    return spare[closest], nearest[closest]
