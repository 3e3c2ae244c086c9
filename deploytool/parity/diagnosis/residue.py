"""What can be said of the differences that no theory explains."""

from collections.abc import Sequence

import numpy as np

from deploytool.boxes.detections import Detections
from deploytool.boxes.geometry import area
from deploytool.boxes.twins import overlap_with_an_earlier_rival
from deploytool.compare.closeness import close_boxes, score_slack
from deploytool.compare.judging import UNEXCUSED, Judge
from deploytool.parity.diagnosis.sample import FEWEST_EXPLAINED, Case, count_unmatched
from deploytool.parity.diagnosis.suppression import REPLACE
from deploytool.parity.results import Cause, Stage
from deploytool.spec.tolerances import TOLERANCES

HALF_AREA = 65504 / 2  # two areas above this cannot be added in fp16
FEW = 0.1


def describe(cases: Sequence[Case], judge: Judge, stages: Sequence[Stage]) -> Cause | None:
    """Returns the pattern that the differences show, unless they are too few to show any."""
    if not any(len(case.actual) for case in cases):
        hint = "check its weights and input; in int8, boxes and scores under one scale round every score to 0"
        return Cause("no-boxes", "it finds nothing where the reference does", hint)
    if "network" in stages:
        return network_drift(cases, judge)
    judged = [judge(case.expected, case.actual, case.anchors) for case in cases]
    missing, extra, changed = np.sum([[image.count(why) for why in UNEXCUSED] for image in judged], (0, 1))
    if missing + extra + changed >= FEWEST_EXPLAINED:
        if not stages and (changed > missing + extra or strangers(cases, judge) > 0.5):
            message = (
                "its boxes have values that the reference does not give, from its network or its decoding"
            )
            return Cause(
                "values-differ", message, "verify an ONNX file against a raw reference, which tells which"
            )
        doubles = Detections.joined(
            [
                ranked[
                    overlap_with_an_earlier_rival(ranked, judge.spec) > judge.spec.iou + judge.tolerances.iou
                ]
                for ranked in (case.actual.ranked() for case in cases)
            ]
        )
        if judge.spec.nms == "hard" and len(doubles) > max(missing, extra) / 2:
            return _duplicates(doubles, Detections.joined([case.expected for case in cases]))
        if extra + changed < missing / 2:
            hint = f"look for a filter, or for areas that overflow fp16; {REPLACE}"
            return Cause("boxes-lost", "it drops boxes that nothing should suppress", hint)
    if stages:
        return Cause(
            "post-processing", "its post-processing differs, and no known fault explains how", REPLACE
        )
    return None


def strangers(cases: Sequence[Case], judge: Judge) -> float:
    """The share of the extra boxes that the reference's head does not hold. 0 if there is no head."""
    found = []
    for case in cases:
        if case.anchors:
            boxes, scores = case.anchors.boxes_xyxy, case.anchors.scores
            extra = case.leftovers(judge.tolerances)[1]
            for box, score, kind in zip(extra.boxes_xyxy, extra.scores, extra.classes, strict=True):
                own = scores[close_boxes(boxes, box, judge.tolerances), kind : kind + 1]
                gap = score - own if judge.spec.nms.startswith("soft") else np.abs(score - own)
                found.append(not (gap <= score_slack(own, judge.tolerances)).any())
    return float(np.mean(found)) if found else 0


def network_drift(cases: Sequence[Case], judge: Judge) -> Cause:
    """For a candidate whose raw outputs were seen to differ."""
    message = "its network gives other values"
    before = count_unmatched(cases, judge.tolerances)
    for precision, looser in TOLERANCES.items():
        if (
            before
            and looser.score > judge.tolerances.score
            and count_unmatched(cases, looser) <= FEW * before
        ):
            hint = f"--precision {precision} if it runs in that; otherwise compare the weights"
            return Cause("network-drift", f"{message}, by about as much as {precision} rounds", hint)
    hint = "compare the weights, and any resizing or normalising in the graph; keep sensitive layers in fp32"
    return Cause("network-drift", message, hint)


def _duplicates(doubles: Detections, expected: Detections) -> Cause:
    message, hint = "some duplicates survive its NMS", f"run NMS in fp32; {REPLACE}"
    if (area(doubles.boxes_xyxy) > 0.8 * HALF_AREA).mean() > 1 - FEW:
        message += ", nearly all of them large, as when areas overflow fp16"
    elif (expected.classes < (first := doubles.classes.min())).mean() > FEW:
        message += f", only from class {first} on, as when an offset by class is too large for fp16"
    return Cause("duplicates-survive", message, hint)
