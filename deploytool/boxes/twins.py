"""Boxes that lie on a better one, which suppression should have removed."""

from collections import Counter

import numpy as np

from deploytool.boxes.detections import Detections
from deploytool.boxes.geometry import Floats, iou
from deploytool.boxes.neighbours import BoxIndex, reach_of
from deploytool.boxes.suppress import groups
from deploytool.spec.suppression import Suppression

TWIN_IOU, TWIN_SHARE, FEW_TWINS = 0.7, 0.3, 2


def count_twins(found: Detections, overlap: float = TWIN_IOU) -> Counter[bool]:
    """Of the boxes above the usual threshold, which all but lie on a better one of their class."""
    usual = Suppression()
    return Counter(
        (overlap_with_an_earlier_rival(found[found.scores > usual.conf].ranked(), usual) > overlap).tolist()
    )


def too_many_twins(twins: int, boxes: int) -> str | None:
    """A dense head without NMS has twins for most boxes, and a one-to-one head for a few."""
    if twins <= max(FEW_TWINS, TWIN_SHARE * boxes):
        return None
    return f"it should need no NMS, but {twins} of its {boxes} boxes lie on a better one of their class"


def overlap_with_an_earlier_rival(detections: Detections, spec: Suppression) -> Floats:
    """For each box, its highest IoU with one before it that it competes with."""
    boxes, group, reach = detections.shapes, groups(detections.classes, spec), reach_of(detections.shapes)
    highest = np.zeros(len(boxes), np.float32)
    for rows, columns in BoxIndex(reach).blocks_near(reach):
        row, column = np.nonzero((group[rows, None] == group[columns]) & (rows[:, None] < columns))
        earlier, later = rows[row], columns[column]
        np.fmax.at(highest, later, iou(boxes[earlier], boxes[later], spec.pixel_offset))
    return highest
