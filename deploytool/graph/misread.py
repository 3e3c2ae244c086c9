"""Nodes that TensorRT's parser takes without a complaint and reads wrongly, and forms that it reads.

These follow the source of NVIDIA's parser, onnx-tensorrt.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from copy import deepcopy
from dataclasses import dataclass

import onnx
from onnx import helper

from deploytool.graph.flow import Flow, Step, own_name
from deploytool.graph.opset import opset_of
from deploytool.graph.order import with_bodies
from deploytool.graph.shapes import with_shapes
from deploytool.graph.surgery import inlined

OLD_TENSORRT = "TensorRT 8.6 and 9"
OLDER_OPSET = 17  # the last in which these reductions have their axes as an attribute
REDUCTIONS = {
    f"Reduce{kind}" for kind in ("L1", "L2", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare")
}
OLDER_GRID_MODES = {b"linear": b"bilinear", b"cubic": b"bicubic"}  # opset 20 renamed them
# What later opsets allow in older attributes of Pad, Resize and the scatters.
NEWER_CHOICES = {b"wrap", b"half_pixel_symmetric", b"max", b"min"}
TO_THE_END = 2**31 - 1

Axes = Mapping[str, set[tuple[int, ...] | None]]  # of reductions, by their output. Bodies may share a name


@dataclass(frozen=True)
class Misreading:
    step: Step
    message: str
    by_every_version: bool = False


def misreadings(flow: Flow) -> list[Misreading]:
    """Returns the nodes that some version of TensorRT misreads. Known shapes rule out harmless ones."""
    return [found for step in flow.steps if not step.domain and (found := _misreading(flow, step))]


def _misreading(flow: Flow, step: Step) -> Misreading | None:
    if step.op == "Shape" and (step.attribute("start") or "end" in step.attributes):
        return Misreading(step, f"{OLD_TENSORRT} ignore the start and end of a Shape")
    if step.op in REDUCTIONS and step.input(1):
        axes = _constant_axes(flow, step)
        if axes is None or 0 < len(axes) != len(flow.shape(step.input(0))):
            return Misreading(step, f"{OLD_TENSORRT} ignore the axes input of {step.op}, and reduce all axes")
    if step.op == "Trilu" and "upper" not in step.attributes:
        return Misreading(step, f"{OLD_TENSORRT} take a Trilu without the attribute upper for a lower one")
    if step.op == "GridSample" and (mode := step.attribute("mode")) in OLDER_GRID_MODES:
        message = f"TensorRT, up to 11.1 at least, takes a GridSample's mode {mode.decode()} for nearest"
        return Misreading(step, message, by_every_version=True)
    return None


def _constant_axes(flow: Flow, reduction: Step) -> tuple[int, ...] | None:
    tensor = flow.constant(reduction.input(1))
    return None if tensor is None else tuple(onnx.numpy_helper.to_array(tensor).ravel().tolist())


def for_tensorrt(source: onnx.ModelProto, old_versions_too: bool = True) -> onnx.ModelProto:
    """Returns valid ONNX that computes the same, in forms that TensorRT reads as far as there are any.

    Some nodes have such a form only in an older opset, to which the model is then lowered if it can be.
    """

    def misread(model: onnx.ModelProto) -> bool:
        return any(old_versions_too or found.by_every_version for found in misreadings(Flow(model)))

    if not misread(source):
        return source
    model = inlined(deepcopy(source), ours_too=False)
    for graph in with_bodies(model.graph):
        _reword(graph)
    return (_in_older_opset(model) or model) if misread(model) else model


def still_misread(model: onnx.ModelProto, old_versions_too: bool = True) -> list[Misreading]:
    """Returns what `for_tensorrt` had to leave. Shapes are inferred only if there is a suspect."""
    found = misreadings(Flow(model)) and misreadings(Flow(with_shapes(model)))
    return [each for each in found if old_versions_too or each.by_every_version]


def _attributes(node: onnx.NodeProto) -> dict[str, onnx.AttributeProto]:
    return {attribute.name: attribute for attribute in node.attribute}


def _drop(node: onnx.NodeProto, names: Iterable[str]) -> None:
    for name in names:
        if name in (attributes := _attributes(node)):
            node.attribute.remove(attributes[name])


def _reword(graph: onnx.GraphProto) -> None:
    """Rewrites, in place, the nodes that have a readable form in their own opset."""
    for place in reversed(range(len(graph.node))):
        node = graph.node[place]
        attributes, op = _attributes(node), "" if node.domain else node.op_type
        if op == "Shape" and attributes:
            for added in reversed(_slice_after(node)):
                graph.node.insert(place + 1, added)
        elif op == "Trilu" and "upper" not in attributes:
            node.attribute.append(helper.make_attribute("upper", 1))
        elif op == "GridSample" and "mode" in attributes and attributes["mode"].s == b"linear":
            _drop(node, ["mode"])  # it is the default


def _slice_after(shape: onnx.NodeProto) -> list[onnx.NodeProto]:
    """Makes the node give the whole shape, and returns the nodes that cut its part out of that."""
    (result,) = shape.output
    bounds = {"start": 0, "end": TO_THE_END} | {each.name: each.i for each in shape.attribute}
    whole, start, end = (f"{result}/{part}" for part in ("whole_shape", "start", "end"))
    shape.output[0] = whole
    _drop(shape, bounds)
    # The name of a node says whether it is deploytool's or the network's.
    stem = shape.name or result
    constants = (
        helper.make_node(
            "Constant",
            [],
            [name],
            f"{stem}/{bound}",
            value=helper.make_tensor(name, onnx.TensorProto.INT64, [1], [bounds[bound]]),
        )
        for bound, name in (("start", start), ("end", end))
    )
    return [*constants, helper.make_node("Slice", [whole, start, end], [result], f"{stem}/part")]


def _in_older_opset(source: onnx.ModelProto) -> onnx.ModelProto | None:
    """Returns None if the model needs its own opset. ONNX's converter cannot lower most operators."""
    if source.functions:
        return None
    flow, model = Flow(source), deepcopy(source)
    axes: Axes = defaultdict(set)
    for step in flow.steps:
        if step.op.startswith("Reduce") and step.input(1):
            axes[own_name(step.outputs[0])].add(_constant_axes(flow, step))
    nodes = (node for graph in with_bodies(model.graph) for node in graph.node if not node.domain)
    if not all(_lower(node, opset_of(source), axes) for node in nodes):
        return None
    for entry in model.opset_import:
        if entry.domain in ("", "ai.onnx"):
            entry.version = OLDER_OPSET
    try:
        onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True)
    except onnx.shape_inference.InferenceError:  # a newer type, or a Split into unequal parts
        return None
    return model


