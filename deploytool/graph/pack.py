"""From surviving candidates to tensors of a fixed size."""

import numpy as np

from deploytool.graph.builder import Value
from deploytool.graph.merge import merge
from deploytool.graph.select import Candidates
from deploytool.spec.suppression import Suppression


def finish(survivors: Candidates, spec: Suppression) -> list[Value]:
    return finish_ranked(survivors.best(spec.max_det), spec)


def finish_ranked(best: Candidates, spec: Suppression) -> list[Value]:
    return pack(best if spec.merge_iou is None else merge(best, spec).best(spec.max_det), spec.max_det)


def pack(best: Candidates, rows: int) -> list[Value]:
    """num_dets [B,1], boxes [B,rows,4], scores [B,rows], classes [B,rows] and any extras, zero-padded."""
    valid = best.scores > 0
    flags = valid.cast(np.int32)
    missing = valid.builder.constant([rows]) - best.scores.size(1) if best.rows is None else None

    def padded(value: Value, after_each_axis: list[int]) -> Value:
        widths = [0] * len(after_each_axis) + after_each_axis
        if best.rows == rows:
            return value
        return value.pad(
            missing * widths if missing else [width * (rows - (best.rows or 0)) for width in widths]
        )

    return [
        flags.sum(1),
        padded(best.boxes_xyxy.where(valid.unsqueeze(2)), [0, 1, 0]),
        padded(best.scores, [0, 1]),
        padded(best.classes.cast(np.int32) * flags, [0, 1]),
        *([padded(best.extras.where(valid.unsqueeze(2)), [0, 1, 0])] if best.extras else []),
    ]
