"""Whether keypoints, angles and masks stayed with their boxes, to within rounding."""

from collections.abc import Iterator

import numpy as np

from deploytool.boxes.detections import Anchors, Detections
from deploytool.boxes.geometry import Floats, Mask, centres, sides
from deploytool.compare.closeness import close_boxes, score_slack
from deploytool.compare.matching import Matching
from deploytool.spec.tensors import Extra
from deploytool.spec.tolerances import Tolerances

MASK_SLACK = 5  # times a box's share, of the largest value


def strays(
    expected: Detections, actual: Detections, pairs: Matching, anchors: Anchors | None, tolerances: Tolerances
) -> Iterator[tuple[Extra, int]]:
    """For each extra that both have, how many of the candidate's boxes have one that is not theirs."""
    for name in (name for name in expected.extras if name in actual.extras):
        ours, theirs = expected.extras[name], actual.extras[name]
        if ours.shape[1:] != theirs.shape[1:]:
            yield name, len(actual)
            continue
        boxes = expected.boxes_xyxy[pairs.expected]
        right = np.zeros(len(actual), np.bool_)
        right[pairs.actual] = close_extras(
            name, ours[pairs.expected], theirs[pairs.actual], boxes, tolerances
        )
        doubted = np.flatnonzero(~right) if anchors else pairs.actual[~right[pairs.actual]]
        # Anchors of one object can have the same box and score, and rounding picks between them.
        pool = anchors or expected
        wrong = 0
        for row in doubted:
            near = close_boxes(pool.boxes_xyxy, actual.boxes_xyxy[row], tolerances)
            if anchors and actual.classes[row] in range(anchors.scores.shape[1]):
                scores = anchors.scores[:, actual.classes[row]]
                near &= scores + score_slack(scores, tolerances) >= actual.scores[row]
            own = close_extras(name, pool.extras[name][near], theirs[row], pool.boxes_xyxy[near], tolerances)
            wrong += bool(near.any() and not own.any())
        yield name, wrong


def close_extras(
    name: Extra, expected: Floats, actual: Floats, boxes: Floats, tolerances: Tolerances
) -> Mask:
    """For each row."""
    reach = sides(boxes).max(1, initial=0)
    slack = tolerances.box_px + tolerances.box_share * reach
    with np.errstate(all="ignore"):
        gap = np.where(
            (expected == actual) | (np.isnan(expected) & np.isnan(actual)), 0, np.abs(expected - actual)
        )
        if name == "angles":
            # Half a turn gives the same box. What counts is how far its ends move.
            return np.asarray(np.abs(np.sin(gap)) * reach / 2 <= slack)
        if name == "keypoints":
            # One that is not seen may lie far outside its box, and drifts as far.
            further = tolerances.box_share * np.abs(expected[..., :2] - centres(boxes)[:, None])
            placed = (gap[..., :2] <= 2 * slack[:, None, None] + further).all((1, 2))
            return np.asarray(placed & (gap[..., 2:] <= 4 * tolerances.score).all((1, 2)))
        axes = tuple(range(1, expected.ndim))
        if name == "mask_samples":  # one on a mask's edge moves with the box
            return np.asarray(gap.sum(axes) <= MASK_SLACK * tolerances.box_share * (expected.sum(axes) + 1))
        largest = np.abs(np.nan_to_num(expected)).max(axes, initial=0)
        return np.asarray(gap.max(axes, initial=0) <= MASK_SLACK * tolerances.box_share * largest + 1e-6)


def close_prototypes(expected: Floats, actual: Floats, tolerances: Tolerances) -> bool:
    if expected.shape != actual.shape:
        return False
    ours, theirs = (np.linalg.norm(each, axis=(1, 2)) for each in (expected, expected - actual))
    # Each by itself, so that two cannot change places, but a faint one is measured against the others.
    return bool((theirs <= MASK_SLACK * tolerances.box_share * np.maximum(ours, ours.mean()) + 1e-6).all())
