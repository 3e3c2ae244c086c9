"""The reference suppression: plain, sequential and in float32. Every graph must give its result."""

import numpy as np

from deploytool.boxes.detections import Anchors, Detections
from deploytool.boxes.geometry import Indices, Mask, iou, well_formed
from deploytool.spec.suppression import Suppression


def postprocess(anchors: Anchors, spec: Suppression) -> Detections:
    return suppress(candidates(anchors, spec), spec)


def offers(anchors: Anchors, conf: float, multi_label: bool) -> tuple[Indices, Indices]:
    """The (anchor, class) pairs that score strictly above `conf`, by anchor and then by class."""
    if multi_label:
        anchor, kind = np.nonzero((anchors.scores > np.float32(conf)) & (anchors.scores < np.inf))
    else:
        anchor = np.flatnonzero(anchors.scores.max(1) > np.float32(conf))
        anchor = anchor[np.isfinite(anchors.scores[anchor]).all(1)]
        kind = anchors.scores[anchor].argmax(1)
    usable = well_formed(anchors.boxes_xyxy[anchor])
    return anchor[usable], kind[usable]


def candidates(anchors: Anchors, spec: Suppression) -> Detections:
    """The best offers, by falling score. Ties go to the lower anchor, then the lower class."""
    anchor, kind = offers(anchors, spec.conf, spec.multi_label)
    offered = Detections(anchors.boxes_xyxy[anchor], anchors.scores[anchor, kind], kind)
    return offered[np.argsort(-offered.scores, kind="stable")[: spec.max_candidates]]


def compete(classes: Indices, others: Indices, spec: Suppression) -> Mask:
    return np.asarray((classes == others) | spec.agnostic)


def suppress(ranked: Detections, spec: Suppression) -> Detections:
    """Emits the best remaining candidate and drops its competitors with IoU strictly above the threshold."""
    if spec.nms == "none":
        return ranked[: spec.max_det]
    remaining = np.arange(len(ranked))
    emitted: list[int] = []
    while len(remaining) and len(emitted) < spec.max_det:
        best, rest = remaining[0], remaining[1:]
        emitted.append(best)
        overlapping = iou(ranked.boxes_xyxy[best], ranked.boxes_xyxy[rest]) > np.float32(spec.iou)
        remaining = rest[~(overlapping & compete(ranked.classes[best], ranked.classes[rest], spec))]
    return ranked[np.array(emitted, np.intp)]
