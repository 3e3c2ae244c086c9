"""The types and shapes of a graph's inner tensors, which exporters seldom declare."""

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
