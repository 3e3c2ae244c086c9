"""Keeping a large model's weights in a file while its graph is copied and rewritten."""

import ctypes
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from copy import copy
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, BinaryIO

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import external_data_helper

from deploytool.errors import InputError

LARGE_MODEL_BYTES = 50_000_000
SMALLEST_MOVED_BYTES = 65_536  # shapes, scales and thresholds stay where the graph's readers look for them
ALIGNMENT = 4096  # ONNX Runtime maps the file
FILE = "weights"
TYPES: dict[int, str] = {
    onnx.TensorProto.FLOAT: "<f4",
    onnx.TensorProto.FLOAT16: "<f2",
    onnx.TensorProto.INT8: "i1",
    onnx.TensorProto.UINT8: "u1",
}
GRAPH_FIELD = onnx.ModelProto.GRAPH_FIELD_NUMBER << 3 | 2  # its key in protobuf's encoding

# Where the models that refer to that file find it.
folder: ContextVar[Path | None] = ContextVar("folder", default=None)


@contextmanager
def weights_folder() -> Iterator[None]:
    with TemporaryDirectory(prefix="deploytool-") as name:
        token = folder.set(Path(name))
        try:
            yield
        finally:
            folder.reset(token)


def give_memory_back() -> None:
    """glibc keeps what an earlier session freed, in pieces that the next one cannot all use."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def is_large(model: onnx.ModelProto) -> bool:
    return sum(each.ByteSize() for each in model.graph.initializer) > LARGE_MODEL_BYTES


def moved_out(model: onnx.ModelProto) -> onnx.ModelProto:
    """A light copy. The model itself is spoilt, and its memory is free once it is dropped."""
    try:
        with _file().open("wb") as file:
            for tensor in model.graph.initializer:
                if tensor.data_type in TYPES and len(content := tensor.raw_data) >= SMALLEST_MOVED_BYTES:
                    offset = file.seek(-(-file.tell() // ALIGNMENT) * ALIGNMENT)
                    external_data_helper.set_external_data(tensor, FILE, offset, file.write(content))
                    tensor.ClearField("raw_data")
    except OSError as error:
        raise InputError(
            f"cannot write '{_file()}': {error.strerror}", hint="TMPDIR with room for the weights"
        ) from error
    return onnx.load_model_from_string(model.SerializeToString())


def stored(model: onnx.ModelProto) -> dict[str, NDArray[Any]]:
    """Those that were moved out, read only when they are used."""
    return {
        tensor.name: np.memmap(_file(), TYPES[tensor.data_type], "r", _place(tensor)[0], tuple(tensor.dims))
        for tensor in model.graph.initializer
        if external_data_helper.uses_external_data(tensor)
    }


def write_whole(model: onnx.ModelProto, file: BinaryIO) -> None:
    """With its weights back in, one at a time. The model is spoilt."""
    if folder.get() is None:
        file.write(model.SerializeToString(deterministic=True))
        return
    graph = model.graph
    outside = [copy(each) for each in graph.initializer if each.external_data]
    for index in reversed([index for index, each in enumerate(graph.initializer) if each.external_data]):
        del graph.initializer[index]
    external_data_helper.load_external_data_for_model(model, str(folder.get()))  # those in bodies
    start = graph.SerializeToString(deterministic=True)
    model.ClearField("graph")
    length = len(start) + sum(len(_as_initializer(each)) for each in outside)
    file.write(model.SerializeToString(deterministic=True) + bytes([GRAPH_FIELD]) + _varint(length) + start)
    for tensor in outside:
        file.write(_as_initializer(tensor))


def _file() -> Path:
    return Path(folder.get() or "") / FILE


def _place(tensor: onnx.TensorProto) -> tuple[int, int]:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    return int(entries.get("offset", 0)), int(entries["length"])


def _as_initializer(tensor: onnx.TensorProto) -> bytes:
    """Fields of a graph can be written one after the other."""
    offset, length = _place(tensor)
    content = np.fromfile(_file(), np.uint8, length, offset=offset).tobytes()
    whole = onnx.TensorProto(name=tensor.name, dims=tensor.dims, data_type=tensor.data_type, raw_data=content)
    return bytes(onnx.GraphProto(initializer=[whole]).SerializeToString())


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)
