"""From surviving candidates to the four output tensors."""

import numpy as np

from deploytool.graph.builder import Value
from deploytool.graph.select import Candidates, at_most


def pack(survivors: Candidates, max_det: int) -> list[Value]:
    """num_dets [B,1], boxes [B,K,4], scores [B,K] and classes [B,K], by falling score, padded with zeros."""
    count = at_most(survivors.scores, max_det)
    best = survivors.best(count)
    valid = best.scores > 0
    missing = count.builder.constant([max_det]) - count
    flags = valid.cast(np.int32)
    return [
        flags.sum(1),
        best.boxes_xyxy.where(valid.unsqueeze(2)).pad(missing * [0, 0, 0, 0, 1, 0]),
        best.scores.pad(missing * [0, 0, 0, 1]),
        (best.classes.cast(np.int32) * flags).pad(missing * [0, 0, 0, 1]),
    ]
