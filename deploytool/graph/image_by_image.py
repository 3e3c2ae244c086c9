"""Running a batch through the first layers one image at a time, which takes a fraction of the memory.

Only operators that cannot mix or lose images are moved, so whatever can fail in a batch still gets it whole.
"""

from collections.abc import Container, Mapping, Sequence

import numpy as np
import onnx
from onnx.helper import make_node

from deploytool.graph.builder import DOMAIN
from deploytool.graph.load import describe
from deploytool.graph.order import in_order, names_read
from deploytool.graph.slicing import declared, outline, sliced
from deploytool.graph.sparse.tracing import ELEMENTWISE
from deploytool.spec.tensors import TensorInfo

# These work on each image of their first input, if all their other inputs are constant.
LAYERS = {
    *("AveragePool", "BatchNormalization", "Conv", "ConvTranspose", "GlobalAveragePool", "MaxPool"),
    *("Cast", "DequantizeLinear", "Identity", "QuantizeLinear"),
}
PREFIX = f"{DOMAIN}/image_by_image/"


def image_by_image(source: onnx.ModelProto, image: str, dims: Sequence[int]) -> onnx.ModelProto:
    """Returns the model with its first layers in a `Scan` over the batch, for images of this shape."""
    source = in_order(source)
    graph = outline(source, [1, *dims[1:]]).graph
    tensors = {tensor.name: tensor for tensor in describe([*graph.input, *graph.value_info])}
    moved = _first_layers(source, image, tensors)
    read = {name for node in source.graph.node if moved.isdisjoint(node.output) for name in names_read(node)}
    maps = [tensors[name] for name in sorted(moved & read)]
    if not maps:
        return source
    border = [declared(tensor.name, np.dtype(tensor.dtype)) for tensor in maps]

    body = sliced(source, border).graph
    del body.input[:], body.value_info[:]
    body.input.append(declared(image, np.dtype(tensors[image].dtype)))
    model = sliced(source, source.graph.output, border)
    del model.graph.input[-len(border) :]

    def reshaped(name: str, result: str, shape: Sequence[int | str]) -> onnx.NodeProto:
        model.graph.initializer.append(
            onnx.numpy_helper.from_array(np.array(shape, np.int64), f"{result}/shape")
        )
        return make_node("Reshape", [name, f"{result}/shape"], [result])

    stacks = [f"{PREFIX}stacked/{tensor.name}" for tensor in maps]
    body = onnx.compose.add_prefix_graph(body, f"{PREFIX}one/")
    scan = [
        reshaped(image, f"{PREFIX}images", [-1, *tensors[image].shape]),
        make_node("Scan", [f"{PREFIX}images"], stacks, body=body, num_scan_inputs=1),
        *(
            reshaped(stack, tensor.name, [-1, *tensor.shape[1:]])
            for stack, tensor in zip(stacks, maps, strict=True)
        ),
    ]
    model.graph.node.extend(scan)
    return in_order(model)


def _first_layers(model: onnx.ModelProto, image: str, tensors: Mapping[str, TensorInfo]) -> set[str]:
    """Returns the feature maps that can be computed for each image by itself."""
    graph = model.graph
    values = {tensor.name: tensor for tensor in graph.initializer}
    values |= {node.output[0]: node.attribute[0].t for node in graph.node if node.op_type == "Constant"}
    constants, maps = {"", *values}, {image}
    # A batch size that is annotated in the file can make a runtime fail, so those tensors stay.
    annotated = {tensor.name for tensor in describe(graph.value_info) if tensor.shape[:1] == (1,)}
    for node in graph.node:
        if node.domain or not (inputs := set(names_read(node))):
            continue
        if inputs <= constants:
            constants.update(node.output)
        elif inputs - constants <= maps and _keeps_images_apart(node, constants, values):
            shapes = [tensors[name].shape if name in tensors else () for name in node.output]
            known = all(len(shape) == 4 and shape[0] == 1 and str not in map(type, shape) for shape in shapes)
            maps.update(node.output if known and annotated.isdisjoint(node.output) else ())
    return maps - {image}


def _keeps_images_apart(
    node: onnx.NodeProto, constants: Container[str], values: Mapping[str, onnx.TensorProto]
) -> bool:
    """Of a node that reads only constants and feature maps."""
    attributes = {attribute.name: attribute for attribute in node.attribute}
    across_the_batch = "axis" not in attributes or attributes["axis"].i % 4 == 0
    if node.op_type == "Concat":
        return not across_the_batch and not any(name in constants for name in node.input)
    if node.op_type in ELEMENTWISE:
        return True
    if not all(name in constants for name in node.input[1:]):
        return False
    match node.op_type, list(node.input[3:]):
        case "Split", _:
            return not across_the_batch
        case "Transpose", _:
            return "perm" in attributes and attributes["perm"].ints[0] == 0
        case "Resize", sizes:
            return not any(sizes)
        case "Slice", [axes, *_] if axes in values and values[axes].dims:
            return bool((onnx.numpy_helper.to_array(values[axes]) % 4).all())
    return node.op_type in LAYERS and len(node.output) == 1
