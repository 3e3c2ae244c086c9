"""Rules for post-processing that reduced precision breaks."""

import numpy as np

from deploytool.analysis.findings import Audited, Faults, Rule
from deploytool.graph.class_offset import ClassOffset, class_offset
from deploytool.graph.flow import PICKS_VALUES, Step
from deploytool.graph.half import LARGEST_HALF
from deploytool.heads.probe import USUAL_SIDE
from deploytool.spec.tolerances import TOLERANCES

USUAL_CLASSES = 80
GIVES_PROBABILITIES = {"Sigmoid", "Softmax", "QLinearSigmoid", "QLinearSoftmax"}
COARSEST_SCORE_STEP = 0.05  # a scale of their own gives scores steps of 0.004 or 0.008


def _class_offset(model: Audited) -> Faults:
    sides = model.image[2:] if len(model.image) == 4 else ()
    side = max((size for size in sides if isinstance(size, int)), default=USUAL_SIDE)
    for step in model.nms:
        offset = class_offset(model.flow, step)
        if offset and (harm := _harm_in_fp16(offset, side)):
            by = "the largest coordinate" if offset.per_class is None else f"{offset.per_class:g}"
            yield offset.step.location, f"boxes are shifted by {by} per class, and in fp16 {harm}"


def _harm_in_fp16(offset: ClassOffset, side: int) -> str | None:
    per_class = offset.per_class or side
    pixel = per_class / side if per_class <= 1 else 1  # boxes are scaled to fit a small offset
    last = (offset.classes or USUAL_CLASSES) - 1
    largest = last * per_class + side * pixel
    if largest >= LARGEST_HALF:
        first = int((LARGEST_HALF - side) // per_class) + 1
        return f"they overflow from class {first} on, so duplicates survive"
    step_px = float(np.spacing(np.float16(largest))) / pixel
    if last and step_px > 2 * TOLERANCES["fp16"].box_px:
        return f"those of class {last} would move in steps of {step_px:.3g} px on a {side} px image"
    return None


def _nms_in_fp16(model: Audited) -> Faults:
    for step in model.nms:
        if model.flow.dtype(step.input(0)) == "float16":
            yield (
                step.location,
                f"{step.op} gets float16 boxes, in which the area of a 256 px square overflows",
            )


def _shared_int8_scale(model: Audited) -> Faults:
    flow = model.flow
    tail = set(flow.after_the_network(flow.outputs.values()))
    only_scores: dict[str, bool] = {}  # for each tensor that holds probabilities
    for step in (step for step in flow.steps if step in tail):
        if (alone := _holds_scores(step, only_scores)) is None:
            continue
        only_scores |= dict.fromkeys(step.outputs, alone)
        scale = flow.scalar(step.input(1)) if step.op in ("QuantizeLinear", "DequantizeLinear") else None
        if scale and scale > COARSEST_SCORE_STEP:
            harm = "every score becomes 0" if scale >= 2 else f"scores move in steps of {scale:.2g}"
            yield step.location, f"scores are quantised with a scale made for boxes, {scale:.3g}, so {harm}"
            return


def _holds_scores(step: Step, only_scores: dict[str, bool]) -> bool | None:
    """True if its result is all probabilities, False if they are among other values, or else None."""
    if step.op in GIVES_PROBABILITIES:
        return True
    sources = [only_scores.get(name) for name in (step.inputs if step.op == "Mul" else step.moved)]
    if sources and all(sources):
        return True
    mixed = any(each is not None for each in sources) and step.op not in ("Mul", *PICKS_VALUES)
    return False if mixed else None


RULES = (
    Rule("class-offset-fp16", _class_offset),
    Rule("nms-in-fp16", _nms_in_fp16),
    Rule(
        "shared-int8-scale", _shared_int8_scale, "quantise again, leaving out the nodes after the last layers"
    ),
)
