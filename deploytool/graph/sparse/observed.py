"""What one run shows of a graph: the shapes of its tensors, and the values that no pixel changes."""

from collections.abc import Container, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from numpy.typing import NDArray

from deploytool.graph.builder import Builder, Value
from deploytool.graph.surgery import export_like

SHAPE_OF = "shape of "
MAKE_SEQUENCES = {"SequenceConstruct", "SequenceErase", "SequenceInsert", "SplitToSequence"}
# The operators whose output's size is set by the values of their inputs, from this one on.
SIZED_BY = {
    **dict.fromkeys(("ConstantOfShape", "NonMaxSuppression", "NonZero", "Range", "Unique"), 0),
    **dict.fromkeys(
        ("Compress", "Expand", "OneHot", "Pad", "Reshape", "Resize", "Slice", "Split", "Tile", "TopK"), 1
    ),
}


class UnprovenError(Exception):
    """Why a head stays dense."""


@dataclass(frozen=True)
class Observed:
    results: Mapping[str, NDArray[Any]]  # of the model from `observing`, and any weights that lie in a file

    def varies(self, tensor: gs.Tensor) -> bool:
        return SHAPE_OF + tensor.name in self.results

    def shape(self, tensor: gs.Tensor) -> tuple[int, ...]:
        if not self.varies(tensor):
            raise UnprovenError(f"'{tensor.name}' does not come from the image")
        return tuple(self.results[SHAPE_OF + tensor.name].tolist())

    def value(self, tensor: gs.Tensor) -> NDArray[Any]:
        if isinstance(tensor, gs.Constant) and tensor.name not in self.results:
            return np.asarray(tensor.values)
        if tensor.name not in self.results:
            raise UnprovenError(f"'{tensor.name}' changes with the image or the batch")
        return self.results[tensor.name]


def observing(source: onnx.ModelProto) -> onnx.ModelProto:
    """The model with those as its outputs."""
    graph = gs.import_onnx(source)
    builder, varying = Builder(graph), _varying(graph)
    by_batch = _set_by_the_batch(graph, varying)
    users = [node for node in graph.nodes if any(each.name in varying for each in node.outputs)]
    fixed = {
        each.name: each for node in users for each in node.inputs if each.inputs and each.name not in varying
    }
    values = [tensor for name, tensor in fixed.items() if name not in by_batch]
    for tensor in values:
        tensor.dtype = np.dtype(np.float32)
    shapes = []
    for name, tensor in varying.items():
        if not any(node.op in MAKE_SEQUENCES for node in tensor.inputs):
            shapes.append(Value(builder, tensor, np.dtype(np.float32)).shape().tensor)
            shapes[-1].name, shapes[-1].dtype = SHAPE_OF + name, np.dtype(np.int64)
    graph.outputs = [*shapes, *values]
    model = export_like(source, graph)
    for output in model.graph.output[len(shapes) :]:
        output.ClearField("type")  # the runtime works it out
    return model


def _varying(graph: gs.Graph) -> dict[str, gs.Tensor]:
    """The tensors that pixels can change. A size is one only where the data set it."""
    varying, resized = {each.name: each for each in graph.inputs}, set[str]()
    for node in graph.nodes:
        names, unknown = (
            [each.name for each in node.inputs],
            any(node.subgraphs()) or node.op.startswith("Random"),
        )
        sized = node.op in SIZED_BY and any(name in varying for name in names[SIZED_BY[node.op] :])
        if unknown or sized or not resized.isdisjoint(names):
            resized.update(each.name for each in node.outputs if each.name)
        sources = resized if node.op in ("Shape", "Size") else varying
        if unknown or any(name in sources for name in names):
            varying |= {each.name: each for each in node.outputs if each.name}
    return varying


def _set_by_the_batch(graph: gs.Graph, varying: Container[str]) -> set[str]:
    """What is worked out from a free batch size, of which one run shows only one."""
    found: set[str] = set()
    if all(each.shape and isinstance(each.shape[0], int) for each in graph.inputs):
        return found
    for node in graph.nodes:
        reads_it = (
            node.op in ("Shape", "Size") and node.inputs[0].name in varying and node.attrs.get("start", 0) < 1
        )
        if reads_it or (any(each.name in found for each in node.inputs) and not _takes_later_sizes(node)):
            found.update(each.name for each in node.outputs if each.name)
    return found


def _takes_later_sizes(node: gs.Node) -> bool:
    if node.op not in ("Gather", "Slice") or [each.op for each in node.inputs[0].inputs] != ["Shape"]:
        return False
    places = node.inputs[1]
    if places.inputs and places.inputs[0].op == "Constant":
        places = places.inputs[0].attrs.get("value")
    return isinstance(places, gs.Constant) and bool(np.isin(places.values, (1, 2, 3, 4, -1, -2)).all())


def producer(tensor: gs.Tensor) -> gs.Node | None:
    return tensor.inputs[0] if tensor.inputs and not tensor.inputs[0].domain else None


def ancestry(tensors: list[gs.Tensor]) -> set[int]:
    """The ids of the nodes that they come from."""
    found: set[int] = set()
    pending = list(tensors)
    while pending:
        for node in pending.pop().inputs:
            if id(node) not in found:
                found.add(id(node))
                pending += node.inputs
                for body in node.subgraphs(recursive=True):
                    pending += [each for inner in body.nodes for each in inner.inputs]
    return found
