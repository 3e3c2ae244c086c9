"""The reference suppression: plain, sequential and in float32. Every graph must give its result."""

from dataclasses import replace

import numpy as np

from deploytool.boxes.detections import Anchors, Detections
from deploytool.boxes.geometry import Floats, Indices, area, centre_penalty, iou, sides, well_formed
from deploytool.boxes.neighbours import BoxIndex, reach_of
from deploytool.spec.suppression import Suppression

f32 = np.float32


def postprocess(anchors: Anchors, spec: Suppression) -> Detections:
    return merge(suppress(candidates(anchors, spec), spec), spec)


def offers(anchors: Anchors, spec: Suppression) -> tuple[Indices, Indices]:
    """The (anchor, class) pairs that score strictly above the threshold, by anchor and then by class."""
    if spec.multi_label:
        anchor, kind = np.nonzero((anchors.scores > f32(spec.conf)) & (anchors.scores < np.inf))
    else:
        anchor = np.flatnonzero((anchors.scores > f32(spec.conf)).any(1))
        anchor = anchor[np.isfinite(anchors.scores[anchor]).all(1)]
        kind = anchors.scores[anchor].argmax(1)
    boxes = anchors.boxes_xyxy[anchor]
    with np.errstate(all="ignore"):
        usable = well_formed(boxes) & (area(boxes) >= f32(spec.min_area))
    if "angles" in anchors.extras:
        usable &= np.isfinite(anchors.extras["angles"][anchor])
    return anchor[usable], kind[usable]


def ranked_offers(anchors: Anchors, spec: Suppression) -> tuple[Indices, Indices]:
    """The best, by falling score. Ties go to the lower anchor, then the lower class."""
    anchor, kind = offers(anchors, spec)
    best = np.argsort(-anchors.scores[anchor, kind], kind="stable")[: spec.max_candidates]
    return anchor[best], kind[best]


def candidates(anchors: Anchors, spec: Suppression) -> Detections:
    return anchors.offered(*ranked_offers(anchors, spec))


def groups(classes: Indices, spec: Suppression) -> Indices:
    """Boxes compete when these are equal."""
    result = np.zeros_like(classes) if spec.agnostic else classes.copy()
    for group in () if spec.agnostic else spec.class_group:
        result[np.isin(classes, group)] = group[0]
    return result


def decay(emitted: Floats, others: Floats, spec: Suppression, overlap: Floats) -> Floats:
    """What an emitted box multiplies its competitors' scores by, given its IoU with each."""
    threshold = np.full_like(overlap, spec.iou)
    if spec.small_box is not None:
        threshold[np.maximum(sides(emitted).min(), sides(others).min(-1)) < f32(spec.small_box)] = (
            spec.small_box_iou
        )
    match spec.nms:
        case "hard":
            factor = np.where(overlap > threshold, 0, 1)
        case "diou":
            factor = np.where(
                overlap - centre_penalty(emitted, others) ** f32(spec.diou_beta) > threshold, 0, 1
            )
        case "soft-linear":
            factor = np.where(overlap > threshold, 1 - overlap, 1)
        case "soft-gaussian":
            factor = np.exp(-(overlap * overlap) / f32(spec.sigma))
        case "none":
            factor = np.ones_like(overlap)
    return factor.astype(f32)


def suppress(ranked: Detections, spec: Suppression) -> Detections:
    return emitted(ranked, spec)[1]


def emitted(ranked: Detections, spec: Suppression) -> tuple[Indices, Detections]:
    """With their rows. Emits the best remaining candidate, applies it to its competitors, and repeats."""
    if spec.nms == "none":
        return np.arange(len(ranked))[: spec.max_det], ranked[: spec.max_det]
    boxes, scores, group = ranked.shapes, ranked.scores.copy(), groups(ranked.classes, spec)
    reach, remaining = reach_of(boxes), np.where(scores > f32(spec.conf), scores, f32(0))
    index = BoxIndex(reach)
    kept: list[int] = []
    while len(kept) < min(spec.max_det, len(ranked)) and remaining[best := int(remaining.argmax())]:
        kept.append(best)
        scores[best], remaining[best] = remaining[best], 0
        near = index.near(reach[best])
        rivals = near[(remaining[near] > 0) & (group[near] == group[best])]
        overlap = iou(boxes[best], boxes[rivals], spec.pixel_offset)
        decayed = remaining[rivals] * decay(boxes[best], boxes[rivals], spec, overlap)
        remaining[rivals] = np.where(decayed > f32(spec.conf), decayed, 0)
    rows = np.array(kept, np.intp)
    return rows, replace(ranked, scores=scores)[rows]


def merge(ranked: Detections, spec: Suppression) -> Detections:
    """Each detection absorbs the later ones of its class and about its size that overlap it enough."""
    if spec.merge_iou is None:
        return ranked
    boxes, shorter = ranked.boxes_xyxy, sides(ranked.boxes_xyxy).min(1)
    merged, remaining, reach = boxes.copy(), np.ones(len(ranked), np.bool_), reach_of(boxes)
    index = BoxIndex(reach)
    for best in range(len(ranked)):
        if not remaining[best]:
            continue
        near = index.near(reach[best])
        later = near[remaining[near] & (near > best)]
        absorbed = (
            (ranked.classes[later] == ranked.classes[best])
            & (iou(boxes[best], boxes[later], spec.pixel_offset) > f32(spec.merge_iou))
            & (
                np.maximum(shorter[best], shorter[later])
                <= np.minimum(shorter[best], shorter[later]) * f32(spec.merge_ratio)
            )
        )
        members = boxes[[best, *later[absorbed]]]
        merged[best] = [*members[:, :2].min(0), *members[:, 2:].max(0)]
        remaining[later[absorbed]] = False
    return replace(ranked, boxes_xyxy=merged)[remaining]
