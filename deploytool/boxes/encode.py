"""From boxes and scores to a head's table: the inverse of decoding, for any head."""

import numpy as np

from deploytool.boxes.arrays import NUMPY
from deploytool.boxes.decode import decode
from deploytool.boxes.detections import Detections
from deploytool.boxes.geometry import Doubles, Floats, Indices, Mask, centres
from deploytool.spec.head import BOX_CHANNELS, SCORING, Head, Size

FAINT = 1e-6  # a probability whose logit is finite
NUDGE, CLOSE_PIXELS, MOST_ROUNDS = 0.02, 0.005, 24


def encode(boxes: Detections, places: Indices, head: Head, anchors: int, size: Size) -> Floats:
    """Returns one image's table with these boxes at these anchors, and background everywhere else.

    A box that its anchor cannot express, being too far away or too large for it, is left out.
    """
    values, reached = _box_values(boxes.boxes_xyxy, places, head, size)
    channels = np.zeros((head.channels, anchors), np.float32)
    box = channels[head.span("box")]
    if not head.has_grid:
        # Copies of one box suppress each other at once. Empty ones would keep an NMS with no threshold busy.
        box[:] = _in_bins(values[:, :1], head)
    box[:, places] = _in_bins(values, head)
    _write_scores(channels, boxes[reached], places[reached], head)
    return channels if head.channel_axis == 1 else np.ascontiguousarray(channels.T)


def anchor_centres(places: Indices, head: Head, size: Size) -> Floats:
    """Returns the points [M,2] that these anchors of a grid measure their boxes from."""
    return centres(_boxes(np.zeros((BOX_CHANNELS, len(places))), places, head, size).T)


def _boxes(values: Doubles, places: Indices, head: Head, size: Size) -> Doubles:
    """Decodes the four values of each anchor, [4,M], which for a head with bins are the expectations."""
    bare = head.model_copy(update={"bins": 1, "classes": 1, "background": None})
    channels = np.zeros((1, bare.channels, len(places)), np.float32)
    channels[0, :BOX_CHANNELS] = values
    with np.errstate(all="ignore"):
        decoded = decode(channels, bare, NUMPY, np.array(size[::-1]), places[None, None])
    return np.asarray(decoded.boxes_xyxy[0], np.float64)


def _box_values(boxes_xyxy: Floats, places: Indices, head: Head, size: Size) -> tuple[Doubles, Mask]:
    """Solves the head's formulas by Newton's method, and tells for which boxes that succeeded."""
    values, damping = np.zeros((BOX_CHANNELS, len(places))), np.ones(len(places))
    misses = boxes_xyxy.T - _boxes(values, places, head, size)
    unit = np.eye(BOX_CHANNELS)
    for _ in range(MOST_ROUNDS):
        rows = np.flatnonzero((np.abs(misses).max(0) > CLOSE_PIXELS) & (damping > 1e-3))
        if not len(rows):
            break
        start, wanted, miss = values[:, rows], boxes_xyxy[rows].T, misses[:, rows]
        nudged = [_boxes(start + NUDGE * axis[:, None], places[rows], head, size) for axis in unit]
        slopes = np.nan_to_num((np.stack(nudged) - (wanted - miss)).T / NUDGE)
        step = np.linalg.solve(slopes + 1e-9 * unit, miss.T[..., None])[..., 0].T
        tried = start + damping[rows] * step
        if head.bins > 1:
            tried = tried.clip(0, head.bins - 1)
        left = wanted - _boxes(tried, places[rows], head, size)
        better = np.abs(left).sum(0) < np.abs(miss).sum(0)
        values[:, rows[better]], misses[:, rows[better]] = tried[:, better], left[:, better]
        damping[rows] = np.where(better, np.minimum(1, damping[rows] * 2), damping[rows] / 4)
    return values, np.abs(misses).max(0) <= CLOSE_PIXELS


def _in_bins(values: Doubles, head: Head) -> Doubles:
    """Shares each value between the two bins around it, as logits."""
    if head.bins == 1:
        return values
    shares = 1 - np.abs(values[:, None] - np.arange(head.bins)[:, None])
    return np.asarray(np.log(np.maximum(shares, FAINT**2)).reshape(BOX_CHANNELS * head.bins, -1))


def _write_scores(channels: Floats, boxes: Detections, places: Indices, head: Head) -> None:
    def written(probability: Doubles | float) -> Doubles:
        if head.scores == "probabilities":
            return np.asarray(probability)
        clipped = np.clip(probability, FAINT, 1 - FAINT)
        return np.asarray(np.log(clipped / (1 - clipped)))

    channels[head.span(*SCORING)] = written(0)
    scores, (objectness_power, class_power) = boxes.scores.astype(np.float64), head.powers
    if "label" in head.roles:
        channels[head.span("score"), places] = written(scores)
        channels[head.span("label"), places] = boxes.classes
        return
    if head.objectness:
        channels[head.span("objectness"), places] = written(
            1 if class_power else scores ** (1 / objectness_power)
        )
    classes = channels[head.span("classes")]
    shares = scores ** (1 / class_power) if class_power else np.ones_like(scores)
    if head.scores != "softmax":
        classes[boxes.classes, places] = written(shares)
        return
    # Against rivals whose exponentials sum to 1, a logit gives the same probability as under a sigmoid.
    if head.background is None:
        classes[:] = -np.log(max(1, head.classes - 1))
    else:
        classes[:] = np.log(FAINT / head.classes)
        classes[head.background] = 0
    classes[boxes.classes, places] = written(shares)
