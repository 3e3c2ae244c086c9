"""Parts of a model, copied straight from its protobuf. This is much faster than rewriting the graph."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx

from deploytool.graph.load import describe, inputs_of
from deploytool.graph.order import names_read, with_bodies
from deploytool.graph.shapes import with_shapes

MOST_OUTLINED_VALUES = 256


def outline(source: onnx.ModelProto, dims: Sequence[int] = ()) -> onnx.ModelProto:
    """Returns the model without the values of its weights, and with the shapes that can be inferred.

    The free sizes of its image are taken from `dims`. Without them, only a free batch is set, to 1.
    """
    graph = source.graph
    model = _like(source, graph.node, graph.input, graph.output)
    model.graph.value_info.extend(graph.value_info)
    for tensor in graph.initializer:
        if len(tensor.dims) > 1 and math.prod(tensor.dims) > MOST_OUTLINED_VALUES:
            model.graph.initializer.add(name=tensor.name, data_type=tensor.data_type, dims=tensor.dims)
        else:
            model.graph.initializer.append(tensor)
    images = {tensor.name for tensor in inputs_of(source) if len(tensor.shape) == 4}
    for image in (value for value in model.graph.input if value.name in images):
        for dim, size in zip(image.type.tensor_type.shape.dim, dims or [1], strict=False):
            dim.dim_value = dim.dim_value if dim.dim_value > 0 else size
    return with_shapes(model)


def most_values(source: onnx.ModelProto, dims: Sequence[int]) -> int:
    """Returns the size of the largest tensor that the model computes, of those that can be inferred."""
    graphs = with_bodies(outline(source, dims).graph)
    tensors = (tensor for graph in graphs for tensor in describe([*graph.value_info, *graph.output]))
    return max(
        (math.prod(size for size in tensor.shape if isinstance(size, int)) for tensor in tensors), default=0
    )


def sliced(
    source: onnx.ModelProto,
    outputs: Sequence[onnx.ValueInfoProto],
    starts: Sequence[onnx.ValueInfoProto] = (),
) -> onnx.ModelProto:
    """Returns the part that computes the outputs from the model's inputs and from the tensors in `starts`."""
    graph, given = source.graph, {value.name for value in starts}
    nodes = list(graph.node)
    producers = {name: index for index, node in enumerate(nodes) for name in node.output if name}
    needed: set[str] = set()
    kept: set[int] = set()
    pending = [value.name for value in outputs]
    while pending:
        name = pending.pop()
        needed.add(name)
        if name not in given and name in producers and producers[name] not in kept:
            kept.add(producers[name])
            pending.extend(names_read(nodes[producers[name]]))
    fed = {tensor.name for tensor in inputs_of(source)}
    inputs = [value for value in graph.input if value.name in fed or value.name in needed]
    model = _like(source, (nodes[index] for index in sorted(kept)), [*inputs, *starts], outputs)
    model.graph.initializer.extend(tensor for tensor in graph.initializer if tensor.name in needed)
    inner = needed - given
    model.graph.value_info.extend(value for value in graph.value_info if value.name in inner)
    model.graph.sparse_initializer.extend(
        tensor for tensor in graph.sparse_initializer if tensor.values.name in needed
    )
    # A node that is kept for another of its outputs must not also write a tensor that is now an input.
    for node in model.graph.node:
        if not given.isdisjoint(node.output):
            node.output[:] = [f"{name}/unused" if name in given else name for name in node.output]
    return model


def declared(name: str, dtype: np.dtype[Any]) -> onnx.ValueInfoProto:
    """Returns the declaration of a tensor of any shape."""
    return onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(dtype), None)


def _like(
    source: onnx.ModelProto,
    nodes: Iterable[onnx.NodeProto],
    inputs: Iterable[onnx.ValueInfoProto],
    outputs: Iterable[onnx.ValueInfoProto],
) -> onnx.ModelProto:
    model = onnx.ModelProto(
        ir_version=source.ir_version,
        opset_import=source.opset_import,
        functions=source.functions,
        metadata_props=source.metadata_props,
    )
    model.graph.name = source.graph.name
    model.graph.node.extend(nodes)
    model.graph.input.extend(inputs)
    model.graph.output.extend(outputs)
    return model
