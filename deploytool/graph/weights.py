"""Keeping a large model's weights in a file while its graph is copied and rewritten."""

import ctypes
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, BinaryIO

import numpy as np
import onnx
from numpy.typing import NDArray

from deploytool.errors import InputError
from deploytool.graph.external import SMALLEST_OUTSIDE_BYTES, Place, place_of, point

LARGE_MODEL_BYTES = 50_000_000
ALIGNMENT = 4096  # ONNX Runtime maps the file
FILE = "weights"
TYPES: dict[int, str] = {
    onnx.TensorProto.FLOAT: "<f4",
    onnx.TensorProto.FLOAT16: "<f2",
    onnx.TensorProto.INT8: "i1",
    onnx.TensorProto.UINT8: "u1",
}

# Set while a large model is being exported.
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
    return any(each.external_data for each in model.graph.initializer) or model.ByteSize() > LARGE_MODEL_BYTES


def moved_out(model: onnx.ModelProto) -> onnx.ModelProto:
    """A light copy. The model itself is spoilt, and its memory is free once it is dropped."""
    path = Path(folder.get() or "").resolve() / FILE
    try:
        with path.open("wb") as file:
            for tensor in model.graph.initializer:
                if tensor.data_type in TYPES and len(content := tensor.raw_data) >= SMALLEST_OUTSIDE_BYTES:
                    point(tensor, Place(path, append_aligned(file, content), len(content)))
    except OSError as error:
        raise InputError(
            f"cannot write '{path}': {error.strerror}", hint="TMPDIR with room for the weights"
        ) from error
    return onnx.load_model_from_string(model.SerializeToString())


def append_aligned(file: BinaryIO, content: bytes) -> int:
    """Gives its offset."""
    offset = file.seek(-(-file.tell() // ALIGNMENT) * ALIGNMENT)
    file.write(content)
    return offset


def stored(model: onnx.ModelProto) -> dict[str, NDArray[Any]]:
    """Those that are in a file, read only when they are used."""
    return {
        tensor.name: np.memmap(place.file, TYPES[tensor.data_type], "r", place.offset, tuple(tensor.dims))
        for tensor in model.graph.initializer
        if tensor.external_data and tensor.data_type in TYPES
        for place in [place_of(tensor)]
    }
