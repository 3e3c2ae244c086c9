"""Tensors whose values are in another file. In memory, each names that file by its whole path."""

import math
import os
import re
from collections.abc import Iterable, Iterator
from copy import deepcopy
from pathlib import Path
from typing import NamedTuple

import onnx

from deploytool.errors import InputError, from_storable, storable
from deploytool.files import real

ONE_FILE_BYTES = 2_000_000_000  # protobuf holds little more
SMALLEST_OUTSIDE_BYTES = 65_536  # shapes, scales and thresholds stay where the graph's readers look for them


class Place(NamedTuple):
    file: Path
    offset: int
    length: int

    def read(self) -> bytes:
        with self.file.open("rb") as file:
            file.seek(self.offset)
            return file.read(self.length)


def outside(model: onnx.ModelProto) -> list[onnx.TensorProto]:
    tensors = (
        *_of_graph(model.graph),
        *(tensor for each in model.functions for tensor in _of_nodes(each.node)),
    )
    return [each for each in tensors if each.data_location == onnx.TensorProto.EXTERNAL]


def place_of(tensor: onnx.TensorProto) -> Place:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    return Place(Path(from_storable(entries["location"])), int(entries["offset"]), int(entries["length"]))


def point(tensor: onnx.TensorProto, place: Place) -> None:
    tensor.ClearField("raw_data")
    tensor.ClearField("external_data")
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in zip(("location", "offset", "length"), place, strict=True):
        tensor.external_data.add(key=key, value=storable(str(value)))


def take_in(tensor: onnx.TensorProto) -> None:
    tensor.raw_data = place_of(tensor).read()
    tensor.ClearField("external_data")
    tensor.ClearField("data_location")


def fits_one_file(model: onnx.ModelProto) -> bool:
    return model.ByteSize() + sum(place_of(each).length for each in outside(model)) <= ONE_FILE_BYTES


def attach(model: onnx.ModelProto, path: Path) -> list[Path]:
    """Of a model that was just read from `path`. Gives its data files, which are read in if they fit."""
    tensors = outside(model)
    try:
        places = [_stated_place(each, path) for each in tensors]
        for tensor, place in zip(tensors, places, strict=True):
            point(tensor, place._replace(file=place.file.resolve()))
        whole = bool(tensors) and fits_one_file(model)
        for tensor, place in zip(tensors, places, strict=True):
            if whole or place.length < SMALLEST_OUTSIDE_BYTES:
                take_in(tensor)
    except (OSError, ValueError, KeyError) as error:
        raise InputError(
            f"cannot read the external data of '{path}'",
            str(error)[:400],
            hint="put the whole data file beside the model, under the name it was saved with",
        ) from error
    return sorted({place.file for place in places}, key=str)


def for_a_runtime(model: onnx.ModelProto) -> tuple[bytes, Path | None]:
    """With paths that start at the folder which is also given."""
    if not (tensors := outside(model)):
        return model.SerializeToString(), None
    folder, copy = (
        Path(os.path.commonpath([place_of(each).file.parent for each in tensors])),
        deepcopy(model),
    )
    for tensor in outside(copy):
        place = place_of(tensor)
        point(tensor, place._replace(file=place.file.relative_to(folder)))
    return copy.SerializeToString(), folder


def _stated_place(tensor: onnx.TensorProto, model: Path) -> Place:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    file = model.parent / location
    # A download cache links a model and its data to one other folder.
    homes = (model.parent.resolve(), model.resolve().parent)
    if Path(location).is_absolute() or not any(real(file).is_relative_to(each) for each in homes):
        raise ValueError(f"'{location}' is not within the model's folder")
    if not file.is_file():
        raise ValueError(f"there is no file '{file}'")
    offset, size = int(entries.get("offset", 0)), file.stat().st_size
    length = int(entries.get("length") or _bytes_of(tensor))
    if not 0 <= offset <= offset + length <= size:
        raise ValueError(f"'{file}' is cut short")
    return Place(file, offset, length)


def _bytes_of(tensor: onnx.TensorProto) -> int:
    narrow = re.search(r"(?:INT|FLOAT)([246])(?!\d)", onnx.TensorProto.DataType.Name(tensor.data_type))
    bits = int(narrow[1]) if narrow else 8 * onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
    return (math.prod(tensor.dims) * bits + 7) // 8


def _of_graph(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    yield from graph.initializer
    yield from _of_sparse(graph.sparse_initializer)
    yield from _of_nodes(graph.node)


def _of_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.TensorProto]:
    for attribute in (each for node in nodes for each in node.attribute):
        for field, value in attribute.ListFields():
            if field.name in ("t", "tensors"):
                yield from [value] if field.name == "t" else value
            elif field.name in ("sparse_tensor", "sparse_tensors"):
                yield from _of_sparse([value] if field.name == "sparse_tensor" else value)
            elif field.name in ("g", "graphs"):
                for graph in [value] if field.name == "g" else value:
                    yield from _of_graph(graph)


def _of_sparse(tensors: Iterable[onnx.SparseTensorProto]) -> Iterator[onnx.TensorProto]:
    return (part for each in tensors for part in (each.values, each.indices))
