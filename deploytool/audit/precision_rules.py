"""Rules for post-processing that reduced precision breaks."""

from collections.abc import Mapping
from typing import Literal

import numpy as np
from onnx import TensorProto

from deploytool.audit.findings import Audited, Fault, Faults, Rule
from deploytool.graph.class_offset import ClassOffset, class_offset
from deploytool.graph.flow import PICKS_VALUES, Flow, Step
from deploytool.graph.half import LARGEST_HALF
from deploytool.heads.probe import USUAL_SIDE
from deploytool.spec.tolerances import TOLERANCES

USUAL_CLASSES = 80
GIVES_PROBABILITIES = {"Sigmoid", "Softmax", "QLinearSigmoid", "QLinearSoftmax"}
# The operators that give probabilities when these inputs are.
FACTORS = {"Mul": (0, 1), "QLinearMul": (0, 3), **dict.fromkeys(("ReduceMax", "TopK", "Sqrt", "Clip"), (0,))}
COARSEST_SCORE_STEP = 0.05  # a scale of their own gives scores steps of 0.004 or 0.008
RUINOUS_SCORE_STEP = 2 * TOLERANCES["int8"].score  # rounding alone is then beyond what `verify` allows

Holds = Literal["only", "some", "perhaps"]  # of a tensor: whether its values are probabilities


def _class_offset(model: Audited) -> Faults:
    sides = model.image[2:] if len(model.image) == 4 else ()
    side = max((size for size in sides if isinstance(size, int)), default=USUAL_SIDE)
    for step in model.nms:
        offset = class_offset(model.flow, step)
        if offset and (harm := _harm_in_fp16(offset, side)):
            by = "the largest coordinate" if offset.per_class is None else f"{offset.per_class:g}"
            overflows = ((offset.classes or 1) - 1) * (offset.per_class or 0) >= LARGEST_HALF
            yield Fault(
                offset.step.location,
                f"boxes are shifted by {by} per class, and in fp16 {harm}",
                certain=overflows and model.flow.dtype(offset.step.outputs[0]) == "float16",
            )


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
            yield Fault(
                step.location,
                f"{step.op} gets float16 boxes, in which the area of a 256 px square overflows",
            )


def _shared_int8_scale(model: Audited) -> Faults:
    flow = model.flow
    tail = set(flow.after_the_network(flow.outputs.values()))
    held: dict[str, Holds] = {}
    scales: dict[Step, float] = {}  # of the coarse quantisations that probabilities may pass
    for step in (step for step in flow.steps if step in tail):
        if holds := _holds_scores(step, held):
            # A TopK's second output is indices.
            held |= dict.fromkeys(step.outputs[:1] if step.op == "TopK" else step.outputs, holds)
            if (scale := _integer_step(flow, step)) > COARSEST_SCORE_STEP:
                scales[step] = scale
    # Columns of a table may be just its boxes, unless the scores have no other way out.
    around = flow.upstream(flow.outputs.values(), stop=lambda step: step in scales or flow.is_learned(step))
    if any(step.op in GIVES_PROBABILITIES for step in around):
        scales = {step: scale for step, scale in scales.items() if held[step.outputs[0]] != "perhaps"}
    if scales:
        coarsest, largest = max(scales.items(), key=lambda pair: pair[1])
        harm = "every score becomes 0" if largest >= 2 else f"scores move in steps of {largest:.2g}"
        message = f"scores are quantised with a scale made for boxes, {largest:.3g}, so {harm}"
        yield Fault(coarsest.location, message, certain=largest > RUINOUS_SCORE_STEP)


def _integer_step(flow: Flow, step: Step) -> float:
    """Returns the scale of a quantisation to integers, or else 0. An 8-bit float has no fixed step."""
    if step.op not in ("QuantizeLinear", "DequantizeLinear"):
        return 0
    zero = flow.constant(step.input(2))
    kind = zero.data_type if zero else step.attribute("output_dtype") or TensorProto.UINT8
    is_float = any(name.startswith("FLOAT") and code == kind for name, code in TensorProto.DataType.items())
    return 0 if is_float else flow.scalar(step.input(1)) or 0


def _holds_scores(step: Step, held: Mapping[str, Holds]) -> Holds | None:
    """Returns what its result holds of probabilities, going by what its inputs hold."""
    if step.op in GIVES_PROBABILITIES:
        return "only"
    computes = step.op in FACTORS
    names = map(step.input, FACTORS[step.op]) if computes else step.moved
    sources = {held.get(name) for name in names}
    if sources <= {None} or (computes and None in sources):
        return None
    if sources == {"only"}:
        return "only"
    if computes or step.op in PICKS_VALUES or sources <= {"perhaps", None}:
        return "perhaps"
    return "some"


CLASS_OFFSET = Rule("class-offset-fp16", _class_offset)
SHARED_INT8_SCALE = Rule(
    "shared-int8-scale", _shared_int8_scale, "quantise again, leaving out the nodes after the last layers"
)
RULES = (CLASS_OFFSET, Rule("nms-in-fp16", _nms_in_fp16), SHARED_INT8_SCALE)
