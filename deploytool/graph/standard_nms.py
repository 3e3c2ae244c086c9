"""Plain hard NMS as ONNX's own `NonMaxSuppression`."""

from dataclasses import replace

import numpy as np

from deploytool.graph.builder import Value
from deploytool.graph.methods import Algorithm, competing_groups, suppress
from deploytool.graph.select import Candidates, suits_the_operator
from deploytool.spec.suppression import Suppression


def suppress_by_operator(
    ranked: Candidates, classes: int, spec: Suppression, otherwise: Algorithm
) -> Candidates:
    """Takes the other algorithm where the operator does not suit."""
    if not suits_the_operator(spec, ranked.oriented):
        return suppress(ranked, classes, spec, otherwise)
    group, groups = competing_groups(ranked.classes, classes, spec)
    rows = ranked.scores.unsqueeze(1)
    if groups > 1:
        rows = row_per_group(ranked.scores, group, ranked.scores.builder.constant([1, groups, 1]))
    return keep_selected(ranked, rows, spec.max_det, spec.iou, spec.conf)


def suppress_each_class(by_class: Candidates, spec: Suppression) -> Candidates:
    """Suppresses the scores [B,C,M] of `offers_by_class`, which are the operator's own form."""
    selected = _selected(by_class, by_class.scores, spec.max_det, spec.iou, spec.conf)
    return _with_only_selected(by_class, selected)


def row_per_group(scores: Value, group: Value, factors: Value) -> Value:
    """[B,groups,M], for the factors [1,groups,1]. Shifting boxes by class would cost precision."""
    row = scores.unsqueeze(1)
    empty = (row.shape() * factors).apply("ConstantOfShape", dtype=np.float32)
    return empty.put(group.unsqueeze(1), row, axis=1)


def keep_selected(ranked: Candidates, rows: Value, most: int, iou: float, conf: float) -> Candidates:
    """Runtimes order the selected rows differently, so each is put back in its own place."""
    return _with_only_selected(ranked, _selected(ranked, rows, most, iou, conf).pick([0, 2], axis=1))


def _selected(candidates: Candidates, rows: Value, most: int, iou: float, conf: float) -> Value:
    limit = rows.builder.constant([most])
    return candidates.boxes_xyxy.apply("NonMaxSuppression", rows, limit, [iou], [conf], dtype=np.int64)


def _with_only_selected(candidates: Candidates, places: Value) -> Candidates:
    kept = candidates.scores.apply("GatherND", places)
    return replace(candidates, scores=(candidates.scores * 0).apply("ScatterND", places, kept))
