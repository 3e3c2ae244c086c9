"""The final merge as graph nodes. Its shapes are fixed, so every target shares it."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from deploytool.graph.builder import Value
from deploytool.graph.geometry import Boxes, box_table, iou
from deploytool.graph.one_by_one import any_above, best_of
from deploytool.graph.select import Candidates
from deploytool.spec.suppression import Suppression

FUNCTION_NAME = "MergeBoxes"


def merge(ranked: Candidates, spec: Suppression) -> Candidates:
    builder = ranked.scores.builder

    def body(boxes: Value, scores: Value, classes: Value, settings: Mapping[str, Value]) -> list[Value]:
        table = box_table(boxes, scores, classes, spec.pixel_offset)
        everyone, rows = Boxes.of(table), builder.count_to(scores.size(1))

        # The high corner is negated, so that one minimum gives the enclosing box.
        signs = builder.constant([[[1]], [[1]], [[-1]], [[-1]]], np.float32)
        corners, sides = table.pick([0, 1, 2, 3], axis=0) * signs, everyone.shorter_side()

        def step(_: Value, live: Value, final: Value, merged: Value) -> list[Value]:
            best, is_best = best_of(table, live, rows)
            side = best.shorter_side()
            similar = side.minimum(sides) * settings["merge_ratio"] >= side.maximum(sides)
            close = iou(best, everyone, spec.pixel_offset) > settings["merge_iou"]
            members = ((similar & close).pick(0, axis=0) | is_best) & (live > 0)
            emitted = is_best & members
            merged = corners.where(members, np.inf).min(2).where(emitted, merged)
            final, live = live.where(emitted, final), live.where(~members)
            return [any_above(live, 0), live, final, merged]

        state = [scores, scores * 0, corners]
        _, final, merged = builder.loop(builder.constant(spec.max_det), any_above(scores, 0), state, step)
        return [(merged * signs).transpose(1, 2, 0), final]

    settings = spec.model_dump(include={"merge_iou", "merge_ratio"})
    boxes, scores = builder.call(
        FUNCTION_NAME, [ranked.boxes_xyxy, ranked.scores, ranked.classes], settings, body
    )
    return replace(ranked, boxes_xyxy=boxes, scores=scores)
