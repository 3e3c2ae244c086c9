"""Suppression with fixed shapes: each iteration emits the best remaining box of every image."""

from deploytool.graph.builder import Value
from deploytool.graph.geometry import Boxes, field_rows
from deploytool.graph.methods import Rule


def suppress_one_by_one(table: Value, scores: Value, rule: Rule) -> Value:
    everyone = rule.boxes(table)
    rows = scores.builder.count_to(scores.size(1))

    def step(_: Value, live: Value, final: Value) -> list[Value]:
        best, is_best = best_of(table, live, rows, rule.oriented)
        final = live.where(is_best & (live > rule.conf), final)
        live = (live * rule.decay_by_one(rule.influence(best, everyone))).where(~is_best)
        return [any_above(live, rule.conf), live, final]

    most = scores.builder.constant(rule.spec.max_det)
    return scores.builder.loop(most, any_above(scores, rule.conf), [scores, scores * 0], step)[1]


def best_of(table: Value, live: Value, rows: Value, oriented: bool = False) -> tuple[Boxes, Value]:
    """Each image's best box, [.,B,1], and a mask [B,M] of its row."""
    row = live.argmax(1)
    columns = table.take(row.expand([sum(field_rows(oriented)), 1, 1]), axis=2)
    return Boxes.of(columns, oriented), rows.equals(row)


def any_above(scores: Value, limit: Value | float) -> Value:
    return scores.max(keep=False) > limit
