"""A feature map's channels at some of its cells, through the convolutions that lead up to it.

A convolution needs its input one step further out, so each layer back works on the chosen cells grown by a
margin. Neighbouring cells share that work.
"""

import math
from collections.abc import Container
from functools import cache

import numpy as np
import onnx_graphsurgeon as gs

from deploytool.graph.builder import Builder, Value
from deploytool.graph.sparse.observed import Observed, producer
from deploytool.graph.sparse.tracing import ELEMENTWISE, keeps_its_map
from deploytool.spec.head import Size

WIDEST_MARGIN = 4


class SparseMaps:
    """Those of one level. Rows are cells, image by image."""

    def __init__(self, chosen: Value, size: Size, observed: Observed, dense: Container[int]) -> None:
        """`chosen` is a mask [B,1,H,W]. `dense` has the ids of the nodes that run on whole maps anyway."""
        self._chosen, self._size, self._observed, self._dense = chosen, size, observed, dense
        self._builder = chosen.builder
        self.sources: list[gs.Tensor] = []  # the whole maps that it reads
        self.convolutions: dict[str, tuple[int, int]] = {}  # for each, its products per cell and its margin
        self._rows: dict[tuple[str, int], Value] = {}
        self.places, self._within, self._neighbours = (
            cache(self._places),
            cache(self._row_of),
            cache(self._around),
        )

    def rows(self, tensor: gs.Tensor, margin: int = 0) -> Value:
        """[cells,channels]."""
        if (key := (tensor.name, margin)) not in self._rows:
            node = producer(tensor)
            if node is None or id(node) in self._dense or not self._is_local(node, margin):
                self._rows[key] = self._gathered(tensor, margin)
            else:
                self._rows[key] = (self._convolved if node.op == "Conv" else self._pointwise)(node, margin)
        return self._rows[key]

    def _places(self, margin: int) -> Value:
        """Of the cells within that margin of a chosen one, in [B*H*W]."""
        near = self._chosen.cast(np.float32)
        if margin:
            near = near.apply("MaxPool", kernel_shape=[2 * margin + 1] * 2, pads=[margin] * 4)
        flags = near.reshape([-1])
        return self._builder.count_to(flags.shape()).compress(flags > 0)

    def _row_of(self, margin: int) -> Value:
        """The other way round."""
        places = self.places(margin)
        return (
            self._builder.constant(0)
            .expand(self._chosen.shape().product(0))
            .put(places, self._builder.count_to(places.shape()))
        )

    def _around(self, margin: int, offsets: tuple[tuple[int, int], ...]) -> tuple[Value, Value]:
        """For each cell and offset: the row of that neighbour, and 0 where it is padding."""
        (height, width), (down, across) = self._size, np.array(offsets).T
        places, reach = self.places(margin), int(np.abs(offsets).max())

        def within(coordinate: Value, shifts: np.typing.NDArray[np.int64], side: int) -> Value:
            moved = np.arange(side)[:, None] + shifts
            return self._builder.constant((moved >= 0) & (moved < side)).pick(
                coordinate.apply("Mod", side), axis=0
            )

        inside = within(places, across, width) * within(places / width, down, height)
        neighbours = places.unsqueeze(1) + inside * (down * width + across).tolist()
        return self._within(margin + reach).pick(neighbours, axis=0), inside.cast(np.float32).unsqueeze(2)

    def _is_local(self, node: gs.Node, margin: int) -> bool:
        observed, inputs = self._observed, [each for each in node.inputs if each.name]
        maps = [each for each in inputs if observed.varies(each)]
        if any(observed.shape(each)[2:] != self._size for each in maps):
            return False
        if node.op in ELEMENTWISE:
            shapes = (observed.value(each).shape for each in inputs if each not in maps)
            return all(
                math.prod(shape) == 1 or (len(shape) >= 3 and math.prod(shape) == shape[-3])
                for shape in shapes
            )
        if node.op not in ("Conv", "BatchNormalization") or maps != inputs[:1] or len(node.outputs) > 1:
            return False
        if node.op == "BatchNormalization":
            return True
        filters, per_group = observed.value(inputs[1]).shape[:2]
        usual = node.attrs.get("group", 1) == 1 or (node.attrs["group"], per_group) == (filters, 1)
        return (
            usual
            and keeps_its_map(node, observed)
            and margin + max(node.attrs.get("pads", [0])) <= WIDEST_MARGIN
        )

    def _gathered(self, tensor: gs.Tensor, margin: int) -> Value:
        self.sources.append(tensor)
        channels, cells, places = self._observed.shape(tensor)[1], math.prod(self._size), self.places(margin)
        starts = places + places / cells * ((channels - 1) * cells)
        elements = (starts.unsqueeze(1) + list(range(0, channels * cells, cells))).reshape([-1])
        whole = Value(self._builder, tensor, np.dtype(np.float32))
        return whole.reshape([-1]).take(elements, axis=0).reshape([-1, channels])

    def _pointwise(self, node: gs.Node, margin: int) -> Value:
        def operand(tensor: gs.Tensor) -> Value:
            if self._observed.varies(tensor):
                return self.rows(tensor, margin)
            return as_constant(tensor, self._observed, self._builder)

        return self._builder.node(node.op, list(map(operand, node.inputs)), [np.float32], **node.attrs)[0]

    def _convolved(self, node: gs.Node, margin: int) -> Value:
        weights, *bias = (self._observed.value(each) for each in node.inputs[1:] if each.name)
        pads, gaps = node.attrs.get("pads", [0, 0]), node.attrs.get("dilations", [1, 1])
        offsets = tuple(
            (y * gaps[0] - pads[0], x * gaps[1] - pads[1]) for y, x in np.ndindex(weights.shape[2:])
        )
        self.convolutions[node.outputs[0].name] = weights.size, margin
        taps = self.rows(node.inputs[0], margin + max(pads))
        if len(offsets) > 1:
            neighbours, inside = self._neighbours(margin, offsets)
            taps = taps.pick(neighbours, axis=0) * inside
        matrix = weights.transpose(2, 3, 1, 0).reshape(-1, len(weights))
        if node.attrs.get("group", 1) > 1:
            result = (taps.reshape([0, len(offsets), -1]) * self._builder.constant(matrix, np.float32)).sum(
                1, keep=False
            )
            return result + self._builder.constant(bias[0], np.float32) if bias else result
        return taps.reshape([0, -1]).apply(
            "Gemm", *(self._builder.constant(each, np.float32) for each in (matrix, *bias))
        )


def as_constant(tensor: gs.Tensor, observed: Observed, builder: Builder) -> Value:
    """A number or one per channel, for rows. An input that is left out stays so."""
    if not tensor.name:
        return Value(builder, tensor, np.dtype(np.float32))
    value = observed.value(tensor)
    return builder.constant(value.reshape(-1 if value.size > 1 or value.ndim == 1 else ()), value.dtype)
