"""Whether rounding explains a difference, found by trying it.

A merged box is no longer any candidate's own, so merged results cannot be replayed. Instead the head is
disturbed within tolerance, again and again, to see which boxes can come and go.
"""

import numpy as np

from deploytool.boxes.detections import Anchors, Detections
from deploytool.boxes.geometry import Mask
from deploytool.boxes.suppress import postprocess
from deploytool.compare.closeness import corner_slack, score_slack
from deploytool.compare.matching import match
from deploytool.spec.suppression import Suppression
from deploytool.spec.tolerances import Tolerances

TRIES = 200
LARGEST_SHARE = 0.5  # of the tolerances, so that a disturbed box still matches its original


def come_and_go(
    missing: Detections, extra: Detections, anchors: Anchors, spec: Suppression, tolerances: Tolerances
) -> tuple[Mask, Mask]:
    """The missing boxes that some disturbed run lacks too, and the extra ones that some run has."""
    relevant = (anchors.scores > spec.conf - score_slack(spec.conf, tolerances)).any(1)
    boxes, scores = anchors.boxes_xyxy[relevant], anchors.scores[relevant]
    gone, came = np.zeros(len(missing), np.bool_), np.zeros(len(extra), np.bool_)
    rng = np.random.default_rng(0)
    with np.errstate(all="ignore"):
        box_room, score_room = corner_slack(boxes, tolerances), score_slack(scores, tolerances)
        for share in np.linspace(0, LARGEST_SHARE, TRIES + 1)[1:]:
            disturbed = Anchors(
                (boxes + box_room * rng.uniform(-share, share, boxes.shape)).astype(np.float32),
                (scores + score_room * rng.uniform(-share, share, scores.shape)).astype(np.float32),
            )
            result = postprocess(disturbed, spec)
            gone |= ~np.isin(np.arange(len(missing)), match(missing, result, tolerances).expected)
            came[match(extra, result, tolerances).expected] = True
            if gone.all() and came.all():
                break
    return gone, came
