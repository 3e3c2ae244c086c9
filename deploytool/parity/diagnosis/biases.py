"""The simplest change of the boxes or scores that gives a bias."""

from collections.abc import Iterator, Sequence

import numpy as np

from deploytool.boxes.geometry import Floats, centres
from deploytool.compare.bias import EDGES, SCORE, Bias
from deploytool.parity.diagnosis.outputs import PIXELS, PROBABILITIES
from deploytool.parity.results import Cause
from deploytool.parity.tally import biased_boxes
from deploytool.spec.tolerances import Tolerances

LEFT_OVER = 0.5  # of the error, after the change is undone
SIMPLER_WINS_BY = 1.5

Fit = tuple[Cause, Floats]  # with the errors that it leaves


def bias_cause(bias: Bias, names: Sequence[str], tolerances: Tolerances) -> Cause | None:
    """Returns None if no simple change accounts for most of the error, and leaves only rounding."""
    boxes = biased_boxes(bias, names)
    if bias.quantity == SCORE:
        errors, rounding = bias.actual.scores - bias.expected.scores, tolerances.score
        fits = list(_score_fits(bias.expected.scores, bias.actual.scores, boxes))
    elif bias.quantity in EDGES:
        errors, rounding = bias.actual.boxes_xyxy - bias.expected.boxes_xyxy, tolerances.box_px
        fits = list(_box_fits(bias.expected.boxes_xyxy, bias.actual.boxes_xyxy, boxes))
    else:
        message = f"the {bias.quantity} of its {boxes} is off by {bias.median:+.2g} px"
        return Cause("extras-offset", message, "decode them as the reference does", bias.median)
    left = [_typical(remainder) for _, remainder in fits]
    for (cause, _), error in zip(fits, left, strict=True):
        if error <= min(SIMPLER_WINS_BY * min(left), LEFT_OVER * _typical(errors), rounding):
            return cause
    return None


def _typical(errors: Floats) -> float:
    return float(np.median(np.abs(errors).reshape(len(errors), -1).max(1)))


def _score_fits(expected: Floats, actual: Floats, boxes: str) -> Iterator[Fit]:
    hint = PROBABILITIES
    factor, offset = float(np.median(actual / expected)), float(np.median(actual - expected))
    message = f"the scores of its {boxes} are multiplied by {factor:.4g}"
    yield Cause("scores-changed", message, hint, factor), actual - expected * factor
    message = f"the scores of its {boxes} are off by {offset:+.3g}"
    yield Cause("scores-changed", message, hint, offset), actual - expected - offset


def _box_fits(expected: Floats, actual: Floats, boxes: str) -> Iterator[Fit]:
    """Yields the plainest first."""
    errors = actual - expected
    offset = np.median(errors, axis=0)
    if (actual == actual.round()).all() and np.abs(offset).max() < 1:
        message = f"the corners of its {boxes} are cut to whole pixels"
        yield Cause("box-rounded", message, "return the corners as floats"), errors * 0
    message = f"its {boxes} are moved by {', '.join(f'{px:+.2g}' for px in offset)} px"
    hint = f"{PIXELS}; look for padding, or a grid offset"
    yield Cause("box-offset", message, hint, float(offset[np.abs(offset).argmax()])), errors - offset
    for about, reach in (
        ("the origin", expected),
        ("their centres", expected - np.tile(centres(expected), 2)),
    ):
        growth = np.array([_slope(reach[:, axis::2].ravel(), errors[:, axis::2].ravel()) for axis in (0, 1)])
        across, down = 1 + growth
        message = f"its {boxes} are scaled about {about}, by {across:.4g} across and {down:.4g} down"
        yield Cause("box-scale", message, PIXELS, float(across)), errors - reach * np.tile(growth, 2)


def _slope(reach: Floats, errors: Floats) -> float:
    far = (np.abs(reach) >= np.median(np.abs(reach))) & (reach != 0)
    return float(np.median(errors[far] / reach[far])) if far.any() else 0
