"""From a raw head to ranked candidates.

Few anchors pass the threshold, so they are found in the head's own layout, in one pass over it.
Only those are transposed, decoded and sorted.
"""

from dataclasses import dataclass

import numpy as np

from deploytool.boxes.decode import decode
from deploytool.graph.builder import Value
from deploytool.spec.head import BOX_CHANNELS, Head
from deploytool.spec.suppression import Suppression


@dataclass(frozen=True)
class Candidates:
    """M rows per image. A row whose score is 0 is no candidate, and its box may hold anything."""

    boxes_xyxy: Value  # [B,M,4]
    scores: Value  # [B,M]
    classes: Value  # [B,M]

    def best(self, count: Value) -> "Candidates":
        """The first `count` by falling score. Equal scores keep their order."""
        scores, order = self.scores.top(count)
        return Candidates(self.boxes_xyxy.take_rows(order, 4), scores, self.classes.take(order, axis=1))


def select(raw: Value, head: Head, spec: Suppression, probabilities: bool) -> Candidates:
    """`probabilities` promises scores in 0..1, which lets most anchors be skipped unread."""
    if probabilities:
        channels = _promising_anchors(raw, head, spec.conf)
    else:
        channels = raw if head.channel_axis == 1 else raw.swap_last_axes()
    boxes, scores = decode(channels, head, raw.builder)
    low, high = raw.builder.split(boxes, [2, 2], axis=1)
    # NaN or infinite for exactly the boxes that are inverted or not finite.
    taint = (high - low).apply("Sqrt").sum(1)
    offer = _every_class if spec.multi_label else _best_class
    return offer(boxes.swap_last_axes(), scores, taint, head, spec)


def at_most(scores: Value, limit: int) -> Value:
    """[1]: the number of rows in [B,M], or `limit` if that is fewer."""
    # Min takes integers only from opset 12.
    return scores.shape().pick([1], axis=0).cast(np.float32).apply("Min", limit).cast(np.int64)


def _promising_anchors(raw: Value, head: Head, conf: float) -> Value:
    """[B,channels,M]: those that may pass, in order. Quieter images are filled up with some that fail."""
    # The margin covers rounding in the bound, also where a GPU sums in reduced precision.
    hopeless = _score_bound(raw, head) < conf * 0.99 - 1e-7 * head.classes
    promising = (~hopeless).cast(np.float32)
    _, anchors = promising.top(_most_in_an_image(promising))
    if head.channel_axis == 1:
        return raw.take(anchors.unsqueeze(1).expand([1, head.channels, 1]), axis=2)
    return raw.take_rows(anchors, head.channels).swap_last_axes()


def _score_bound(raw: Value, head: Head) -> Value:
    """[B,N]: at least the best score of each anchor, or NaN."""
    if head.objectness:
        return raw.pick(BOX_CHANNELS, axis=head.channel_axis)
    # A sum bounds the maximum, and as a MatMul it is five times as fast as ReduceMax.
    # The weights are a matrix: with a vector, ONNX Runtime 1.32 fuses a preceding Transpose wrongly.
    is_class = np.arange(head.channels) >= BOX_CHANNELS
    if head.channel_axis == 1:
        total = raw.builder.constant(is_class[None], np.float32).apply("MatMul", raw)
    else:
        total = raw.apply("MatMul", raw.builder.constant(is_class[:, None], np.float32))
    return total.reshape([0, -1]).apply("Abs")  # a score of -inf must not hide the anchor's other classes


def _most_in_an_image(flags: Value, limit: float = np.inf) -> Value:
    """[1]. At least 1, because runtimes disagree about empty tensors."""
    return flags.sum(1, keep=False).max(0).apply("Clip", 1, limit).cast(np.int64)


def _best_class(boxes: Value, scores: Value, taint: Value, head: Head, spec: Suppression) -> Candidates:
    best = scores.max(1, keep=False)
    finite = (taint + scores.sum(1)).apply("Abs").reshape([0, -1]) < np.inf
    offered = Candidates(boxes, best.where(finite & (best > spec.conf)), scores.argmax(1, keep=False))
    return offered.best(at_most(best, spec.max_candidates))


def _every_class(boxes: Value, scores: Value, taint: Value, head: Head, spec: Suppression) -> Candidates:
    # Anchor by anchor, so that ties go to the lower anchor and then the lower class.
    flat = (scores + taint * 0).swap_last_axes().reshape([0, -1])
    offered = (flat > spec.conf) & (flat < np.inf)
    best, pair = flat.where(offered).top(_most_in_an_image(offered.cast(np.float32), spec.max_candidates))
    return Candidates(boxes.take_rows(pair / head.classes, 4), best, pair.apply("Mod", head.classes))