def _lower(node: onnx.NodeProto, opset: int, axes: Axes) -> bool:
    """Rewrites the node for the older opset, in place, and returns whether it means the same there."""
    if not onnx.defs.has(node.op_type, opset):  # a plugin
        return True
    own = onnx.defs.get_schema(node.op_type, opset)
    if own.since_version <= OLDER_OPSET:
        return True
    if not onnx.defs.has(node.op_type, OLDER_OPSET):
        return False
    if node.op_type.startswith("Reduce") and any(node.input[1:]):
        given, *others = axes[node.output[0]]
        if given is None or others:
            return False
        del node.input[1:]
        if given:
            node.attribute.append(helper.make_attribute("axes", given))
            _drop(node, ["noop_with_empty_axes"])
    if node.op_type == "GridSample" and (mode := _attributes(node).get("mode")):
        mode.s = OLDER_GRID_MODES.get(mode.s, mode.s)
    _drop(node, ["num_outputs"])  # of a Split, whose parts are then equal
    return _fits(node, own, onnx.defs.get_schema(node.op_type, OLDER_OPSET))


def _fits(node: onnx.NodeProto, own: onnx.defs.OpSchema, older: onnx.defs.OpSchema) -> bool:
    """Takes off the inputs and attributes that `older` lacks, and returns whether they were all idle."""
    newer = {name: each for name, each in _attributes(node).items() if name not in older.attributes}
    idle = not any(node.input[older.max_input :]) and all(
        name in own.attributes
        and helper.get_attribute_value(each) == helper.get_attribute_value(own.attributes[name].default_value)
        for name, each in newer.items()
    )
    del node.input[older.max_input :]
    _drop(node, newer)
    return idle and not any(attribute.s in NEWER_CHOICES for attribute in node.attribute)
