"""Taking deploytool's own post-processing off a model again."""

import onnx
import onnx_graphsurgeon as gs

from deploytool.graph.builder import DOMAIN
from deploytool.graph.surgery import export_like
from deploytool.spec.contract import METADATA_KEY


def without_postprocessing(source: onnx.ModelProto) -> onnx.ModelProto | None:
    """The network, with its head as the only output. None if another tool has rewritten the graph."""
    graph = gs.import_onnx(onnx.shape_inference.infer_shapes(source))
    ours = [node for node in graph.nodes if node.name.startswith(f"{DOMAIN}/")]
    made = {tensor.name for node in ours for tensor in node.outputs}
    heads = {
        tensor.name: tensor
        for node in ours
        for tensor in node.inputs
        if tensor.name not in made and not isinstance(tensor, gs.Constant)
    }
    if len(heads) != 1 or not made.issuperset(tensor.name for tensor in graph.outputs):
        return None
    graph.outputs = list(heads.values())
    if graph.outputs[0].dtype is None:
        return None
    model = export_like(source, graph)
    if any(node.name.startswith(f"{DOMAIN}/") for node in model.graph.node):
        return None
    onnx.helper.set_model_props(
        model, {entry.key: entry.value for entry in source.metadata_props if entry.key != METADATA_KEY}
    )
    return model


def postprocessing_of(source: onnx.ModelProto, head: onnx.ValueInfoProto) -> onnx.ModelProto:
    """The other half: a model that takes the head, of any size, as its input."""
    graph = gs.import_onnx(source)
    for tensor in graph.tensors().values():
        if isinstance(tensor, gs.Variable):
            tensor.shape = None
    start = graph.tensors()[head.name]
    start.dtype = onnx.helper.tensor_dtype_to_np_dtype(head.type.tensor_type.elem_type)
    start.inputs.clear()
    graph.inputs = [start]
    return export_like(source, graph)
