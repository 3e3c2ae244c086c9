"""The `onnxruntime` target: `NonMaxSuppression`, with sizes that follow the data."""

from dataclasses import replace

import numpy as np

from deploytool.graph.builder import Value
from deploytool.graph.pack import pack
from deploytool.graph.select import Candidates, select
from deploytool.spec.head import Head
from deploytool.spec.suppression import Suppression


def lower(raw: Value, head: Head, spec: Suppression, probabilities: bool) -> list[Value]:
    candidates = select(raw, head, spec, probabilities)
    if spec.nms == "hard":
        candidates = _hard_nms(candidates, head.classes, spec)
    return pack(candidates, spec.max_det)


def _hard_nms(ranked: Candidates, classes: int, spec: Suppression) -> Candidates:
    builder = ranked.scores.builder
    scores = ranked.scores.unsqueeze(1)
    if not spec.agnostic:
        # A row of scores per class. Shifting boxes by class instead would cost coordinate precision.
        rows = builder.zeros(scores.shape() * [1, classes, 1])
        scores = rows.apply("ScatterElements", ranked.classes.unsqueeze(1), scores, axis=1)
    limit = builder.constant([spec.max_det])
    selected = ranked.boxes_xyxy.apply(
        "NonMaxSuppression", scores, limit, [spec.iou], [spec.conf], dtype=np.int64
    )
    image_and_row = selected.pick([0, 2], axis=1)
    kept = ranked.scores.apply("GatherND", image_and_row)
    return replace(
        ranked, scores=builder.zeros(ranked.scores.shape()).apply("ScatterND", image_and_row, kept)
    )
