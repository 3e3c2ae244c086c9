"""From a raw head to ranked candidates.

Few anchors pass the threshold. Where sizes may follow the data, those are found in one pass over the
head in its own layout, and only they are transposed, decoded and sorted.
"""

from dataclasses import dataclass

import numpy as np

from deploytool.boxes.decode import decode
from deploytool.boxes.geometry import LONGEST_SIDE
from deploytool.graph.builder import Value
from deploytool.spec.head import BOX_CHANNELS, Head
from deploytool.spec.suppression import Suppression


@dataclass(frozen=True)
class HeadFacts:
    """What is known about a head's tensor when the graph is built."""

    head: Head
    anchors: int | None = None  # None when the image size is free
    probabilities: bool = True  # scores are in 0..1, which lets most anchors be skipped unread


@dataclass(frozen=True)
class Candidates:
    """M rows per image. A row whose score is 0 is no candidate, and its box may hold anything."""

    boxes_xyxy: Value  # [B,M,4]
    scores: Value  # [B,M]
    classes: Value  # [B,M]
    rows: int | None  # M, where it is fixed

    def count(self, limit: int) -> Value:
        """[1]: M, or `limit` if that is less."""
        if self.rows is not None:
            return self.scores.builder.constant([min(self.rows, limit)])
        return self.scores.size(1).minimum(limit)

    def best(self, limit: int) -> "Candidates":
        """Up to `limit` rows, by falling score. Equal scores keep their order."""
        scores, order = self.scores.top(self.count(limit))
        rows = self.rows and min(self.rows, limit)
        return Candidates(self.boxes_xyxy.take_rows(order), scores, self.classes.take(order, axis=1), rows)


def select_by_data(raw: Value, facts: HeadFacts, spec: Suppression) -> Candidates:
    head = facts.head
    channels = _promising_anchors(raw, head, spec.conf) if facts.probabilities else _channels_first(raw, head)
    return _ranked(_offers(channels, None, head, spec), spec)


def select_fixed(raw: Value, facts: HeadFacts, spec: Suppression) -> Candidates:
    return _ranked(offer_fixed(raw, facts, spec), spec)


def offer_fixed(raw: Value, facts: HeadFacts, spec: Suppression) -> Candidates:
    """Not ranked or capped yet, and `rows` is a lower bound. Equal scores are already in order."""
    channels = _channels_first(raw, facts.head)
    if facts.anchors is None:
        # Empty anchors, so that there are enough rows however small the image.
        channels = channels.pad([0, 0, 0, 0, 0, spec.max_candidates])
    return _offers(channels, facts.anchors or spec.max_candidates, facts.head, spec)


def _ranked(offers: Candidates, spec: Suppression) -> Candidates:
    return offers if spec.multi_label else offers.best(spec.max_candidates)


def _channels_first(raw: Value, head: Head) -> Value:
    return raw if head.channel_axis == 1 else raw.transpose(0, 2, 1)


def _promising_anchors(raw: Value, head: Head, conf: float) -> Value:
    """[B,channels,M]: those that may pass, in order. Quieter images are filled up with some that fail."""
    # The margin covers rounding in the bound, also where a GPU sums in reduced precision.
    hopeless = _score_bound(raw, head) < conf * 0.99 - 1e-7 * head.classes
    promising = (~hopeless).cast(np.float32)
    _, anchors = promising.top(_most_in_an_image(promising))
    if head.channel_axis == 1:
        return raw.take(anchors.unsqueeze(1).expand([1, head.channels, 1]), axis=2)
    return raw.take_rows(anchors).transpose(0, 2, 1)


def _score_bound(raw: Value, head: Head) -> Value:
    """[B,N]: at least the best score of each anchor, or NaN."""
    if head.objectness:
        return raw.pick(BOX_CHANNELS, axis=head.channel_axis)
    # A sum bounds the maximum. A score of -inf must not hide the anchor's other classes.
    return _weighted_sum(raw, np.arange(head.channels) >= BOX_CHANNELS, head.channel_axis).apply("Abs")


def _weighted_sum(values: Value, weights: np.typing.NDArray[np.bool_], axis: int) -> Value:
    """[B,N]. MatMul is five times as fast as a reduction."""
    # The weights are a matrix: with a vector, ONNX Runtime 1.32 fuses a preceding Transpose wrongly.
    if axis == 1:
        total = values.builder.constant(weights[None], np.float32).apply("MatMul", values)
    else:
        total = values.apply("MatMul", values.builder.constant(weights[:, None], np.float32))
    return total.reshape([0, -1])


def _most_in_an_image(flags: Value, limit: float = np.inf) -> Value:
    """[1]. At least 1, because runtimes disagree about empty tensors."""
    return flags.sum(1, keep=False).max(0).apply("Clip", 1, limit).cast(np.int64)


def _offers(channels: Value, anchors: int | None, head: Head, spec: Suppression) -> Candidates:
    boxes, scores = decode(channels, head, channels.builder)
    low, high = channels.builder.split(boxes, [2, 2], axis=1)
    size = high - low
    # No squares: where a builder is left to choose fp16, they overflow for a side of 256 pixels.
    usable = ((size >= 0) & (size < LONGEST_SIDE)).cast(np.float32).sum(1) > 1
    if spec.min_area:
        usable = usable & (size.product(1) >= spec.min_area)
    offer = _every_class if spec.multi_label else _best_class
    return offer(boxes.transpose(0, 2, 1), scores, usable, anchors, head, spec)


def _best_class(
    boxes: Value, scores: Value, usable: Value, anchors: int | None, head: Head, spec: Suppression
) -> Candidates:
    classes = scores.argmax(1)
    best = scores.take(classes, axis=1)
    best = best.where(usable & (best > spec.conf)).reshape([0, -1])
    # TensorRT-RTX has no float32 MatMul for Turing GPUs.
    total = (
        scores.sum(1, keep=False) if anchors else _weighted_sum(scores, np.ones(head.classes, np.bool_), 1)
    )
    finite = total.apply("Abs") < np.inf
    return Candidates(boxes, best.where(finite), classes.reshape([0, -1]), anchors)


def _every_class(
    boxes: Value, scores: Value, usable: Value, anchors: int | None, head: Head, spec: Suppression
) -> Candidates:
    # Anchor by anchor, so that ties go to the lower anchor and then the lower class.
    flat = (scores * usable.cast(np.float32)).transpose(0, 2, 1).reshape([0, -1])
    offered = (flat > spec.conf) & (flat < np.inf)
    rows = anchors and min(anchors * head.classes, spec.max_candidates)
    count = [rows] if rows else _most_in_an_image(offered.cast(np.float32), spec.max_candidates)
    best, pair = flat.where(offered).top(count)
    return Candidates(boxes.take_rows(pair / head.classes), best, pair.apply("Mod", head.classes), rows)
