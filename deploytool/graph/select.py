"""From a raw head to ranked candidates.

Few anchors pass the threshold. Where sizes may follow the data, those are found in one pass over the
head in its own layout, and only they are transposed, decoded and sorted.
"""

from dataclasses import dataclass, replace

import numpy as np

from deploytool.boxes.decode import Decoded, class_probabilities, decode, gate
from deploytool.boxes.geometry import LONGEST_SIDE
from deploytool.graph.builder import Value
from deploytool.spec.head import Head, Size
from deploytool.spec.suppression import Suppression


@dataclass(frozen=True)
class HeadFacts:
    """What is known about a head's tensor when the graph is built."""

    head: Head
    anchors: int | None = None  # None when the image size is free
    probabilities: bool = True  # scores are in 0..1, which lets most anchors be skipped unread
    size: Size | None = None  # of the image, where it is fixed
    image: Value | None = None  # otherwise its width and height, if decoding needs them


@dataclass(frozen=True)
class Candidates:
    """M rows per image. A row whose score is 0 is no candidate, and its box may hold anything."""

    boxes_xyxy: Value  # [B,M,4]
    scores: Value  # [B,M]
    classes: Value  # [B,M]
    rows: int | None  # M, where it is fixed
    extras: Value | None = None  # [B,M,E]
    oriented: bool = False  # the last of the extras is then the angle

    def count(self, limit: int) -> Value:
        """[1]: M, or `limit` if that is less."""
        if self.rows is not None:
            return self.scores.builder.constant([min(self.rows, limit)])
        return self.scores.size(1).minimum(limit)

    def best(self, limit: int) -> "Candidates":
        """Up to `limit` rows, by falling score. Equal scores keep their order."""
        scores, order = self.scores.top(self.count(limit))
        return self.at(order, scores, self.classes.take(order, axis=1), self.rows and min(self.rows, limit))

    def capped(self, limit: int) -> "Candidates":
        """The same rows, of which only the best `limit` stay candidates. Nothing is sorted if all do."""
        builder = self.scores.builder
        within = self.scores.size(1) < limit + 1
        scores, places = self.scores.top(builder.constant([1]).where(within, [limit]))
        return replace(self, scores=(self.scores * within.cast(np.float32)).put(places, scores, axis=1))

    def at(self, places: Value, scores: Value, classes: Value, rows: int | None) -> "Candidates":
        """The boxes and extras at those places, with these scores and classes."""
        extras = self.extras and self.extras.take_rows(places)
        return Candidates(self.boxes_xyxy.take_rows(places), scores, classes, rows, extras, self.oriented)


def select_by_data(raw: Value, facts: HeadFacts, spec: Suppression) -> Candidates:
    if not facts.probabilities:
        return _ranked(_offers(_every_anchor(raw, facts), None, facts.head, spec), spec)
    return select_among(*promising(raw, facts.head, spec.conf), facts, spec)


def promising(raw: Value, head: Head, conf: float) -> tuple[Value, Value]:
    """The channels [B,channels,M] of the anchors that may pass, and those anchors [B,M]."""
    # The margin covers rounding in the bound, also where a GPU sums in reduced precision.
    index = flagged(~(_score_bound(raw, head) < conf * 0.99 - 1e-7 * head.classes))
    if head.channel_axis == 1:
        return raw.take(index.unsqueeze(1).expand([1, head.channels, 1]), axis=2), index
    return raw.take_rows(index).transpose(0, 2, 1), index


def flagged(flags: Value) -> Value:
    """[B,M]: their places, in order. Quieter images are filled up with others."""
    ones = flags.cast(np.float32)
    return ones.top(_most_in_an_image(ones))[1]


def select_among(channels: Value, index: Value, facts: HeadFacts, spec: Suppression) -> Candidates:
    return _ranked(_offers(_decoded(channels, facts, index.unsqueeze(1)), None, facts.head, spec), spec)


def select_fixed(raw: Value, facts: HeadFacts, spec: Suppression) -> Candidates:
    return _ranked(offer_fixed(raw, facts, spec), spec)


def offer_fixed(raw: Value, facts: HeadFacts, spec: Suppression) -> Candidates:
    """Not ranked or capped yet, and `rows` is a lower bound. Equal scores are already in order."""
    found = _every_anchor(raw, facts)
    if facts.anchors is None:
        # Empty anchors, so that there are enough rows however small the image.
        more = [0, 0, 0, 0, 0, spec.max_candidates]
        found = Decoded(
            found.boxes_xyxy.pad(more), found.scores.pad(more), found.extras and found.extras.pad(more)
        )
    return _offers(found, facts.anchors or spec.max_candidates, facts.head, spec)


