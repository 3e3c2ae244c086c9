"""What one run shows of a graph: the shapes of its tensors, and the values that no pixel changes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from numpy.typing import NDArray

from deploytool.graph.builder import Builder, Value
from deploytool.graph.surgery import export_like

SHAPE_OF = "shape of "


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
            raise UnprovenError(f"'{tensor.name}' changes with the image")
        return self.results[tensor.name]


def observing(source: onnx.ModelProto) -> onnx.ModelProto:
    """The model with those as its outputs."""
    graph = gs.import_onnx(source)
    builder, varying = Builder(graph), {each.name: each for each in graph.inputs}
    fixed: dict[str, gs.Tensor] = {}
    for node in graph.nodes:
        has_body = any(isinstance(each, gs.Graph) for each in node.attrs.values())
        from_the_image = any(each.name in varying for each in node.inputs) and node.op not in (
            "Shape",
            "Size",
        )
        if has_body or from_the_image or node.op.startswith("Random"):
            varying |= {each.name: each for each in node.outputs if each.name}
            fixed |= {each.name: each for each in node.inputs if each.inputs and each.name not in varying}
    shapes = []
    for name, tensor in varying.items():
        shapes.append(Value(builder, tensor, np.dtype(np.float32)).shape().tensor)
        shapes[-1].name, shapes[-1].dtype = SHAPE_OF + name, np.dtype(np.int64)
    for tensor in fixed.values():
        tensor.dtype = np.dtype(np.float32)
    graph.outputs = [*shapes, *fixed.values()]
    model = export_like(source, graph)
    for output in model.graph.output[len(shapes) :]:
        output.ClearField("type")  # the runtime works it out
    return model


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
