"""The differences between two runs that rounding does not explain."""

import numpy as np

from deploytool.boxes.closeness import score_slack
from deploytool.boxes.detections import Anchors, Detections
from deploytool.boxes.geometry import Mask
from deploytool.boxes.jitter import come_and_go
from deploytool.boxes.matching import Matching
from deploytool.boxes.validity import is_valid_suppression
from deploytool.spec.suppression import Suppression
from deploytool.spec.tolerances import Tolerances


def unexcused(
    expected: Detections,
    actual: Detections,
    pairs: Matching,
    anchors: Anchors | None,
    spec: Suppression,
    tolerances: Tolerances,
) -> tuple[Detections, Detections]:
    """The missing boxes and the extra ones. `anchors` is the head behind `expected`, if it is at hand."""
    missing, extra = pairs.leftovers(expected, actual)
    if anchors is None:
        gone, came = (
            _on_a_limit(missing, actual, spec, tolerances),
            _on_a_limit(extra, expected, spec, tolerances),
        )
    elif spec.merge_iou is not None:
        gone, came = come_and_go(missing, extra, anchors, spec, tolerances)
    else:
        # The expected side too: if it had its own decoding, ours is trusted only where it explains that.
        valid = all(is_valid_suppression(side, anchors, spec, tolerances) for side in (actual, expected))
        gone, came = np.full(len(missing), valid), np.full(len(extra), valid)
    return missing[~gone], extra[~came]


def _on_a_limit(boxes: Detections, other: Detections, spec: Suppression, tolerances: Tolerances) -> Mask:
    """All that final boxes alone can excuse: a score on the threshold, or at the end of a full list."""
    slack = score_slack(boxes.scores, tolerances)
    on_threshold = np.abs(boxes.scores - spec.conf) <= slack
    if len(other) < spec.max_det:
        return np.asarray(on_threshold)
    return np.asarray(on_threshold | (np.abs(boxes.scores - other.scores.min()) <= 2 * slack))
