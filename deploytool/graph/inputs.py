"""A model's inputs, and doing the arithmetic of preprocessing in its graph."""

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from deploytool.boxes.companions import COMPANIONS, companion
from deploytool.graph.builder import Builder, Value
from deploytool.graph.strip import MOVED_ASIDE
from deploytool.graph.surgery import export_like
from deploytool.spec.preprocess import ChannelOrder, Preprocess
from deploytool.spec.tensors import TO_CHANNELS_LAST


def image_of(graph: gs.Graph) -> gs.Variable:
    return next((each for each in graph.inputs if each.name not in COMPANIONS), graph.inputs[0])


def embed_preprocessing(
    source: onnx.ModelProto, preprocess: Preprocess, given: ChannelOrder
) -> onnx.ModelProto:
    """The model with resized pixels, uint8 [B,H,W,3], as its only input, under the image's name."""
    graph = gs.import_onnx(source)
    builder, image, old_nodes = Builder(graph), image_of(graph), len(graph.nodes)
    name, image.name = image.name, MOVED_ASIDE + image.name
    shape = [(image.shape or ["batch", 3, "height", "width"])[axis] for axis in TO_CHANNELS_LAST]
    shape[3] = 3
    pixels = Value(builder, gs.Variable(name, np.dtype(np.uint8), shape), np.dtype(np.uint8))

    # TensorRT takes uint8 only straight into a Cast.
    planes = pixels.cast(np.float32).transpose(0, 3, 1, 2)
    sizes = planes.shape()
    if given != preprocess.channels:
        planes = planes.pick([2, 1, 0], axis=1)
    if any(preprocess.mean):
        planes = planes - builder.constant(np.reshape(preprocess.mean, (3, 1, 1)), np.float32)
    if set(preprocess.std) != {1}:
        planes = planes / builder.constant(np.reshape(preprocess.std, (3, 1, 1)), np.float32)
    for tensor in graph.inputs:
        value = planes if tensor is image else companion(tensor.name, tensor.shape or (), sizes, builder)
        cast = value.apply("Cast", to=onnx.helper.np_dtype_to_tensor_dtype(np.dtype(tensor.dtype)))
        cast.tensor.inputs[0].outputs = [tensor]
    graph.inputs = [pixels.tensor]
    graph.nodes = [*graph.nodes[old_nodes:], *graph.nodes[:old_nodes]]
    return export_like(source, graph)
