"""Writing a model whose weights may be in other files, one tensor at a time."""

import hashlib
from copy import copy
from pathlib import Path
from typing import BinaryIO

import onnx

from deploytool.drafts import Drafts
from deploytool.graph.external import Place, fits_one_file, outside, place_of, point, take_in
from deploytool.graph.weights import append_aligned

GRAPH_FIELD = onnx.ModelProto.GRAPH_FIELD_NUMBER << 3 | 2  # its key in protobuf's encoding


def save_onnx(model: onnx.ModelProto, path: Path, drafts: Drafts) -> Path | None:
    """Gives the data file, if the model needs one. The model is spoilt."""
    data = None if fits_one_file(model) or not outside(model) else _save_data(model, path, drafts)
    with drafts.open(path) as file:
        if data or not outside(model):
            file.write(model.SerializeToString(deterministic=True))
        else:
            _write_whole(model, file)
    return data


def _save_data(model: onnx.ModelProto, path: Path, drafts: Drafts) -> Path:
    """Its name follows its content, so it never replaces the data of an earlier model."""
    tensors, digest = outside(model), hashlib.sha256()
    places = list(dict.fromkeys(map(place_of, tensors)))
    for place in places:
        digest.update(place.length.to_bytes(8, "little"))
        digest.update(place.read())
    data = path.resolve().with_name(
        f"{path.stem.encode(errors='ignore').decode()}.{digest.hexdigest()[:16]}.data"
    )
    with drafts.open(data) as file:
        offsets = {place: append_aligned(file, place.read()) for place in places}
    for tensor in tensors:
        place = place_of(tensor)
        point(tensor, Place(Path(data.name), offsets[place], place.length))
    return data


def _write_whole(model: onnx.ModelProto, file: BinaryIO) -> None:
    graph = model.graph
    weights = [copy(each) for each in graph.initializer if each.external_data]
    for index in reversed([index for index, each in enumerate(graph.initializer) if each.external_data]):
        del graph.initializer[index]
    for tensor in outside(model):  # those in bodies
        take_in(tensor)
    start = graph.SerializeToString(deterministic=True)
    model.ClearField("graph")
    length = len(start) + sum(len(_as_initializer(each)) for each in weights)
    file.write(model.SerializeToString(deterministic=True) + bytes([GRAPH_FIELD]) + _varint(length) + start)
    for tensor in weights:
        file.write(_as_initializer(tensor))


def _as_initializer(tensor: onnx.TensorProto) -> bytes:
    """Fields of a graph can be written one after the other."""
    content = place_of(tensor).read()
    whole = onnx.TensorProto(name=tensor.name, dims=tensor.dims, data_type=tensor.data_type, raw_data=content)
    return bytes(onnx.GraphProto(initializer=[whole]).SerializeToString())


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)
