"""Whether two values differ by no more than rounding."""

import numpy as np

from deploytool.boxes.geometry import Floats, Mask, iou, sides
from deploytool.spec.tolerances import Tolerances

SIGMOID_ERROR = 5e-7  # of ONNX Runtime's, however small its result
SMALL_SIDE = 25  # px; the overlaps of such a box drift twice as far as a large one's


def score_slack(scores: Floats | float, tolerances: Tolerances) -> Floats:
    """Rounding moves a logit, so a small probability drifts less than a large one."""
    slack = tolerances.score * np.minimum(1, 2 * np.sqrt(np.abs(scores)))
    return np.asarray(np.maximum(slack, min(tolerances.score, SIGMOID_ERROR)), np.float32)


def corner_slack(boxes: Floats, tolerances: Tolerances) -> Floats:
    """For each coordinate. It grows with the box."""
    return np.asarray(tolerances.box_px + tolerances.box_share * np.abs(np.tile(sides(boxes), 2)))


def overlap_slack(boxes: Floats, tolerances: Tolerances) -> Floats:
    """The same shift of a corner moves a small box's overlaps further than a large one's."""
    return np.asarray(tolerances.iou * (1 + SMALL_SIDE / np.maximum(sides(boxes).min(1), 1)))


def close_boxes(expected: Floats, actual: Floats, tolerances: Tolerances) -> Mask:
    """Whether every corner is within tolerance. That is not enough for a box of a few pixels."""
    with np.errstate(all="ignore"):
        close = np.asarray((np.abs(expected - actual) <= corner_slack(expected, tolerances)).all(-1))
        if tolerances.match_iou and close.any():
            pairs = (np.broadcast_to(side, (*close.shape, 4))[close] for side in (expected, actual))
            close[close] = match_overlap(*pairs) >= tolerances.match_iou
        return close


def match_overlap(expected: Floats, actual: Floats) -> Floats:
    """Returns the IoU, with a pixel added to each side so that a box of no area overlaps itself."""
    upright = (
        np.concatenate(
            [np.minimum(side[..., :2], side[..., 2:]), np.maximum(side[..., :2], side[..., 2:])], -1
        )
        for side in (expected, actual)
    )
    return iou(next(upright), next(upright), pixel_offset=True)
