"""How far rounding may move a result, by the precision that a model runs in."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from deploytool.errors import InputError
from deploytool.spec.frozen import flag
from deploytool.spec.tensors import Precision


@dataclass(frozen=True)
class Tolerances:
    score: float
    box_px: float
    box_share: float  # of the box's width or height, on top of box_px
    iou: float
    excused_share: float  # of the reference's boxes


TOLERANCES: dict[Precision, Tolerances] = {
    "fp32": Tolerances(score=0.001, box_px=0.05, box_share=0.001, iou=0.002, excused_share=0.01),
    "fp16": Tolerances(score=0.015, box_px=1.5, box_share=0.02, iou=0.02, excused_share=0.05),
    "bf16": Tolerances(score=0.1, box_px=4, box_share=0.05, iou=0.08, excused_share=0.2),
    "int8": Tolerances(score=0.1, box_px=4, box_share=0.05, iou=0.08, excused_share=0.2),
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


def overridden(tolerances: Tolerances, options: Mapping[str, float | None]) -> Tolerances:
    for name, value in options.items():
        field, largest = OVERRIDES[name]
        if value is not None:
            if not 0 <= value <= largest:
                raise InputError(
                    f"{flag(name)} should be from 0 to {largest}, got {value}", hint="another value"
                )
            tolerances = replace(tolerances, **{field: value})
    return tolerances
