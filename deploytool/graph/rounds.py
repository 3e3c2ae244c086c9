"""Suppression in few rounds, with sizes that follow the data.

Scores only fall. So a candidate that outranks every live box that could lower its score is final, and
all such candidates can be emitted at once, with the sequential result. Each round looks for them among
the best few, which keeps work and memory far below a table of all pairs.
"""

import numpy as np

from deploytool.graph.builder import Value
from deploytool.graph.methods import Rule

WINDOW = 48
FIRST_DEPTH, DEPTH_GROWTH = 4096, 4  # candidates, from the best down
CANDIDATES_PER_BOX = 12  # so that a crowd seldom needs a second attempt
MOST_ATTEMPTS = 12  # the last is deeper than any tensor


def suppress_in_rounds(table: Value, scores: Value, rule: Rule) -> Value:
    """Image by image, so that a quiet one does not pay for a busy neighbour."""
    builder = scores.builder
    always = builder.constant(True, np.bool_)

    def image(index: Value) -> list[Value]:
        own = table.pick(index, axis=1), scores.pick(index, axis=0), rule
        return [always, _one_image(*own, rule.conf) if rule.spec.max_candidates else _as_deep_as_needed(*own)]

    return builder.loop(scores.shape().pick(0, axis=0), always, [], image)[0]


def _as_deep_as_needed(table: Value, scores: Value, rule: Rule) -> Value:
    """Suppresses the best candidates, and more of them only if a weaker one could still be a detection."""
    builder, padded, count = scores.builder, scores.pad([0, 1]), scores.shape().pick(0, axis=0)

    def attempt(_: Value, depth: Value, __: Value) -> list[Value]:
        best_left_out = padded.pick(depth.minimum(count), axis=0)
        final = _one_image(table, scores, rule, best_left_out)
        settled = (final > best_left_out).cast(np.float32).sum(0, keep=False)
        go_on = (best_left_out > rule.conf) & (settled < rule.spec.max_det)
        return [go_on, depth * DEPTH_GROWTH, final]

    depth = builder.constant(max(FIRST_DEPTH, CANDIDATES_PER_BOX * rule.spec.max_det))
    return builder.loop(
        builder.constant(MOST_ATTEMPTS), builder.constant(True, np.bool_), [depth, scores], attempt
    )[1]


def _one_image(table: Value, scores: Value, rule: Rule, floor: Value) -> Value:
    """Returns the final scores of the candidates that start above `floor`, and 0 for the others."""
    builder = scores.builder

    def step(_: Value, final: Value, places: Value, live: Value, table: Value) -> list[Value]:
        rows, best = _unrivalled(table, live, rule)
        final = final.put(places.take(rows, axis=0), best)
        influence = rule.influence(
            rule.boxes(_columns(table, rows, rule).unsqueeze(2)), rule.boxes(table.unsqueeze(1))
        )
        live = (live * rule.decay(influence, axis=1).reshape([-1])).put(rows, best * 0)
        left, left_scores, left_table = _still_live(live, table, rule, rule.conf)
        return [_unfinished(live, final, rule), final, places.take(left, axis=0), left_scores, left_table]

    # Each round emits at least the best live box, so `max_det` rounds settle that many.
    most, go = builder.constant(rule.spec.max_det), scores.pick(0, axis=0) > floor
    return builder.loop(most, go, [scores * 0, *_still_live(scores, table, rule, floor)], step)[0]


def _unrivalled(table: Value, live: Value, rule: Rule) -> tuple[Value, Value]:
    """The rows and scores of those among the best that no better box acts on."""
    window = live.shape().minimum(WINDOW)
    best, rows = live.top(window)
    leaders, rank = _columns(table, rows, rule), live.builder.count_to(window)
    influence = rule.influence(rule.boxes(leaders.unsqueeze(2)), rule.boxes(leaders.unsqueeze(1)))
    from_better = influence * (rank.unsqueeze(1) < rank).cast(np.float32)
    free = from_better.sum(0, 1, keep=False).equals(0)
    return rows.compress(free), best.compress(free)


def _still_live(scores: Value, table: Value, rule: Rule, floor: Value) -> tuple[Value, Value, Value]:
    # Compress is four times as fast as NonZero.
    rows = scores.builder.count_to(scores.shape()).compress(scores > floor)
    return rows, scores.take(rows, axis=0), _columns(table, rows, rule)


def _columns(table: Value, indices: Value, rule: Rule) -> Value:
    # Several times as fast as Gather, which copies one number at a time.
    return table.take(indices.expand([rule.table_rows, 1]), axis=1)


def _unfinished(live: Value, final: Value, rule: Rule) -> Value:
    best = live.max(0, keep=False)
    ahead = (final > best).cast(np.float32).sum(0, keep=False)
    return (best > rule.conf) & (ahead < rule.spec.max_det)
