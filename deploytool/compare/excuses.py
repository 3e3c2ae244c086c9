"""A reason for each box that only one of two runs has."""

import numpy as np

from deploytool.boxes.detections import Anchors, Detections
from deploytool.boxes.suppress import offers, postprocess
from deploytool.compare.jitter import come_and_go
from deploytool.compare.reasons import Reason, apparent_reasons, on_a_limit
from deploytool.compare.validity import is_valid_suppression
from deploytool.spec.suppression import Suppression
from deploytool.spec.tolerances import Tolerances

Pair = tuple[Detections, Detections]  # the reference's, then the candidate's


def explain(
    sides: Pair, unmatched: Pair, anchors: Anchors | None, spec: Suppression, tolerances: Tolerances
) -> tuple[list[Reason], list[Reason]]:
    """For the missing boxes and the extra ones. `anchors` is the reference's head, if it is at hand."""
    missing, extra = unmatched
    if not len(missing) + len(extra) or sides[1].defects():
        return all_real(unmatched)
    if anchors is None:
        return apparent_reasons(sides, unmatched, spec, tolerances)
    if spec.merge_iou is not None:
        gone, came = come_and_go(missing, extra, anchors, spec, tolerances)
    # The reference's side too: if it had its own decoding, ours is trusted only where it explains that.
    elif is_valid_suppression(sides[1], anchors, spec, tolerances) and (
        sides[0].same_as(postprocess(anchors, spec))
        or is_valid_suppression(sides[0], anchors, spec, tolerances)
    ):
        gone, came = np.ones(len(missing), np.bool_), np.ones(len(extra), np.bool_)
    else:
        return _in_an_invalid_output(sides, unmatched, spec, tolerances)

    # The head has decided. The final boxes only put a name to it.
    capped = spec.max_candidates is not None and len(offers(anchors, spec)[0]) > spec.max_candidates
    unseen: Reason = "cap" if capped else "iou-threshold"
    named = [
        [
            (unseen if name == "real" else name) if excused else "real"
            for name, excused in zip(names, mask, strict=True)
        ]
        for names, mask in zip(
            apparent_reasons(sides, unmatched, spec, tolerances), (gone, came), strict=True
        )
    ]
    return named[0], named[1]


def all_real(unmatched: Pair) -> tuple[list[Reason], list[Reason]]:
    return ["real"] * len(unmatched[0]), ["real"] * len(unmatched[1])


def _in_an_invalid_output(
    sides: Pair, unmatched: Pair, spec: Suppression, tolerances: Tolerances
) -> tuple[list[Reason], list[Reason]]:
    """A box on a limit is not blamed for another's fault, but some box is to blame."""
    missing, extra = (
        [on_a_limit(own[[row]], sides[1 - side], spec, tolerances) for row in range(len(own))]
        for side, own in enumerate(unmatched)
    )
    return (missing, extra) if "real" in missing + extra else all_real(unmatched)
