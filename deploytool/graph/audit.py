"""What a graph itself shows: its NMS nodes and their thresholds."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from deploytool.graph.builder import DOMAIN
from deploytool.graph.filters import score_threshold
from deploytool.graph.flow import Flow, Step, as_written
from deploytool.graph.methods import ATTRIBUTES, FUNCTION_NAMES
from deploytool.spec.fused import FUSED_NAMES
from deploytool.spec.suppression import Suppression
from deploytool.spec.tensors import TensorInfo

# Each operator's attributes for its score and IoU thresholds.
PLUGIN_ATTRIBUTES = {
    "EfficientNMS_TRT": ("score_threshold", "iou_threshold"),
    "EfficientNMS_ONNX_TRT": ("score_threshold", "iou_threshold"),
    "BatchedNMS_TRT": ("scoreThreshold", "iouThreshold"),
    "BatchedNMSDynamic_TRT": ("scoreThreshold", "iouThreshold"),
    "TRTBatchedNMS": ("score_threshold", "iou_threshold"),
}
T = TypeVar("T")


@dataclass(frozen=True)
class NmsNode:
    op: str
    inside: tuple[str, ...]
    final: bool  # False when it only picks proposals for a later stage of the network
    settings: Mapping[str, float | str]  # those that it shows, named as in the specification


def find_nms(flow: Flow, outputs: Sequence[TensorInfo]) -> list[NmsNode]:
    """Every NMS whose result reaches an output."""
    return list(nms_steps(flow, outputs).values())


def nms_steps(flow: Flow, outputs: Sequence[TensorInfo]) -> dict[Step, NmsNode]:
    """The same, each under its step."""
    behind = {output: set(flow.upstream([flow.outputs[output.name]])) for output in outputs}
    behind_a_layer = {
        output: set(flow.upstream(name for step in steps if flow.is_learned(step) for name in step.inputs))
        for output, steps in behind.items()
    }
    found = {}
    for step in filter(is_nms, flow.steps):
        refined = [output for output in outputs if step in behind_a_layer[output]]
        direct = [output for output in outputs if step in behind[output] and output not in refined]
        if direct or refined:
            found[step] = NmsNode(step.op, step.inside, _is_final(direct, refined), _settings(flow, step))
    return found


def agreed(values: Iterable[T]) -> T | None:
    """The value, if all are the same one."""
    distinct = set(values)
    return distinct.pop() if len(distinct) == 1 else None


def differences(in_graph: Mapping[str, float | str], spec: Suppression) -> Iterator[str]:
    """The settings that the graph has otherwise."""
    for name, value in in_graph.items():
        expected = getattr(spec, name)
        # Wide enough for a threshold that was stored in half precision.
        close = (
            isinstance(value, float) and expected is not None and math.isclose(value, expected, rel_tol=5e-4)
        )
        if value != expected and not close:
            yield name


def is_nms(step: Step) -> bool:
    # Vendors' operators are many, and all say it in their names.
    name = step.op.lower().replace("_", "")
    return (
        "nms" in name
        or "nonmaxsuppression" in name
        or name in ("detectionoutput", "tflitedetectionpostprocess")
    )


def is_plugin(step: Step) -> bool:
    """Whether it takes one vendor's runtime. Our own operators bring their definitions with them."""
    vendors = is_nms(step) or step.op.endswith("_TRT") or step.op.startswith("TRT")
    return vendors and step.op != "NonMaxSuppression" and step.domain != DOMAIN


def _is_final(direct: Sequence[TensorInfo], refined: Sequence[TensorInfo]) -> bool:
    """Learned layers after an NMS may add masks or keypoints, but not boxes or scores."""

    def width(output: TensorInfo) -> int:
        return output.shape[-1] if output.shape and isinstance(output.shape[-1], int) else 0

    if not refined:
        return True
    boxes_and_scores = len(direct) >= 2 or any(width(output) >= 6 for output in direct)
    return boxes_and_scores and not any(width(output) == 4 for output in refined)


def _settings(flow: Flow, nms: Step) -> dict[str, float | str]:
    """Its own, with the score threshold that the filters around it make of that."""
    settings = own_settings(flow, nms)
    own = settings.get("conf")
    conf = score_threshold(flow, nms, own if isinstance(own, float) else None) if settings else None
    return {name: value for name, value in {**settings, "conf": conf}.items() if value is not None}


def own_settings(flow: Flow, nms: Step) -> dict[str, float | str]:
    """Those that the operator itself is given."""
    methods = {name: method for names in (FUNCTION_NAMES, FUSED_NAMES) for method, name in names.items()}
    numbers: dict[str, float | None]
    if nms.op in methods:
        # The kernel's node has every attribute, whether it applies or not.
        idle = {*Suppression(nms=methods[nms.op]).idle_fields()}
        idle |= set() if nms.attribute("small_box") else {"small_box", "small_box_iou"}
        numbers = {name: _number(nms, name) for name in ATTRIBUTES if name not in idle}
    elif nms.op in PLUGIN_ATTRIBUTES:
        conf, iou = PLUGIN_ATTRIBUTES[nms.op]
        numbers = {"conf": _inclusive(nms, conf), "iou": _inclusive(nms, iou)}
        if nms.attribute("class_agnostic") in (0, 1):
            numbers["agnostic"] = bool(nms.attribute("class_agnostic"))
    elif nms.op == "NonMaxSuppression":
        numbers = dict(zip(("iou", "conf"), map(flow.scalar, nms.inputs[3:]), strict=False))
    else:
        return {}
    return {
        "nms": methods.get(nms.op, "hard"),
        **{name: value for name, value in numbers.items() if value is not None},
    }


def _number(step: Step, attribute: str) -> float | None:
    value = step.attribute(attribute)
    if isinstance(value, list) and len(value) == 1:
        (value,) = value
    return as_written(np.float32(value)) if isinstance(value, float) else None


def _inclusive(step: Step, attribute: str) -> float | None:
    """A plugin that compares with >= is given 0.25000003 to mean above 0.25."""
    value = _number(step, attribute)
    if value is None:
        return None
    below = 0.0 if value < 1e-37 else as_written(np.nextafter(np.float32(value), np.float32(0)))
    return min(value, below, key=lambda each: len(str(each)))
