"""Whether rounding explains a difference between two runs.

Rounding can flip a box that sits on a threshold, and one flip can cascade. So differences are excused
only where the output is still a valid suppression of the reference's candidates, within tolerance.
"""

import numpy as np

from deploytool.boxes.closeness import score_slack
from deploytool.boxes.detections import Anchors, Detections
from deploytool.boxes.geometry import Mask, blocks, iou
from deploytool.boxes.matching import match
from deploytool.boxes.suppress import compete, offers
from deploytool.spec.suppression import Suppression
from deploytool.spec.tolerances import Tolerances


def highest_overlap(detections: Detections, spec: Suppression) -> float:
    """The highest IoU between two boxes that compete."""
    highest = 0.0
    order = np.arange(len(detections))
    for block in blocks(len(detections), len(detections)):
        rivals = compete(detections.classes[block, None], detections.classes, spec) & (
            order[block, None] < order
        )
        rows, columns = np.nonzero(rivals)
        overlap = iou(detections.boxes_xyxy[block][rows], detections.boxes_xyxy[columns])
        highest = max(highest, float(np.nanmax(overlap, initial=0)))
    return highest


def is_valid_suppression(
    output: Detections, anchors: Anchors, spec: Suppression, tolerances: Tolerances
) -> bool:
    conf_slack = float(score_slack(spec.conf, tolerances))
    anchor, kind = offers(anchors, max(spec.conf - conf_slack, 0), multi_label=True)
    possible = Detections(anchors.boxes_xyxy[anchor], anchors.scores[anchor, kind], kind)
    if spec.multi_label:
        offer = np.arange(len(possible))
    else:
        # Each anchor makes one offer, but near ties decide which class that is.
        best = anchors.scores[anchor].max(1)
        tied = possible.scores >= best - 2 * score_slack(best, tolerances)
        possible, offer = possible[tied], anchor[tied]

    emitted = offer[match(possible, output, tolerances).expected]
    if len(np.unique(emitted)) < len(output) or len(output) > spec.max_det:
        return False
    if spec.nms != "none" and highest_overlap(output, spec) > spec.iou + tolerances.iou:
        return False
    explained = (
        (possible.scores <= spec.conf + conf_slack)
        | _cut_by_a_cap(possible, output, anchors, spec, tolerances)
        | _suppressed(possible, output, spec, tolerances)
    )
    return bool(np.isin(offer, np.concatenate([emitted, offer[explained]])).all())


def on_a_limit(unmatched: Detections, other: Detections, spec: Suppression, tolerances: Tolerances) -> Mask:
    """All that final boxes alone can excuse: a score on the threshold, or at the end of a full list."""
    slack = score_slack(unmatched.scores, tolerances)
    on_threshold = np.abs(unmatched.scores - spec.conf) <= slack
    if len(other) < spec.max_det:
        return np.asarray(on_threshold)
    return np.asarray(on_threshold | (np.abs(unmatched.scores - other.scores.min()) <= 2 * slack))


def _cut_by_a_cap(
    possible: Detections, output: Detections, anchors: Anchors, spec: Suppression, tolerances: Tolerances
) -> Mask:
    floor = output.scores.min() if len(output) == spec.max_det else 0
    ranked = np.sort(anchors.scores[offers(anchors, spec.conf, spec.multi_label)])
    if len(ranked) > spec.max_candidates:
        floor = max(floor, ranked[-spec.max_candidates])
    return np.asarray(possible.scores <= floor + 2 * score_slack(floor, tolerances))


def _suppressed(possible: Detections, output: Detections, spec: Suppression, tolerances: Tolerances) -> Mask:
    """Covered by an output that scores about as high and overlaps about enough."""
    covered = np.zeros(len(possible), np.bool_)
    if spec.nms == "none":
        return covered
    for block in blocks(len(possible), len(output)):
        part = possible[block]
        ahead = output.scores >= (part.scores - 2 * score_slack(part.scores, tolerances))[:, None]
        near = iou(part.boxes_xyxy[:, None], output.boxes_xyxy) > max(spec.iou - tolerances.iou, 0)
        covered[block] = (ahead & near & compete(part.classes[:, None], output.classes, spec)).any(1)
    return covered
