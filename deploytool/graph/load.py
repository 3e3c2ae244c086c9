"""Reading ONNX files."""

from collections.abc import Iterable
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError
from onnx import external_data_helper

from deploytool.errors import InputError, gist
from deploytool.files import read_bytes
from deploytool.graph.opset import opset_of
from deploytool.spec.tensors import TensorInfo


def load_onnx(path: Path) -> tuple[onnx.ModelProto, tuple[Path, ...]]:
    """The model with its external data read in, and every file that it came from."""
    try:
        model = onnx.load_model_from_string(read_bytes(path))
    except DecodeError:
        model = onnx.ModelProto()
    # A file cut between two fields still parses, and then lacks the opset, which follows the graph.
    if not model.graph.output or not opset_of(model):
        raise InputError(
            f"'{path}' is cut short, or is not an ONNX model", hint="export or download it again"
        )
    locations = {
        entry.value
        for tensor in model.graph.initializer
        for entry in tensor.external_data
        if entry.key == "location"
    }
    try:
        external_data_helper.load_external_data_for_model(model, str(path.parent))
    except (OSError, ValueError, RuntimeError, onnx.checker.ValidationError) as error:
        raise InputError(
            f"cannot read the external data of '{path}'",
            gist(error),
            hint="put the whole data file beside the model, under the name it was saved with",
        ) from error
    return model, (path, *(path.parent / location for location in sorted(locations)))


def inputs_of(model: onnx.ModelProto) -> tuple[TensorInfo, ...]:
    """Without the weights that old exporters list as inputs."""
    weights = {tensor.name for tensor in model.graph.initializer}
    return describe(value for value in model.graph.input if value.name not in weights)


def describe(values: Iterable[onnx.ValueInfoProto]) -> tuple[TensorInfo, ...]:
    return tuple(
        TensorInfo(
            value.name,
            _type_name(value.type.tensor_type.elem_type),
            tuple(
                dim.dim_value if dim.dim_value > 0 else dim.dim_param or "?"
                for dim in value.type.tensor_type.shape.dim
            ),
        )
        for value in values
    )


def _type_name(code: int) -> str:
    known = code in onnx.helper.get_all_tensor_dtypes()
    return onnx.helper.tensor_dtype_to_np_dtype(code).name if known else "unknown"
