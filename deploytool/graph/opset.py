"""Changing a model's opset without changing what it computes."""

import onnx
from onnx import version_converter

from deploytool.errors import InputError, gist


def opset_of(model: onnx.ModelProto) -> int:
    return next((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), 0)


def with_opset(model: onnx.ModelProto, opset: int) -> onnx.ModelProto:
    if opset_of(model) == opset:
        return model
    try:
        converted = version_converter.convert_version(model, opset)
    except (RuntimeError, version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
        raise InputError(
            f"cannot convert the model from opset {opset_of(model)} to {opset}",
            gist(error),
            hint=f"export it from its framework with opset {opset}",
        ) from error
    needed = onnx.helper.find_min_ir_version_for(list(converted.opset_import), ignore_unknown=True)
    converted.ir_version = max(converted.ir_version, needed)
    return converted
