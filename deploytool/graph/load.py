"""Reading ONNX files."""

import math
from collections.abc import Iterable
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from deploytool.errors import InputError
from deploytool.files import LARGEST_FILE_BYTES, read_bytes
from deploytool.graph.external import attach
from deploytool.graph.opset import opset_of
from deploytool.spec.tensors import TensorInfo

MOST_OUTPUT_VALUES = 2**30


def load_onnx(path: Path) -> tuple[onnx.ModelProto, tuple[Path, ...]]:
    """The model, and every file that it came from."""
    try:
        model = onnx.load_model_from_string(read_bytes(path, LARGEST_FILE_BYTES))
    except DecodeError:
        model = onnx.ModelProto()
    # A file cut between two fields still parses, and then lacks the opset, which follows the graph.
    if not model.graph.output or not opset_of(model):
        raise InputError(
            f"'{path}' is cut short, or is not an ONNX model", hint="export or download it again"
        )
    for output in describe(model.graph.output):
        if math.prod(size for size in output.shape if isinstance(size, int)) > MOST_OUTPUT_VALUES:
            raise InputError(
                f"the output {output} of '{path}' has over {MOST_OUTPUT_VALUES:,} values",
                hint="a smaller batch or image",
            )
    return model, (path, *attach(model, path))


def metadata_of(model: onnx.ModelProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in model.metadata_props}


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
