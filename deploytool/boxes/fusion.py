"""Weighted boxes fusion (Solovyev, Wang and Gabruseva, 2021)."""

from typing import Literal

import numpy as np

from deploytool.boxes.geometry import Doubles, Indices, iou
from deploytool.boxes.ragged import by_turn, places_in_run, run_starts, spread

Scoring = Literal["avg", "max", "box-and-model-avg", "absent-model-aware-avg"]


def fuse_boxes(
    boxes_xyxy: Doubles,
    scores: Doubles,
    groups: Indices,
    models: Indices,
    weights: Doubles,
    threshold: float,
    scoring: Scoring,
) -> tuple[Doubles, Doubles, Indices]:
    """The fused boxes, their scores and their groups. Scores and weights are above 0.

    Boxes fuse only within a group, such as one category of one image. `weights` has one for each model.
    """
    strengths = scores * weights[models]
    order = np.lexsort((-np.arange(len(scores)), -strengths, groups))
    strengths, groups, models = strengths[order], groups[order], models[order]
    slots, fused = _clusters(boxes_xyxy[order], strengths, groups, threshold)
    used, leaders, cluster = np.unique(slots, return_index=True, return_inverse=True)

    total, members = np.bincount(cluster, strengths), np.bincount(cluster)
    members_weight = np.bincount(cluster, weights[models])
    present = np.unique(cluster * len(weights) + models)
    models_weight = np.bincount(present // len(weights), weights[present % len(weights)])
    match scoring:
        case "avg":
            result = total / members * np.minimum(members, len(weights)) / weights.sum()
        case "max":
            result = strengths[leaders] / weights.max()
        case "box-and-model-avg":
            result = total / members_weight * models_weight / weights.sum()
        case "absent-model-aware-avg":
            result = total / (members_weight + weights.sum() - models_weight)
    return fused[used], result, groups[leaders]


def _clusters(
    boxes: Doubles, strengths: Doubles, groups: Indices, threshold: float
) -> tuple[Indices, Doubles]:
    """Each box joins the fused box that it overlaps most, which then moves to its members' weighted mean.

    Gives each box's slot, and the fused box of each slot. A group's slots start at its first row.
    """
    turns = places_in_run(groups)
    first = np.arange(len(groups)) - turns
    slots, filled = first.copy(), np.zeros(len(groups), np.intp)
    sums, totals, fused = np.zeros_like(boxes), np.zeros_like(strengths), np.zeros_like(boxes)
    for rows in by_turn(turns):
        own = first[rows]
        slots[rows] = free = own + filled[own]
        row, slot = spread(own, filled[own])
        overlap = iou(fused.take(slot, axis=0), boxes[rows].take(row, axis=0))
        close = np.flatnonzero(overlap > threshold)
        close = close[np.lexsort((-overlap[close], row[close]))]
        closest = close[run_starts(row[close])]
        slots[rows[row[closest]]] = slot[closest]

        chosen = slots[rows]
        filled[own] += chosen == free
        sums[chosen] += boxes[rows] * strengths[rows, None]
        totals[chosen] += strengths[rows]
        fused[chosen] = sums[chosen] / totals[chosen, None]
    return slots, fused
