"""Appending post-processing to a model."""

from dataclasses import dataclass

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from deploytool.graph.builder import LOWEST_OPSET, Builder, Value
from deploytool.graph.opset import opset_of, with_opset
from deploytool.graph.select import HeadFacts
from deploytool.graph.surgery import export_like
from deploytool.graph.targets import efficientnms, onnxruntime, plugin, portable, tensorrt
from deploytool.spec.contract import METADATA_KEY, Contract
from deploytool.spec.head import Head
from deploytool.spec.suppression import Suppression
from deploytool.spec.targets import Target, require_expressible
from deploytool.spec.tensors import OUTPUT_NAMES

TARGETS = {
    "onnxruntime": onnxruntime.lower,
    "tensorrt": tensorrt.lower,
    "efficientnms": efficientnms.lower,
    "portable": portable.lower,
    "plugin": plugin.lower,
}


@dataclass(frozen=True)
class Spliced:
    model: onnx.ModelProto
    head: Head
    spec: Suppression
    head_tensor: str  # the float32 tensor that the new nodes start from


def splice(
    source: onnx.ModelProto, output: str, facts: HeadFacts, target: Target, spec: Suppression
) -> Spliced:
    """Replaces the model's outputs by the detections in `output`. The source is left as it is."""
    require_expressible(target, spec)
    graph = gs.import_onnx(with_opset(source, max(opset_of(source), LOWEST_OPSET)))
    builder = Builder(graph)
    tensor = next(each for each in graph.outputs if each.name == output)
    _free_output_names(builder)

    raw = Value(builder, tensor, np.dtype(tensor.dtype)).cast(np.float32)
    results = TARGETS[target](raw, facts, spec)
    batch, rows = _batch_size(graph), spec.max_det
    shapes = [[batch, 1], [batch, rows, 4], [batch, rows], [batch, rows]]
    for result, name, shape in zip(results, OUTPUT_NAMES, shapes, strict=True):
        result.tensor.name, result.tensor.dtype, result.tensor.shape = name, result.dtype, shape
    graph.outputs = [result.tensor for result in results]

    return Spliced(export_like(source, graph), facts.head, spec, raw.tensor.name)


def postprocessing_alone(facts: HeadFacts, target: Target, spec: Suppression, opset: int) -> Spliced:
    """A model that takes the raw head as its input, `head`."""
    shape: list[int | str] = ["batch", facts.anchors or "anchors"]
    shape.insert(facts.head.channel_axis, facts.head.channels)
    raw = onnx.helper.make_tensor_value_info("head", onnx.TensorProto.FLOAT, shape)
    empty = onnx.helper.make_model_gen_version(
        onnx.helper.make_graph([], "postprocessing", [raw], [raw]),
        opset_imports=[onnx.helper.make_opsetid("", opset)],
    )
    return splice(empty, "head", facts, target, spec)


def embed_contract(model: onnx.ModelProto, contract: Contract) -> None:
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    onnx.helper.set_model_props(model, metadata | {METADATA_KEY: contract.model_dump_json()})


def _free_output_names(builder: Builder) -> None:
    for graph in (builder.graph, *builder.graph.subgraphs(recursive=True)):
        for name, tensor in graph.tensors().items():
            if name in OUTPUT_NAMES:
                tensor.name = builder.fresh_name(name)


def _batch_size(graph: gs.Graph) -> int | str:
    shape = graph.inputs[0].shape
    return shape[0] if shape and shape[0] and shape[0] != -1 else "batch"