def _ranked(offers: Candidates, spec: Suppression) -> Candidates:
    if spec.multi_label:
        return offers
    # ONNX Runtime's operator ranks each class for itself, and gives a tie to the earlier row.
    ranks_itself = offers.rows is None and spec.is_plain_hard and not offers.oriented
    return offers.capped(spec.max_candidates) if ranks_itself else offers.best(spec.max_candidates)


def _every_anchor(raw: Value, facts: HeadFacts) -> Decoded:
    builder, channels = raw.builder, raw if facts.head.channel_axis == 1 else raw.transpose(0, 2, 1)
    count = builder.constant([facts.anchors]) if facts.anchors else channels.size(2)
    return _decoded(channels, facts, builder.count_to(count).reshape([1, 1, -1]))


def _decoded(channels: Value, facts: HeadFacts, index: Value) -> Decoded:
    image = channels.builder.constant(facts.size[::-1]) if facts.size else facts.image
    return decode(channels, facts.head, channels.builder, image, index)


def _score_bound(raw: Value, head: Head) -> Value:
    """[B,N]: at least the best score of each anchor, or NaN."""
    axis, builder = head.channel_axis, raw.builder
    if head.objectness or "score" in head.roles:
        column = raw.pick(head.span("objectness" if head.objectness else "score").start, axis)
        factor: Value = gate(column, head, builder)
        return factor
    counted, classes = np.zeros(head.channels, np.bool_), head.span("classes")
    counted[classes] = np.arange(head.classes) != head.background
    if head.scores != "probabilities":
        logits = raw.apply(
            "Slice", *(builder.constant([each]) for each in (classes.start, classes.stop, axis))
        )
        raw, counted = class_probabilities(logits, head, builder, axis), counted[classes]
    # A sum bounds the maximum. A score of -inf must not hide the anchor's other classes.
    return _weighted_sum(raw, counted, axis).reshape([0, -1]).apply("Abs")


def _weighted_sum(values: Value, weights: np.typing.NDArray[np.bool_], axis: int) -> Value:
    """The axis stays. MatMul is five times as fast as a reduction."""
    # The weights are a matrix: with a vector, ONNX Runtime 1.32 fuses a preceding Transpose wrongly.
    if axis == 1:
        return values.builder.constant(weights[None], np.float32).apply("MatMul", values)
    return values.apply("MatMul", values.builder.constant(weights[:, None], np.float32))


def _most_in_an_image(flags: Value, limit: float = np.inf) -> Value:
    """[1]. At least 1, because runtimes disagree about empty tensors."""
    return flags.sum(1, keep=False).max(0).apply("Clip", 1, limit).cast(np.int64)


def _offers(found: Decoded, anchors: int | None, head: Head, spec: Suppression) -> Candidates:
    boxes, scores, oriented = found.boxes_xyxy, found.scores, "angles" in head.extras
    low, high = boxes.builder.split(boxes, [2, 2], axis=1)
    size = high - low
    # No squares: where a builder is left to choose fp16, they overflow for a side of 256 pixels.
    usable = ((size >= 0) & (size < LONGEST_SIDE)).cast(np.float32).sum(1) > 1
    if spec.min_area:
        usable = usable & (size.pick([0], axis=1) * size.pick([1], axis=1) >= spec.min_area)
    if found.extras and oriented:
        usable = usable & (found.extras.pick([head.extra_channels - 1], axis=1).apply("Abs") < np.inf)
    extras = found.extras and found.extras.transpose(0, 2, 1)
    every = Candidates(boxes.transpose(0, 2, 1), scores, scores, anchors, extras, oriented)
    return (_every_class if spec.multi_label else _best_class)(every, usable, head, spec)


def _best_class(every: Candidates, usable: Value, head: Head, spec: Suppression) -> Candidates:
    """`every` still has the scores of all classes, [B,C,M]."""
    scores = every.scores
    classes = scores.argmax(1)
    best = scores.take(classes, axis=1)
    # TensorRT-RTX has no float32 MatMul for Turing GPUs.
    total = scores.sum(1) if every.rows else _weighted_sum(scores, np.ones(head.classes, np.bool_), 1)
    best = best.where(usable & (best > spec.conf) & (total.apply("Abs") < np.inf))
    return replace(every, scores=best.reshape([0, -1]), classes=classes.reshape([0, -1]))


def _every_class(every: Candidates, usable: Value, head: Head, spec: Suppression) -> Candidates:
    # Anchor by anchor, so that ties go to the lower anchor and then the lower class.
    flat = (every.scores * usable.cast(np.float32)).transpose(0, 2, 1).reshape([0, -1])
    offered = (flat > spec.conf) & (flat < np.inf)
    rows = every.rows and min(every.rows * head.classes, spec.max_candidates)
    count = [rows] if rows else _most_in_an_image(offered.cast(np.float32), spec.max_candidates)
    best, pair = flat.where(offered).top(count)
    return every.at(pair / head.classes, best, pair.apply("Mod", head.classes), rows)
