"""Why a box may be on one side only, as far as the final boxes of both sides show."""

from typing import Literal

import numpy as np

from deploytool.boxes.detections import Detections
from deploytool.boxes.geometry import Floats, iou
from deploytool.boxes.suppress import groups
from deploytool.compare.closeness import close_boxes, score_slack
from deploytool.compare.validity import decay_range
from deploytool.spec.suppression import Suppression
from deploytool.spec.tolerances import Tolerances

Reason = Literal["score-threshold", "iou-threshold", "near-tie", "class-tie", "cap", "tail", "real"]
ONE_OBJECT_IOU = 0.8
CLASSES_FLIP_FROM = 0.01  # a score tolerance; in fp32, two classes are never that close


def apparent_reasons(
    sides: tuple[Detections, Detections],
    unmatched: tuple[Detections, Detections],
    spec: Suppression,
    tolerances: Tolerances,
) -> tuple[list[Reason], list[Reason]]:
    """For the missing boxes and the extra ones."""
    found = tuple(
        [
            _direct(own[[row]], unmatched[1 - side], sides[1 - side], spec, tolerances)
            for row in range(len(own))
        ]
        for side, own in enumerate(unmatched)
    )
    # A flip passes on to the boxes that the flipped one suppresses, so the best go first.
    places = [(side, row) for side, own in enumerate(unmatched) for row in range(len(own))]
    for side, row in sorted(places, key=lambda place: -unmatched[place[0]].scores[place[1]]):
        if found[side][row] == "real":
            box = unmatched[side][[row]]
            # Only a decayed box can stay on the same side as the box that acts on it.
            acting = (0, 1) if spec.nms.startswith("soft") else (1 - side,)
            causes = (
                found[other][index]
                for other in acting
                for index in np.flatnonzero(_acting(box, unmatched[other], spec, tolerances)[0] < 0.99)
            )
            found[side][row] = next((cause for cause in causes if cause != "real"), "real")
    return found[0], found[1]


def on_a_limit(box: Detections, other_side: Detections, spec: Suppression, tolerances: Tolerances) -> Reason:
    score, slack = box.scores[0], score_slack(box.scores[0], tolerances)
    if abs(score - spec.conf) <= slack:
        return "score-threshold"
    full = len(other_side) >= spec.max_det
    return "cap" if full and abs(score - other_side.scores.min()) <= 2 * slack else "real"


def _direct(
    box: Detections, instead: Detections, other_side: Detections, spec: Suppression, tolerances: Tolerances
) -> Reason:
    """`instead` holds the boxes that only the other side has."""
    if (limit := on_a_limit(box, other_side, spec, tolerances)) != "real":
        return limit
    score, slack = box.scores[0], score_slack(box.scores[0], tolerances)
    same_place = close_boxes(instead.boxes_xyxy, box.boxes_xyxy[0], tolerances)
    same_class = instead.classes == box.classes[0]
    rival = _acting(box, instead, spec, tolerances)[0] < 0.99
    if spec.merge_iou is not None:
        rival |= same_class & (iou(box.boxes_xyxy[0], instead.boxes_xyxy) > spec.merge_iou / 2)
    level = np.abs(instead.scores - score) <= 2 * slack
    if (rival & level & ~(same_place & same_class)).any():
        return "near-tie"
    if _on_an_overlap(box, instead[same_place & same_class], other_side, spec, tolerances):
        return "iou-threshold"
    # An anchor whose best class flips appears under the other, or vanishes behind that class's better box.
    behind = (other_side.classes != box.classes[0]) & (other_side.scores >= score - 2 * slack)
    flips = tolerances.score >= CLASSES_FLIP_FROM and not spec.multi_label
    return (
        "class-tie"
        if flips and (iou(box.boxes_xyxy[0], other_side.boxes_xyxy[behind]) > ONE_OBJECT_IOU).any()
        else "real"
    )


def _on_an_overlap(
    box: Detections, twins: Detections, other_side: Detections, spec: Suppression, tolerances: Tolerances
) -> bool:
    """`twins` are the same box on the other side, with another score."""
    score, slack = box.scores[0], score_slack(box.scores[0], tolerances)

    others = other_side[
        ~(
            close_boxes(other_side.boxes_xyxy, box.boxes_xyxy[0], tolerances)
            & (other_side.classes == box.classes[0])
        )
    ]
    least, most = _acting(box, others, spec, tolerances)
    if not most.all() or (least == most).all():
        return False
    # How far the overlaps alone can move this score: to the same box's on the other side, or out of the list.
    floor = spec.conf if len(other_side) < spec.max_det else other_side.scores.min()
    low, high = sorted([score, twins.scores[np.abs(twins.scores - score).argmin()] if len(twins) else floor])
    return bool(score > spec.conf and high * np.prod(least / most) <= low + slack)


def _acting(
    box: Detections, others: Detections, spec: Suppression, tolerances: Tolerances
) -> tuple[Floats, Floats]:
    """The least and the most that each of the others may multiply the box's score by."""
    acts = (groups(others.classes, spec) == groups(box.classes, spec)[0]) & (
        others.scores >= box.scores[0] - 2 * score_slack(box.scores[0], tolerances)
    )
    least, most = decay_range(box.shapes[0], others.shapes, spec, tolerances)
    return np.where(acts, least, np.float32(1)), np.where(acts, most, np.float32(1))
