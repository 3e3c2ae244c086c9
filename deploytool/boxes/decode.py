"""From a head's table to boxes, scores and extras. The same code runs on arrays and builds the graph."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deploytool.boxes.arrays import NUMPY, Operations, Tensor
from deploytool.boxes.detections import Anchors, named_extras
from deploytool.boxes.formulas import Scope
from deploytool.boxes.geometry import Floats, Indices
from deploytool.boxes.grid import Grid
from deploytool.spec.head import BOX_CHANNELS, Head, Role, Size


@dataclass(frozen=True)
class Decoded:
    boxes_xyxy: Tensor  # [B,4,M]
    scores: Tensor  # [B,C,M]
    extras: Tensor | None  # [B,E,M], in the order of `Head.extras`


def decode(channels: Tensor, head: Head, ops: Operations, image: Tensor, index: Tensor) -> Decoded:
    """Of [B,channels,M], which are the anchors at `index` [B,1,M]. `image` is the width and height."""
    widths = head.widths
    part = dict(zip(widths, ops.split(channels, list(widths.values()), 1), strict=True))
    variables = Grid(head, image, ops).locate(index) if head.has_grid else {}
    if "image" in head.uses:
        variables["image"] = ops.reshape(ops.cast(image, np.float32), [1, 2, 1])
    scope = Scope(ops, variables, logits=head.scores != "probabilities")
    extras = [part["mask"]] if "mask" in part else []
    if "keypoints" in part:
        extras.append(_keypoints(part["keypoints"], head, scope))
    if "angle" in part:
        scope = replace(scope, angle=scope.evaluate(head.angle, t=part["angle"]))
        extras.append(scope.angle)
    boxes = _boxes(part["box"], head, scope)
    return Decoded(boxes, _scores(part, head, ops), ops.concat(extras, 1) if extras else None)


def gate(values: Tensor, head: Head, ops: Operations) -> Tensor:
    """From an anchor's objectness, or its only score, a factor that none of its scores is above."""
    probability = values if head.scores == "probabilities" else ops.elementwise("Sigmoid", values)
    return _power(probability, head.powers[0], ops)


def class_probabilities(values: Tensor, head: Head, ops: Operations, axis: int = 1) -> Tensor:
    if head.scores == "probabilities":
        return values
    return ops.softmax(values, axis) if head.scores == "softmax" else ops.elementwise("Sigmoid", values)


def _scores(part: Mapping[Role, Tensor], head: Head, ops: Operations) -> Tensor:
    numbers = np.arange(head.classes)[None, :, None]
    if "label" in part:
        own = ops.elementwise("Equal", part["label"], ops.constant(numbers, np.float32))
        scores = ops.cast(own, np.float32) * gate(part["score"], head, ops)
    else:
        scores = _power(class_probabilities(part["classes"], head, ops), head.powers[1], ops)
    if head.objectness:
        scores = scores * gate(part["objectness"], head, ops)
    return (
        scores if head.background is None else scores * ops.constant(numbers != head.background, np.float32)
    )


def _power(probability: Tensor, exponent: float, ops: Operations) -> Tensor:
    if exponent == 1:
        return probability
    # ONNX Runtime's sigmoid can dip below zero, which has no root.
    positive = probability * ops.cast(probability > 0, np.float32)
    return ops.elementwise("Pow", positive, ops.constant(exponent, np.float32))


def _boxes(values: Tensor, head: Head, scope: Scope) -> Tensor:
    ops = scope.ops
    if head.bins > 1:
        weights = ops.softmax(ops.reshape(values, [0, BOX_CHANNELS, head.bins, -1]), 2)
        expected = ops.total(weights * ops.constant(np.arange(head.bins)[:, None], np.float32), 2)
        values = ops.reshape(expected, [0, BOX_CHANNELS, -1])
    pairs = ops.split(values, [2, 2], 1)
    first, second = (
        scope.evaluate(formula, t=own, other=other)
        for formula, own, other in zip(head.box_formulas, pairs, pairs[::-1], strict=True)
    )
    if head.corners:
        return ops.concat([first, second], 1)
    half = second * 0.5
    return ops.concat([first - half, first + half], 1)


def _keypoints(values: Tensor, head: Head, scope: Scope) -> Tensor:
    if (head.keypoint, head.visibility) == ("t", "t"):
        return values
    ops, count, each = scope.ops, head.keypoints or 0, head.keypoint_values or 0
    # With the keypoints' axis first, the variables broadcast as they are.
    points = ops.transpose(ops.reshape(values, [0, count, each, -1]), 1, 0, 2, 3)
    places, *seen = ops.split(points, [2, 1], 2) if each == 3 else [points]
    decoded = [scope.evaluate(head.keypoint, t=places), *(scope.evaluate(head.visibility, t=t) for t in seen)]
    return ops.reshape(ops.transpose(ops.concat(decoded, 2), 1, 0, 2, 3), [0, count * each, -1])


def channels_first(raw: NDArray[Any], head: Head) -> Floats:
    return np.moveaxis(raw.astype(np.float32, copy=False), head.channel_axis, 1)


def rows_above(raw: NDArray[Any], head: Head, floor: float) -> Indices:
    """Of one image's table, at least the anchors that have a score above `floor`."""
    channels = channels_first(raw[None], head)[0]
    with np.errstate(all="ignore"):
        return np.flatnonzero(~(_score_bound(channels, head) <= np.float32(floor)))


def decode_above(raw: NDArray[Any], head: Head, floor: float, size: Size | None = None) -> Anchors:
    """Most anchors need no decoding."""
    rows = rows_above(raw, head, floor)
    return _on_the_host(raw.take(rows, axis=2 - head.channel_axis)[None], head, size, rows)[0]


def decode_batch(raw: NDArray[Any], head: Head, size: Size | None = None) -> list[Anchors]:
    return _on_the_host(raw, head, size, np.arange(raw.shape[3 - head.channel_axis]))


def _score_bound(channels: Floats, head: Head) -> Tensor:
    if "label" in head.roles:
        return gate(channels[head.span("score")][0], head, NUMPY)
    classes = channels[head.span("classes")]
    if head.objectness:
        factor = gate(channels[head.span("objectness")][0], head, NUMPY)
        most = max(1, classes.max(initial=0)) ** head.powers[1] if head.scores == "probabilities" else 1
        return factor * most if factor.min(initial=0) >= 0 else np.full_like(factor, np.inf)
    if head.scores == "softmax":
        classes = NUMPY.softmax(classes, 0)
    best = (classes if head.background is None else np.delete(classes, head.background, 0)).max(0)
    return gate(best, head, NUMPY) if head.scores == "sigmoid" else best


def _on_the_host(raw: NDArray[Any], head: Head, size: Size | None, rows: Indices) -> list[Anchors]:
    assert size or not head.needs_size
    with np.errstate(all="ignore"):
        found = decode(channels_first(raw, head), head, NUMPY, np.array(size or ())[::-1], rows[None, None])
    return [
        Anchors(
            found.boxes_xyxy[image].T,
            found.scores[image].T,
            {} if found.extras is None else named_extras(found.extras[image].T, head.extras),
        )
        for image in range(len(raw))
    ]
