"""Rules for TensorRT's limits and plugins."""

import math

from deploytool.audit.findings import REPLACE, Audited, Fault, Faults, Rule
from deploytool.graph.audit import is_plugin
from deploytool.graph.caps import constant_k
from deploytool.graph.emulate import DENSE_BELOW, MOST_PAIRS
from deploytool.graph.flow import Flow, Step
from deploytool.graph.misread import misreadings
from deploytool.graph.targets.efficientnms import OPERATOR
from deploytool.spec.suppression import TENSORRT_TOPK_LIMIT

REMOVED = {"BatchedNMS_TRT", "BatchedNMSDynamic_TRT", "NMS_TRT", "NMSDynamic_TRT", "EfficientNMS_ONNX_TRT"}
CROWDED_BELOW = 0.01  # above this score threshold, a trained model offers far fewer candidates than the limit


def _topk_limit(model: Audited) -> Faults:
    for step in model.live_steps():
        if step.op == "TopK" and (count := constant_k(model.flow, step) or 0) > TENSORRT_TOPK_LIMIT:
            yield Fault(
                step.location,
                f"K is {count:.0f}, and TensorRT builds a TopK only up to {TENSORRT_TOPK_LIMIT}",
            )


def _candidate_limit(model: Audited) -> Faults:
    if model.contract:  # a TensorRT target has a lower limit of its own, and `build` lowers any other to one
        return
    for step, node in model.nms.items():
        conf = node.settings.get("conf")
        low = isinstance(conf, float) and conf < CROWDED_BELOW
        if (
            low
            and step.op in ("NonMaxSuppression", OPERATOR)
            and (most := _candidates(model.flow, step)) > MOST_PAIRS
        ):
            yield Fault(
                step.location,
                f"up to {most} candidates may pass a score threshold of {conf:g}, "
                f"and TensorRT silently keeps the best {MOST_PAIRS}",
            )


def _candidates(flow: Flow, nms: Step) -> int:
    """The most per image, or 0 if the graph does not show it."""
    earlier = flow.after_the_network(nms.inputs[1:2])
    # A filter hides the number, but there was one best score per anchor before it.
    best = [step.outputs[0] for step in earlier if step.op == "ReduceMax"]
    for tensor in [nms.input(1), *([] if any(step.op == "TopK" for step in earlier) else best)]:
        shape = flow.shape(tensor)
        sizes = shape[1:] or shape
        if sizes and all(isinstance(size, int) for size in sizes):
            return math.prod(map(int, sizes))
    return 0


def _plugin_only(model: Audited) -> Faults:
    for step in filter(is_plugin, model.live_steps()):
        if step.op not in REMOVED and not _asked_for(model, step):
            yield Fault(
                step.location,
                f"{step.op} is no ONNX operator, so only a runtime with that plugin loads the model",
            )


def _removed_operator(model: Audited) -> Faults:
    for step in model.live_steps():
        if step.op in REMOVED:
            yield Fault(
                step.location,
                f"{step.op} has been removed from TensorRT, so version 11 cannot build the model",
            )


def _low_threshold(model: Audited) -> Faults:
    for step, node in model.nms.items():
        conf = node.settings.get("conf")
        if (
            step.op == OPERATOR
            and isinstance(conf, float)
            and conf < DENSE_BELOW
            and not _asked_for(model, step)
        ):
            yield Fault(
                step.location,
                f"score_threshold is {conf:g}, and under {DENSE_BELOW} rejected rows may come out as boxes",
            )


def _no_class_agnostic(model: Audited) -> Faults:
    for step in model.nms:
        if step.op == OPERATOR and "class_agnostic" not in step.attributes:
            yield Fault(
                step.location,
                "class_agnostic is left out, so TensorRT takes the value of the last such node it parsed",
            )


def _misread(model: Audited) -> Faults:
    if model.contract and model.contract.target == "onnxruntime":  # only `build` makes an engine of it
        return
    for found in misreadings(Flow(model.flow.model, ours_too=True)):
        yield Fault(found.step.location, found.message)


def _asked_for(model: Audited, step: Step) -> bool:
    return step.op == OPERATOR and model.contract is not None and model.contract.target == "efficientnms"


SAME_PLUGIN = f"{REPLACE} --target efficientnms"
RULES = (
    Rule("topk-limit", _topk_limit, f"a K of up to {TENSORRT_TOPK_LIMIT}, or {REPLACE} --target tensorrt"),
    Rule("candidate-limit", _candidate_limit, f"{REPLACE} --target tensorrt, whose limit verify checks"),
    Rule("plugin-only", _plugin_only, f"{REPLACE} --target tensorrt, or --target efficientnms to declare it"),
    Rule(
        "removed-operator",
        _removed_operator,
        "export the model without it, then deploytool export --target tensorrt",
    ),
    Rule("efficientnms-low-threshold", _low_threshold, SAME_PLUGIN),
    Rule("efficientnms-no-class-agnostic", _no_class_agnostic, SAME_PLUGIN),
    Rule(
        "tensorrt-misreads", _misread, f"deploytool build, or for other builders {REPLACE} --target tensorrt"
    ),
)
