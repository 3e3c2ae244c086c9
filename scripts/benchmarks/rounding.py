"""Half precision as a GPU has it. ONNX Runtime's own fp16 keeps activations in float32."""

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from deploytool.graph.builder import Builder, Value
from deploytool.graph.surgery import export_like


def through_half(value: Value) -> Value:
    # The Reshape keeps ONNX Runtime from dropping the two casts.
    return value.cast(np.float16).reshape(value.shape()).cast(np.float32)


def rounded_to_half(source: onnx.ModelProto) -> onnx.ModelProto:
    """Every weight and every activation."""
    graph = gs.import_onnx(source)
    builder = Builder(graph)
    for tensor in graph.tensors().values():
        if isinstance(tensor, gs.Constant) and tensor.dtype == np.float32:
            tensor.values = tensor.values.astype(np.float16).astype(np.float32)
    for node in [node for node in graph.nodes if node.op in ("Conv", "Mul", "Add", "Sigmoid", "Pow")]:
        (output,), exact = node.outputs, gs.Variable(f"{node.outputs[0].name}/exact")
        node.outputs = [exact]
        through_half(Value(builder, exact, np.dtype(np.float32))).tensor.inputs[0].outputs = [output]
    return as_part_of_the_network(source, graph)


def as_part_of_the_network(source: onnx.ModelProto, graph: gs.Graph) -> onnx.ModelProto:
    """The builder's names would mark the new nodes as post-processing."""
    for part in (*graph.nodes, *graph.tensors().values()):
        part.name = part.name.replace("deploytool/", "network/")
    return export_like(source, graph.toposort())
