"""The suppression methods as graph nodes, and the named function that holds each."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from deploytool.graph.builder import Value
from deploytool.graph.geometry import Boxes, box_table, centre_penalty, field_rows, iou
from deploytool.graph.select import Candidates
from deploytool.spec.suppression import Method, Suppression

FUNCTION_NAMES: dict[Method, str] = {
    "hard": "HardNMS",
    "diou": "DIoUNMS",
    "soft-linear": "SoftNMSLinear",
    "soft-gaussian": "SoftNMSGaussian",
}
ATTRIBUTES = ("conf", "iou", "diou_beta", "sigma", "small_box", "small_box_iou")


@dataclass(frozen=True)
class Rule:
    """How emitted boxes act on the others."""

    spec: Suppression
    settings: Mapping[str, Value]
    oriented: bool = False

    def boxes(self, table: Value) -> Boxes:
        return Boxes.of(table, self.oriented)

    @property
    def table_rows(self) -> int:
        return sum(field_rows(self.oriented))

    @property
    def conf(self) -> Value:
        return self.settings["conf"]

    def influence(self, emitted: Boxes, others: Boxes) -> Value:
        """In 0..1, and 0 exactly where the other box is left alone."""
        overlap = iou(emitted, others, self.spec.pixel_offset)
        if self.spec.nms == "soft-gaussian":
            return overlap
        measure, threshold = overlap, self.settings["iou"]
        if self.spec.nms == "diou":
            penalty = centre_penalty(emitted, others)
            # The usual power of 1 needs no pass over every pair.
            measure = overlap - (
                penalty.apply("Pow", self.settings["diou_beta"]) if "diou_beta" in self.settings else penalty
            )
        if self.spec.small_box is not None:
            small = emitted.shorter_side().maximum(others.shorter_side()) < self.settings["small_box"]
            threshold = self.settings["small_box_iou"].where(small, threshold)
        above = (measure > threshold).cast(np.float32)
        return overlap * above if self.spec.nms == "soft-linear" else above

    def decay(self, influence: Value, axis: int) -> Value:
        """What the boxes emitted along `axis` together multiply each score by."""
        if self.spec.nms == "soft-gaussian":
            return ((influence * influence).sum(axis, keep=False) / -self.settings["sigma"]).apply("Exp")
        if self.spec.nms == "soft-linear":
            return (1 - influence).product(axis, keep=False)
        return 1 - influence.sum(axis, keep=False).minimum(1)

    def decay_by_one(self, influence: Value) -> Value:
        """The same for a single box, along the first axis. Its factor needs no product."""
        if self.spec.nms == "soft-linear":
            return 1 - influence.sum(0, keep=False)
        return self.decay(influence, axis=0)


# From the table of boxes [rows,B,M] and ranked scores [B,M], to final scores: 0 for a box that is dropped.
Algorithm = Callable[[Value, Value, Rule], Value]


def competing_groups(classes: Value, count: int, spec: Suppression) -> tuple[Value, int]:
    """Each row's group, and how many groups there are."""
    table = spec.group_of_each_class(count)
    groups = max(table) + 1
    return (classes if groups == count else classes.builder.constant(table).pick(classes, axis=0)), groups


def suppress(ranked: Candidates, classes: int, spec: Suppression, algorithm: Algorithm) -> Candidates:
    if spec.nms == "none":
        return ranked

    def body(boxes: Value, scores: Value, groups: Value, *rest: Any) -> list[Value]:
        *angles, settings = rest
        return [final_scores(boxes, scores, groups, spec, settings, algorithm, *angles)]

    inputs = [ranked.boxes_xyxy, ranked.scores, competing_groups(ranked.classes, classes, spec)[0]]
    if ranked.extras and ranked.oriented:
        inputs.append(ranked.extras.pick(-1, axis=2))
    (scores,) = ranked.scores.builder.call(FUNCTION_NAMES[spec.nms], inputs, used_settings(spec), body)
    return replace(ranked, scores=scores)


def final_scores(
    boxes: Value,
    scores: Value,
    groups: Value,
    spec: Suppression,
    settings: Mapping[str, Value],
    algorithm: Algorithm,
    angles: Value | None = None,
) -> Value:
    table = box_table(boxes, scores, groups, spec.pixel_offset, angles)
    return algorithm(table, scores, Rule(spec, settings, oriented=angles is not None))


def used_settings(spec: Suppression) -> dict[str, float]:
    unused = {*spec.idle_fields(), *(["diou_beta"] if spec.diou_beta == 1 else [])}
    return spec.model_dump(include=set(ATTRIBUTES) - unused, exclude_none=True)
