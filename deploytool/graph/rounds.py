"""Suppression in few rounds, with sizes that follow the data.

Scores only fall. So a candidate that outranks every live box that could lower its score is final, and
all such candidates can be emitted at once, with the sequential result. Each round looks for them among
the best few, which keeps work and memory far below a table of all pairs.

A crowd is taken in tiers, from the best scores down. The boxes that one tier emits are then applied to
the rest strip by strip, so that each meets only the candidates near it.
"""

import numpy as np

from deploytool.graph.builder import Value
from deploytool.graph.methods import Rule

WINDOW = 48
TIER, STRIP = 4096, 1024  # candidates
JUST_BELOW = 1 - 2e-7  # so that a tier can emit the boxes that tie with one outside it


def suppress_in_rounds(table: Value, scores: Value, rule: Rule) -> Value:
    """Image by image, so that a quiet one does not pay for a busy neighbour."""
    builder = scores.builder
    always, cap = builder.constant(True, np.bool_), rule.spec.max_candidates

    def image(index: Value) -> list[Value]:
        own = table.pick(index, axis=1), scores.pick(index, axis=0)
        if cap and cap <= TIER:
            return [always, _above(rule.conf, *own, rule)]
        branches = {
            "then_branch": builder.body(lambda: [_in_tiers(*own, rule)]),
            "else_branch": builder.body(lambda: [_above(rule.conf, *own, rule)]),
        }
        return [always, *builder.node("If", [scores.size(1) > TIER], [np.float32], None, **branches)]

    return builder.loop(scores.shape().pick(0, axis=0), always, [], image)[0]


def _in_tiers(table: Value, scores: Value, rule: Rule) -> Value:
    """For more than `TIER` rows. Stops once there are `max_det` boxes, as no later one outranks them."""
    builder = scores.builder
    left_to_right = (-table.pick(0, axis=0)).top(scores.shape())[1]

    def tier(_: Value, final: Value, live: Value) -> list[Value]:
        best, rows = (builder.split(ranked, [TIER, 1], axis=0) for ranked in live.top([TIER + 1]))
        best_left_out, members = best[1].pick(0, axis=0), _columns(table, rows[0], rule)
        emitted = _above((best_left_out * JUST_BELOW).maximum(rule.conf), members, best[0], rule)
        places, emitted_scores, acting = _still_live(0, emitted, members, rule)
        places = rows[0].take(places, axis=0)
        final, live = final.put(places, emitted_scores), live.put(places, emitted_scores * 0)
        go_on = (best_left_out > rule.conf) & (final.apply("Sign").sum(0, keep=False) < rule.spec.max_det)
        return [go_on, final, _decayed(live, table, left_to_right, acting, rule, go_on)]

    # Each tier emits at least one box.
    most = builder.constant(rule.spec.max_det)
    return builder.loop(most, builder.constant(True, np.bool_), [scores * 0, scores], tier)[0]


def _decayed(
    live: Value, table: Value, left_to_right: Value, acting: Value, rule: Rule, needed: Value
) -> Value:
    """Applies the emitted boxes in the table `acting` to every live score, unless that is not `needed`."""
    builder = live.builder
    acting_left, acting_right = rule.boxes(acting).reach_across()
    every = builder.count_to(acting.size(1))

    def strip(index: Value, live: Value) -> list[Value]:
        start = index.reshape([1]) * STRIP
        rows = left_to_right.apply("Slice", start, start + STRIP)
        members = _columns(table, rows, rule)
        left, right = rule.boxes(members).reach_across()
        # One box always acts, because runtimes disagree about empty tensors.
        near = every.compress(((acting_right > left.min(0)) & (acting_left < right.max(0))) | every.equals(0))
        factors = _decay(_columns(acting, near, rule), members, rule)
        return [needed.apply("Identity"), live.put(rows, live.take(rows, axis=0) * factors)]

    strips = (live.shape().pick(0, axis=0) + (STRIP - 1)) / STRIP
    return builder.loop(strips, needed, [live], strip)[0]


def _above(floor: Value, table: Value, scores: Value, rule: Rule) -> Value:
    """Returns the final scores of the boxes that end above `floor`, and 0 for the others."""
    builder = scores.builder

    def step(_: Value, final: Value, places: Value, live: Value, table: Value) -> list[Value]:
        rows, best = _unrivalled(table, live, rule)
        final = final.put(places.take(rows, axis=0), best)
        live = (live * _decay(_columns(table, rows, rule), table, rule)).put(rows, best * 0)
        left, left_scores, left_table = _still_live(floor, live, table, rule)
        return [
            _unfinished(floor, live, final, rule),
            final,
            places.take(left, axis=0),
            left_scores,
            left_table,
        ]

    # Each round emits at least the best live box, so `max_det` rounds settle that many.
    most, go = builder.constant(rule.spec.max_det), scores.pick(0, axis=0) > floor
    return builder.loop(most, go, [scores * 0, *_still_live(floor, scores, table, rule)], step)[0]


def _decay(emitted: Value, others: Value, rule: Rule) -> Value:
    """Returns what the boxes of one table together multiply the score of each box of another by."""
    influence = rule.influence(rule.boxes(emitted.unsqueeze(2)), rule.boxes(others.unsqueeze(1)))
    return rule.decay(influence, axis=1).reshape([-1])


def _unrivalled(table: Value, live: Value, rule: Rule) -> tuple[Value, Value]:
    """The rows and scores of those among the best that no better box acts on."""
    window = live.shape().minimum(WINDOW)
    best, rows = live.top(window)
    leaders, rank = _columns(table, rows, rule), live.builder.count_to(window)
    influence = rule.influence(rule.boxes(leaders.unsqueeze(2)), rule.boxes(leaders.unsqueeze(1)))
    from_better = influence * (rank.unsqueeze(1) < rank).cast(np.float32)
    free = from_better.sum(0, 1, keep=False).equals(0)
    return rows.compress(free), best.compress(free)


def _still_live(floor: Value | float, scores: Value, table: Value, rule: Rule) -> tuple[Value, Value, Value]:
    # Compress is four times as fast as NonZero.
    rows = scores.builder.count_to(scores.shape()).compress(scores > floor)
    return rows, scores.take(rows, axis=0), _columns(table, rows, rule)


def _columns(table: Value, indices: Value, rule: Rule) -> Value:
    # Several times as fast as Gather, which copies one number at a time.
    return table.take(indices.expand([rule.table_rows, 1]), axis=1)


def _unfinished(floor: Value, live: Value, final: Value, rule: Rule) -> Value:
    best = live.max(0, keep=False)
    ahead = (final > best).cast(np.float32).sum(0, keep=False)
    return (best > floor) & (ahead < rule.spec.max_det)
