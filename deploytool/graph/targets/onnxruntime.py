"""The `onnxruntime` target: sizes follow the data, and plain hard NMS is `NonMaxSuppression`."""

from dataclasses import replace

import numpy as np

from deploytool.graph.builder import Value
from deploytool.graph.methods import competing_groups, suppress
from deploytool.graph.pack import finish
from deploytool.graph.rounds import suppress_in_rounds
from deploytool.graph.select import Candidates, HeadFacts, select_by_data
from deploytool.spec.suppression import Suppression


def lower(raw: Value, facts: HeadFacts, spec: Suppression) -> list[Value]:
    candidates = select_by_data(raw, facts, spec)
    if spec.nms == "hard" and spec.small_box is None and not spec.pixel_offset:
        candidates = _standard_operator(candidates, facts.head.classes, spec)
    elif spec.nms != "none":
        candidates = suppress(candidates, facts.head.classes, spec, suppress_in_rounds)
    return finish(candidates, spec)


def _standard_operator(ranked: Candidates, classes: int, spec: Suppression) -> Candidates:
    scores = ranked.scores.unsqueeze(1)
    group, groups = competing_groups(ranked.classes, classes, spec)
    if groups > 1:
        # A row of scores per group. Shifting boxes by class instead would cost coordinate precision.
        rows = (scores.shape() * [1, groups, 1]).apply("ConstantOfShape", dtype=np.float32)
        scores = rows.put(group.unsqueeze(1), scores, axis=1)
    limit = scores.builder.constant([spec.max_det])
    selected = ranked.boxes_xyxy.apply(
        "NonMaxSuppression", scores, limit, [spec.iou], [spec.conf], dtype=np.int64
    )
    image_and_row = selected.pick([0, 2], axis=1)
    kept = ranked.scores.apply("GatherND", image_and_row)
    return replace(ranked, scores=(ranked.scores * 0).apply("ScatterND", image_and_row, kept))
