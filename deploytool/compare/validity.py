"""Whether an output is a valid suppression of a head, within tolerance.

Rounding can flip a box that sits on a threshold, and one flip can cascade. The boxes then differ from the
reference's, but every choice that led to them was still a possible one.
"""

from dataclasses import dataclass

import numpy as np

from deploytool.boxes.detections import Anchors, Detections
from deploytool.boxes.geometry import Floats, Indices, Mask, area, iou, sides
from deploytool.boxes.neighbours import BoxIndex, reach_of
from deploytool.boxes.ragged import run_starts
from deploytool.boxes.suppress import decay, groups, offers
from deploytool.compare.closeness import close_boxes, corner_slack, overlap_slack, score_slack
from deploytool.spec.suppression import Suppression
from deploytool.spec.tolerances import Tolerances


@dataclass(eq=False)
class _Pool:
    """Everything that rounding could make a candidate, and the range that each one's score may be in."""

    entries: Detections
    offer: Indices  # entries with the same value are one anchor's tied classes, of which it offers one
    flipped: Mask  # not the class that the anchor offers in the reference
    low: Floats  # 0 for an entry that need not be a candidate at all
    high: Floats

    def has_certain_score_above(self, score: float) -> bool:
        """Tells whether some anchor must score above this, whichever of its tied classes it offers."""
        above = self.low > score
        return bool(above.any() and np.logical_and.reduceat(above, run_starts(self.offer)).any())


def is_valid_suppression(
    output: Detections, anchors: Anchors, spec: Suppression, tolerances: Tolerances
) -> bool:
    """Replays suppression with the output's own choices. Each must have been possible at its turn.

    The output is one from before merging, whose boxes are still the candidates' own.
    """
    if len(output) > spec.max_det or output.defects():
        return False
    pool = _pool(anchors, spec, tolerances)
    entries, group = pool.entries, groups(pool.entries.classes, spec)
    ranked, shapes = output.ranked(), entries.shapes
    # Wide enough for the tolerance of a box's corners and of its overlaps.
    index = BoxIndex(reach_of(shapes, 1 + 2 * corner_slack(entries.boxes_xyxy, tolerances)[:, :2]))
    reach = 1 + 2 * tolerances.box_px
    for box, score, kind in zip(ranked.shapes, ranked.scores, ranked.classes, strict=True):
        near = np.sort(index.near(reach_of(box))) if shapes.shape[1] == len(box) else np.arange(len(shapes))
        fitting = near[
            (entries.classes[near] == kind) & (pool.low[near] <= score) & (score <= pool.high[near])
        ]
        fitting = fitting[close_boxes(entries.boxes_xyxy[fitting], box[:4], tolerances)]
        if not len(fitting) or pool.has_certain_score_above(score) or score < spec.conf * (1 - 1e-3):
            return False
        # Anchors of one object can look alike. A class flip is the less likely story, so it comes last.
        flipped = pool.flipped[fitting]
        entry = fitting[np.lexsort([np.abs(entries.boxes_xyxy[fitting] - box[:4]).sum(1), flipped])[0]]
        rivals = near[(group[near] == group[entry]) & (pool.high[near] > 0)]
        if shapes.shape[1] == len(box) == 4:  # an upright box acts only on those that it may touch
            rivals = rivals[
                ((shapes[rivals, :2] < box[2:] + reach) & (shapes[rivals, 2:] > box[:2] - reach)).all(1)
            ]
        least, most = decay_range(box, shapes[rivals], spec, tolerances)
        pool.low[rivals] *= least
        pool.high[rivals] *= most
        used = near[pool.offer[near] == pool.offer[entry]]
        pool.low[used] = pool.high[used] = 0
    return len(output) == spec.max_det or not pool.has_certain_score_above(spec.conf)


def _pool(anchors: Anchors, spec: Suppression, tolerances: Tolerances) -> _Pool:
    conf = max(0, spec.conf - float(score_slack(spec.conf, tolerances)))
    anchor, kind = offers(anchors, spec.model_copy(update={"conf": conf, "multi_label": True, "min_area": 0}))
    best = anchors.scores[anchor, kind]
    if not spec.multi_label:
        rows, row = np.unique(anchor, return_inverse=True)
        scores = anchors.scores[rows]
        best = np.where(np.isfinite(scores).all(1), scores.max(1), np.nan)[row]
        tied = anchors.scores[anchor, kind] >= best - 2 * score_slack(best, tolerances)
        anchor, kind, best = anchor[tied], kind[tied], best[tied]
    entries = anchors.offered(anchor, kind)
    slack = score_slack(entries.scores, tolerances)
    low, high = np.maximum(entries.scores - slack, 0), entries.scores + slack

    if spec.min_area:
        margin = np.float32(tolerances.box_px) * np.array([-1, -1, 1, 1], np.float32)
        smallest = np.maximum(sides(entries.boxes_xyxy) - 2 * tolerances.box_px, 0)
        low[smallest.prod(1) < spec.min_area] = 0
        high[area(entries.boxes_xyxy + margin) < spec.min_area] = 0

    offer = np.arange(len(entries)) if spec.multi_label else anchor
    starts = run_starts(offer)
    if spec.max_candidates is not None and len(starts) > spec.max_candidates:
        # In for certain when too few others can outrank it, and out for certain when enough must.
        may_outrank = np.sort(np.maximum.reduceat(high, starts))[-spec.max_candidates - 1]
        must_outrank = np.sort(np.minimum.reduceat(low, starts))[-spec.max_candidates]
        low[low <= may_outrank] = 0
        high[high < must_outrank] = 0
    return _Pool(entries, offer, entries.scores < best, low, high)


def decay_range(
    box: Floats, others: Floats, spec: Suppression, tolerances: Tolerances
) -> tuple[Floats, Floats]:
    """The least and the most that the box may multiply the scores of the others by."""
    variants = [spec]
    if spec.small_box is not None:
        limits = (spec.small_box - tolerances.box_px, spec.small_box + tolerances.box_px)
        variants = [spec.model_copy(update={"small_box": limit}) for limit in limits]
    drift = overlap_slack(others, tolerances)
    overlap = iou(box, others, spec.pixel_offset)
    extremes = np.clip(overlap - drift, 0, 1), np.minimum(overlap + drift, 1)
    factors = [decay(box, others, each, extreme) for each in variants for extreme in extremes]
    return np.min(factors, axis=0), np.max(factors, axis=0)
