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

OPERATOR_MOST_BOXES = 10_000  # in a crowd of about this many, the loop becomes the faster
MOST_SUMMED_CLASSES = 1000  # the background scores of more add up to any threshold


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

    def best(self, limit: int | None) -> "Candidates":
        """Up to `limit` rows, or all for None, by falling score. Equal scores keep their order."""
        rows = self.rows and min(self.rows, limit or self.rows)
        count = self.scores.builder.constant([rows]) if rows else self.scores.size(1)
        scores, order = self.scores.top(count.minimum(limit) if limit and not rows else count)
        return self.at(order, scores, self.classes.take(order, axis=1), rows)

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


def suits_the_operator(spec: Suppression, oriented: bool) -> bool:
    """Tells whether `NonMaxSuppression` can do this, in time and memory that are in proportion."""
    # It compares each candidate with every kept box, and needs a row of all candidates for each group.
    wasteful = spec.max_det > OPERATOR_MOST_BOXES or (spec.multi_label and bool(spec.class_group))
    return spec.is_plain_hard and not oriented and not (wasteful and spec.max_candidates is None)


def decode_by_data(raw: Value, facts: HeadFacts, spec: Suppression) -> Decoded:
    """Decodes the anchors that may pass the score threshold."""
    if not facts.probabilities:
        return _every_anchor(raw, facts)
    return decode_among(*promising(raw, facts.head, spec.conf), facts)


def select_by_data(found: Decoded, head: Head, spec: Suppression) -> Candidates:
    return _ranked(_offers(found, None, head, spec), spec)


def promising(raw: Value, head: Head, conf: float) -> tuple[Value, Value]:
    """The channels [B,channels,M] of the anchors that may pass, and those anchors [B,M]."""
    # The margin covers rounding in the bound, also where a GPU sums in reduced precision.
    summed = head.classes if head.classes <= MOST_SUMMED_CLASSES else 1
    index = flagged(~(_score_bound(raw, head) < conf * 0.99 - 1e-7 * summed))
    if head.channel_axis == 1:
        # These indices can be as many as the head's values.
        places = index.cast(np.int32).unsqueeze(1).expand([1, head.channels, 1])
        return raw.take(places, axis=2), index
    return raw.take_rows(index).transpose(0, 2, 1), index


def flagged(flags: Value) -> Value:
    """[B,M]: their places, in order. Quieter images are filled up with others."""
    ones = flags.cast(np.float32)
    return ones.top(_most_in_an_image(ones))[1]


def decode_among(channels: Value, index: Value, facts: HeadFacts) -> Decoded:
    """Decodes the channels [B,channels,M] of the anchors [B,M]."""
    return _decoded(channels, facts, index.unsqueeze(1))


def select_fixed(raw: Value, facts: HeadFacts, spec: Suppression) -> Candidates:
    return _ranked(offer_fixed(raw, facts, spec), spec)


def offer_fixed(raw: Value, facts: HeadFacts, spec: Suppression) -> Candidates:
    """Not ranked or capped yet, and `rows` is a lower bound. Equal scores are already in order."""
    assert spec.max_candidates, "a target with fixed shapes has a limit"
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
    if offers.rows is None and suits_the_operator(spec, offers.oriented):
        return offers.capped(spec.max_candidates) if spec.max_candidates else offers
    return offers.best(_most_needed(spec))


def _most_needed(spec: Suppression) -> int | None:
    """Returns how many candidates to rank, or None for all. Without suppression, `max_det` are enough."""
    return spec.max_candidates or (spec.max_det if spec.nms == "none" else None)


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
    many = head.classes > MOST_SUMMED_CLASSES
    if many or head.scores != "probabilities":
        values = raw.apply(
            "Slice", *(builder.constant([each]) for each in (classes.start, classes.stop, axis))
        )
        raw, counted = class_probabilities(values, head, builder, axis), counted[classes]
    if many:
        if head.background is not None:
            raw = raw * builder.constant(counted[:, None] if axis == 1 else counted, np.float32)
        # A maximum may lose an anchor's other classes to its one NaN, which the sum then shows.
        return (raw.max(axis) + _weighted_sum(raw, counted, axis) * 0).reshape([0, -1])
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
    if spec.multi_label:
        return best_pairs(offers_by_class(found, anchors, head, spec), head.classes, _most_needed(spec))
    return _best_class(*_usable_anchors(found, anchors, head, spec), head, spec)


def offers_by_class(found: Decoded, anchors: int | None, head: Head, spec: Suppression) -> Candidates:
    """Returns a row for each anchor, with scores [B,C,M] that are 0 for each class that it does not offer."""
    every, usable = _usable_anchors(found, anchors, head, spec)
    scores = every.scores * usable.cast(np.float32)
    return replace(every, scores=scores.where((scores > spec.conf) & (scores < np.inf)))


def best_pairs(by_class: Candidates, classes: int, limit: int | None) -> Candidates:
    """Returns up to `limit` (anchor, class) pairs of `offers_by_class`, by falling score."""
    # Anchor by anchor, so that ties go to the lower anchor and then the lower class.
    flat = by_class.scores.transpose(0, 2, 1).reshape([0, -1])
    rows = by_class.rows and min(by_class.rows * classes, limit or by_class.rows * classes)
    best, pair = flat.top([rows] if rows else _most_in_an_image(flat.apply("Sign"), limit or np.inf))
    return by_class.at(pair / classes, best, pair.apply("Mod", classes), rows)


def _usable_anchors(
    found: Decoded, anchors: int | None, head: Head, spec: Suppression
) -> tuple[Candidates, Value]:
    """Returns the anchors with the scores of all classes, [B,C,M], and which have a sound box, [B,1,M]."""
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
    return Candidates(boxes.transpose(0, 2, 1), scores, scores, anchors, extras, oriented), usable


def _best_class(every: Candidates, usable: Value, head: Head, spec: Suppression) -> Candidates:
    scores = every.scores
    classes = scores.argmax(1)
    best = scores.take(classes, axis=1)
    # TensorRT-RTX has no float32 MatMul for Turing GPUs.
    total = scores.sum(1) if every.rows else _weighted_sum(scores, np.ones(head.classes, np.bool_), 1)
    best = best.where(usable & (best > spec.conf) & (total.apply("Abs") < np.inf))
    return replace(every, scores=best.reshape([0, -1]), classes=classes.reshape([0, -1]))
