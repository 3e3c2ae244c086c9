"""Whether two values differ by no more than rounding."""

import numpy as np

from deploytool.boxes.geometry import Floats, Mask, sides
from deploytool.spec.tolerances import Tolerances

SIGMOID_ERROR = 5e-7  # of ONNX Runtime's, however small its result


def score_slack(scores: Floats | float, tolerances: Tolerances) -> Floats:
    """Rounding moves a logit, so a small probability drifts less than a large one."""
    slack = tolerances.score * np.minimum(1, 2 * np.sqrt(np.abs(scores)))
    return np.asarray(np.maximum(slack, min(tolerances.score, SIGMOID_ERROR)), np.float32)


def corner_slack(boxes: Floats, tolerances: Tolerances) -> Floats:
    """For each coordinate. It grows with the box."""
    return np.asarray(tolerances.box_px + tolerances.box_share * np.abs(np.tile(sides(boxes), 2)))


def overlap_slack(boxes: Floats, tolerances: Tolerances) -> Floats:
    """The same shift of a corner moves a small box's overlaps further than a large one's."""
    return np.asarray(tolerances.iou + tolerances.box_px / 3 / np.maximum(sides(boxes).min(1), 1))


def close_boxes(expected: Floats, actual: Floats, tolerances: Tolerances) -> Mask:
    with np.errstate(all="ignore"):
        return np.asarray((np.abs(expected - actual) <= corner_slack(expected, tolerances)).all(-1))
