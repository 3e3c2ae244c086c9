"""The types and shapes of a graph's tensors, which exporters often leave open."""

from collections.abc import Mapping, Sequence

import onnx
from google.protobuf.message import EncodeError

from deploytool.graph.order import in_order


def with_shapes(model: onnx.ModelProto) -> onnx.ModelProto:
    """In order, and declaring what can be inferred, unless it is too large or malformed for that."""
    model = in_order(model)
    try:
        inferred = onnx.shape_inference.infer_shapes(model, data_prop=True)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, EncodeError, ValueError):
        return model
    return inferred if inferred.graph.output else model


def fix_axes(model: onnx.ModelProto, sizes: Mapping[str, Sequence[int | None]]) -> None:
    """Declares these sizes for the named inputs and outputs, in place. None leaves an axis as it is."""
    for value in (*model.graph.input, *model.graph.output):
        for dim, size in zip(value.type.tensor_type.shape.dim, sizes.get(value.name, ()), strict=False):
            if size is not None:
                dim.dim_value = size
