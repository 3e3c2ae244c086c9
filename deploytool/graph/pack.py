"""From surviving candidates to the four output tensors."""

import numpy as np

from deploytool.graph.builder import Value
from deploytool.graph.merge import merge
from deploytool.graph.select import Candidates
from deploytool.spec.suppression import Suppression


def finish(survivors: Candidates, spec: Suppression) -> list[Value]:
    """num_dets [B,1], boxes [B,K,4], scores [B,K] and classes [B,K], by falling score, padded with zeros."""
    best = survivors.best(spec.max_det)
    if spec.merge_iou is not None:
        best = merge(best, spec).best(spec.max_det)
    valid = best.scores > 0
    flags = valid.cast(np.int32)
    builder = valid.builder
    missing = builder.constant([spec.max_det]) - best.scores.size(1) if best.rows is None else None

    def padded(value: Value, after_each_axis: list[int]) -> Value:
        widths = [0] * len(after_each_axis) + after_each_axis
        return value.pad(
            missing * widths if missing else [width * (spec.max_det - (best.rows or 0)) for width in widths]
        )

    return [
        flags.sum(1),
        padded(best.boxes_xyxy.where(valid.unsqueeze(2)), [0, 1, 0]),
        padded(best.scores, [0, 1]),
        padded(best.classes.cast(np.int32) * flags, [0, 1]),
    ]
