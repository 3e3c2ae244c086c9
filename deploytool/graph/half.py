"""The network in half precision. What follows its last learned layers, the decoding, stays in float32."""

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from onnxruntime.transformers.float16 import convert_float_to_float16

from deploytool.errors import InputError
from deploytool.graph.external import outside
from deploytool.graph.flow import HAS_WEIGHTS, Flow
from deploytool.graph.precision import precision_of
from deploytool.graph.surgery import export_like, inlined
from deploytool.spec.tensors import Precision

LARGEST_HALF = float(np.finfo(np.float16).max)
WEIGHTED = {*HAS_WEIGHTS, "BatchNormalization", "Mul", "Div"}


def in_precision(model: onnx.ModelProto, precision: Precision | None, label: str) -> onnx.ModelProto:
    flow = Flow(model)
    own = "int8" if flow.is_quantised() else precision_of(flow)
    if precision in (None, own):
        return model
    if (own, precision) != ("fp32", "fp16"):
        raise InputError(
            f"'{label}' is {own}, and --precision can only turn fp32 into fp16",
            hint="leave --precision out; for int8, quantise the network to Q/DQ nodes first",
        )
    if outside(model):
        raise InputError(
            f"'{label}' is over 2 GB, which --precision cannot convert",
            hint="export it from its framework in half precision",
        )
    return _to_half(onnx.shape_inference.infer_shapes(inlined(model, ours_too=False)), label)


def _to_half(source: onnx.ModelProto, label: str) -> onnx.ModelProto:
    # The converter gets the network alone: it rounds every tensor between the nodes that it skips.
    graph = gs.import_onnx(source)
    _fold_constant_nodes(graph)
    network = _network(graph, Flow(source).learned_outputs())
    if not network:
        raise InputError(f"'{label}' has no layers to put in half precision", hint="leave --precision out")
    converted = gs.import_onnx(convert_float_to_float16(_cut_out(graph, network, label), keep_io_types=True))

    beyond = {name: tensor for name, tensor in graph.tensors().items() if isinstance(tensor, gs.Variable)}
    for node in network:
        node.outputs = []
    border = {tensor.name for tensor in (*converted.inputs, *converted.outputs)}
    for node in converted.nodes:
        node.inputs = [beyond[each.name] if each.name in border else each for each in node.inputs]
        node.outputs = [beyond[each.name] if each.name in border else each for each in node.outputs]
    graph.nodes = [*converted.nodes, *(node for node in graph.nodes if node.outputs)]
    return export_like(source, graph.toposort())


def _fold_constant_nodes(graph: gs.Graph) -> None:
    """As weights, a Resize's scales stay float32. As nodes, they would be converted and cast back."""
    for node in graph.nodes:
        if node.op == "Constant" and isinstance(value := node.attrs.get("value"), gs.Constant):
            node.outputs[0].to_constant(value.values)
            node.outputs = []


def _network(graph: gs.Graph, learned: set[str]) -> list[gs.Node]:
    """The learned layers and what feeds them, except arithmetic on sizes, which fp16 cannot hold."""
    from_sizes: set[str] = set()
    from_image = {tensor.name for tensor in graph.inputs}
    for node in graph.nodes:
        inputs, outputs = ({tensor.name for tensor in side} for side in (node.inputs, node.outputs))
        if inputs & from_image and node.op not in ("Shape", "Size"):
            from_image |= outputs
        elif inputs & from_sizes or inputs & from_image:
            from_sizes |= outputs
    needed, network = set(learned), []
    for node in reversed(graph.nodes):
        if any(tensor.name in needed and tensor.name not in from_sizes for tensor in node.outputs):
            needed |= {tensor.name for tensor in node.inputs}
            network.append(node)
    return network[::-1]


def _cut_out(graph: gs.Graph, network: list[gs.Node], label: str) -> onnx.ModelProto:
    copies: dict[str, gs.Constant] = {}  # the rest of the graph may use the same constant
    for node in network:
        for index, tensor in enumerate(node.inputs):
            if isinstance(tensor, gs.Constant) and tensor.dtype == np.float32:
                # The converter clamps, which suits a mask but would change a layer.
                if node.op in WEIGHTED and np.abs(tensor.values).max(initial=0) > LARGEST_HALF:
                    raise InputError(
                        f"'{tensor.name}' in '{label}' has values beyond {LARGEST_HALF:.0f}, fp16's largest",
                        hint="leave --precision out",
                    )
                name = f"{tensor.name}/{'scales' if node.op == 'Resize' else 'half'}"
                node.inputs[index] = copies.setdefault(name, gs.Constant(name, tensor.values))
    inside = {id(node) for node in network}
    made = {tensor.name: tensor for node in network for tensor in node.outputs}
    used = {
        tensor.name: tensor for node in network for tensor in node.inputs if isinstance(tensor, gs.Variable)
    }
    inputs = [tensor for name, tensor in used.items() if name and name not in made]
    outputs = [
        tensor
        for tensor in made.values()
        if tensor in graph.outputs or any(id(user) not in inside for user in tensor.outputs)
    ]
    if unknown := [tensor.name for tensor in (*inputs, *outputs) if tensor.dtype is None]:
        raise InputError(
            f"cannot tell the type of '{unknown[0]}' in '{label}'",
            hint="leave --precision out, or convert the model in its framework",
        )
    part = gs.Graph(network, inputs, outputs, opset=graph.opset, import_domains=graph.import_domains)
    model: onnx.ModelProto = gs.export_onnx(part)
    return model
