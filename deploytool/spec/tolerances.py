"""How far rounding may move a result, by the precision that a model runs in.

Rounding has a long tail and no direction. So most boxes must be within a tolerance, a small share may lie
between that and a ceiling, and no group of boxes may be biased.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from deploytool.errors import InputError
from deploytool.spec.frozen import flag
from deploytool.spec.tensors import Precision


@dataclass(frozen=True)
class Tolerances:
    score: float
    box_px: float
    box_share: float  # of the box's width or height, on top of box_px
    iou: float  # of two boxes on one side
    excused_share: float  # of the reference's boxes may flip on a threshold or tie
    match_iou: float = 0  # the least of a box with its match
    tail_share: float = 0  # of the reference's boxes may be beyond the tolerances
    score_ceiling: float = 1  # for those, in tolerances
    box_ceiling: float = 1
    faint_score: float = 0  # boxes under it have no ceiling
    same_object_suffices: bool = False  # a box is within the ceiling if the other side has its object at all
    score_bias: float | None = None  # as a share of the score; None where a stated tolerance allows more
    box_bias_px: float | None = None
    logit: float = 0  # the median error of one class on one level of a raw head
    score_step: float = 0  # of probabilities that are stored as integers

    def ceiling(self) -> "Tolerances":
        """Returns the limits that the boxes of the tail must still keep."""
        return replace(
            self,
            score=self.score * self.score_ceiling,
            box_px=self.box_px * self.box_ceiling,
            box_share=self.box_share * self.box_ceiling,
            iou=self.iou * min(self.box_ceiling, IOU_CEILING),
            match_iou=min(self.match_iou, SAME_OBJECT_IOU),
        )


SAME_OBJECT_IOU = 0.5
IOU_CEILING = 1.5  # any wider, and a shifted IoU threshold would pass as the tail

_INT8 = Tolerances(
    score=0.1,
    box_px=4,
    box_share=0.05,
    iou=0.08,
    excused_share=0.2,
    match_iou=0.5,
    tail_share=0.05,
    score_ceiling=4,
    box_ceiling=3,
    faint_score=0.1,
    score_bias=0.03,
    box_bias_px=0.5,
    logit=3,
    score_step=1 / 128,
)
TOLERANCES: dict[Precision, Tolerances] = {
    "fp32": Tolerances(
        score=0.001,
        box_px=0.05,
        box_share=0.001,
        iou=0.002,
        excused_share=0.01,
        match_iou=0.9,
        score_bias=0.0002,
        box_bias_px=0.01,
        logit=0.004,
    ),
    "fp16": Tolerances(
        score=0.015,
        box_px=1.5,
        box_share=0.02,
        iou=0.02,
        excused_share=0.05,
        match_iou=0.7,
        tail_share=0.02,
        score_ceiling=5,
        box_ceiling=3,
        faint_score=0.1,
        score_bias=0.002,
        box_bias_px=0.15,
        logit=0.3,
    ),
    "bf16": replace(_INT8, box_px=5, box_share=0.08, score_bias=0.02, logit=2.4, score_step=0),
    "int8": _INT8,
}

# Between two implementations of one specification that are given the very same head.
LAST_BITS = Tolerances(score=1e-5, box_px=0, box_share=0, iou=1e-6, excused_share=0)
# The same, where each also works out its own Exp or sigmoid to decode it.
LAST_BITS_DECODED = Tolerances(score=2e-5, box_px=1e-3, box_share=2e-4, iou=5e-4, excused_share=0)
# The same, where one adds up the products of its last layers in another order.
REORDERED = Tolerances(score=1e-4, box_px=0.01, box_share=2e-4, iou=5e-4, excused_share=0)

# Each option's field, and the value beyond which the gate could hardly fail.
OVERRIDES = {
    "score_tolerance": ("score", 0.5),
    "box_tolerance": ("box_px", 50),
    "box_share_tolerance": ("box_share", 0.5),
    "iou_tolerance": ("iou", 0.5),
    "max_excused": ("excused_share", 0.5),
}


def tolerances_for(precision: Precision, one_to_one: bool) -> Tolerances:
    """The queries of a one-to-one head compete, so one near tie can change every box of an image."""
    usual = TOLERANCES[precision]
    if not one_to_one:
        return usual
    if precision == "fp32":
        return replace(usual, tail_share=0.002, score_ceiling=15, box_ceiling=20, faint_score=0.1)
    return replace(
        usual, tail_share=0.1, score_ceiling=0.3 / usual.score, faint_score=0.5, same_object_suffices=True
    )


def require_valid_overrides(options: Mapping[str, float | None]) -> None:
    for name, value in options.items():
        largest = OVERRIDES[name][1]
        if value is not None and not 0 <= value <= largest:
            raise InputError(f"{flag(name)} should be from 0 to {largest}, got {value}", hint="another value")


def overridden(usual: Tolerances, options: Mapping[str, float | None]) -> Tolerances:
    """A stated tolerance is a hard limit for every box. One that is wider than usual also allows a bias."""
    changes: dict[str, Any] = {
        OVERRIDES[name][0]: value for name, value in options.items() if value is not None
    }
    stated = replace(usual, **changes)
    if "score" in changes:
        changes |= {"score_ceiling": 1, "faint_score": 0}
    if "box_px" in changes or "box_share" in changes:
        changes |= {"box_ceiling": 1, "faint_score": 0}
    if "faint_score" in changes:
        changes["same_object_suffices"] = False
    if stated.score > usual.score:
        changes |= {"score_bias": None, "logit": max(usual.logit, 20 * stated.score)}
    if stated.box_px > usual.box_px or stated.box_share > usual.box_share:
        changes |= {"box_bias_px": None, "match_iou": 0}
    if "excused_share" in changes:
        changes["tail_share"] = min(usual.tail_share, stated.excused_share)
    return replace(usual, **changes)
