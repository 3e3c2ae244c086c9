"""Proving that each value of a head's outputs is computed from one cell of a feature map, and how.

Every element of every tensor is labelled with its cell and its column, which is a value that each cell
of a level computes in the same way. Operators that move values move the labels. Those that compute make new
columns, if they never mix two cells.
"""

import math
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import onnx_graphsurgeon as gs
from numpy.typing import NDArray

from deploytool.boxes.geometry import Floats
from deploytool.graph.sparse.labels import Labels, Places, broadcast_where_constant, concatenated, distinct
from deploytool.graph.sparse.observed import Observed, UnprovenError, producer
from deploytool.spec.head import Size

Picked = dict[int, Labels]  # for each level, some of its columns

ELEMENTWISE = {
    *(
        "Abs",
        "Clip",
        "Cos",
        "Elu",
        "Erf",
        "Exp",
        "Gelu",
        "HardSigmoid",
        "HardSwish",
        "LeakyRelu",
        "Log",
        "Mish",
    ),
    *("Neg", "Reciprocal", "Relu", "Sigmoid", "Sin", "Softplus", "Sqrt", "Swish", "Tanh"),
    *("Add", "Div", "Max", "Min", "Mul", "Pow", "PRelu", "Sub"),
}
RESHAPES = {"Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"}
REARRANGES = {"Concat", "Gather", "Slice", "Split", "Transpose"}
ALONG_AN_AXIS = {"Conv", "MatMul", "ReduceSum", "Softmax"}


class Traced(NamedTuple):
    """For one image."""

    column: Labels
    cell: Labels


@dataclass(frozen=True, eq=False)
class Block:
    """Columns that are computed together: a map's channels, or a node's results."""

    first: int
    width: int
    levels: tuple[int, ...]
    tensor: gs.Tensor
    # A constant is [1,width], or has a row for each cell of the levels. None stands for a single number.
    operands: Sequence[Picked | Floats | None] = ()
    run: int = 0  # how many adjacent columns the node takes at a time, if it works along an axis
    weights: tuple[Floats, ...] = ()  # the matrix and any bias that they are multiplied by


@dataclass(eq=False)
class Tracer:
    observed: Observed
    batch: int
    opset: int
    sizes: list[Size] = field(default_factory=list)  # of each level
    blocks: list[Block] = field(default_factory=list)
    _known: dict[str, Traced] = field(default_factory=dict)

    def owner(self, column: int) -> Block:
        return self.blocks[bisect_right(self.blocks, column, key=lambda block: block.first) - 1]

    def cells(self, level: int) -> range:
        start = sum(map(math.prod, self.sizes[:level]))
        return range(start, start + math.prod(self.sizes[level]))

    def trace(self, tensor: gs.Tensor) -> Traced:
        if tensor.name not in self._known:
            shape, node = self.observed.shape(tensor), producer(tensor)
            if shape[:1] != (self.batch,):
                raise UnprovenError(f"'{tensor.name}' does not have the batch as its first axis")
            shape = (1, *shape[1:])
            if node is None or _starts_the_tail(node):
                traced = self._map(tensor, shape)
            elif node.op in ELEMENTWISE:
                traced = self._elementwise(node, shape)
            elif node.op in ALONG_AN_AXIS:
                traced = self._along_an_axis(node, shape)
            else:
                traced = self._moved(node, tensor, shape)
            self._known[tensor.name] = Traced(*map(broadcast_where_constant, traced))
        return self._known[tensor.name]

    def by_cell(self, cell: Labels) -> tuple[Places, tuple[int, ...]]:
        """Where each cell's elements are, and the levels that those cells make up."""
        shape, cell = cell.shape, distinct(cell)
        counts = np.bincount(cell.ravel(), minlength=self.cells(len(self.sizes) - 1).stop)
        levels = tuple(level for level in range(len(self.sizes)) if counts[self.cells(level)].any())
        if not levels or len({*np.concatenate([counts[self.cells(level)] for level in levels]).tolist()}) > 1:
            raise UnprovenError("its cells do not all have the same number of values")
        # NumPy sorts 16-bit integers in linear time.
        order = np.argsort(
            cell.ravel().astype(np.uint16 if len(counts) <= 2**16 else np.int32), kind="stable"
        )
        return Places(order.reshape(np.count_nonzero(counts), -1), cell.shape, shape), levels

    def picked(self, columns: NDArray[Any], places: Places, levels: tuple[int, ...]) -> Picked:
        """Returns the columns of a cell on each level."""
        ends = np.cumsum([len(self.cells(level)) for level in levels])
        picked = {}
        for level, own in zip(levels, places.split(ends[:-1]), strict=True):
            if (row := own.common_row(columns)) is None:
                raise UnprovenError("the cells of a level are not all computed alike")
            picked[level] = row.astype(np.int32)
        return picked

    def _block(self, width: int, levels: tuple[int, ...], tensor: gs.Tensor, *recipe: Any) -> Labels:
        first = self.blocks[-1].first + self.blocks[-1].width if self.blocks else 0
        self.blocks.append(Block(first, width, levels, tensor, *recipe))
        return np.arange(first, first + width, dtype=np.int32)

    def _map(self, tensor: gs.Tensor, shape: tuple[int, ...]) -> Traced:
        if len(shape) != 4:
            raise _lost_at(tensor.inputs[0].op if tensor.inputs else "input", tensor)
        if (size := (shape[2], shape[3])) not in self.sizes:
            self.sizes.append(size)
        level = self.sizes.index(size)
        columns = self._block(shape[1], (level,), tensor)
        cells = np.array(self.cells(level), np.int32).reshape(size)
        return Traced(np.broadcast_to(columns[:, None, None], shape), np.broadcast_to(cells, shape))

    def _moved(self, node: gs.Node, output: gs.Tensor, shape: tuple[int, ...]) -> Traced:
        if node.op == "Concat":
            axis, parts = self._axis(node, node.attrs["axis"], len(shape)), list(map(self.trace, node.inputs))
            return Traced(*(concatenated(labels, axis) for labels in zip(*parts, strict=True)))
        source = self.trace(node.inputs[0])
        move = self._rearrangement(node, output, source.cell.ndim) if node.op in REARRANGES else np.asarray
        return Traced(*(move(labels).reshape(shape) for labels in source))

    def _rearrangement(self, node: gs.Node, output: gs.Tensor, rank: int) -> Callable[[Labels], Labels]:
        values: list[Any] = [self.observed.value(each) if each.name else None for each in node.inputs[1:]]
        if node.op == "Transpose":
            order = node.attrs.get("perm", range(rank)[::-1])
            self._axis(node, int(order[0] == 0), rank)
            return lambda labels: labels.transpose(order)
        if node.op == "Slice":
            values += [None, None]
            starts, ends, axes, steps = values[:4]

            window = [slice(None)] * rank
            for place, axis in enumerate(range(len(starts)) if axes is None else axes.tolist()):
                window[self._axis(node, axis, rank)] = slice(
                    starts[place], ends[place], 1 if steps is None else steps[place]
                )
            return lambda labels: labels[tuple(window)]
        axis = self._axis(node, node.attrs.get("axis", 0), rank)
        if node.op == "Gather":
            return lambda labels: labels.take(np.asarray(values[0]), axis)
        ends = np.cumsum([self.observed.shape(each)[axis] for each in node.outputs])
        return lambda labels: np.split(labels, ends, axis)[
            [each.name for each in node.outputs].index(output.name)
        ]

    def _axis(self, node: gs.Node, axis: int, rank: int) -> int:
        if axis % rank == 0:
            raise UnprovenError(f"the {node.op} that makes '{node.outputs[0].name}' works across the batch")
        return axis % rank

    def _elementwise(self, node: gs.Node, shape: tuple[int, ...]) -> Traced:
        traced = {each.name: self.trace(each) for each in node.inputs if self.observed.varies(each)}
        cell, *others = (np.broadcast_to(each.cell, shape) for each in traced.values())
        if any(each.cell.ndim != len(shape) for each in traced.values()) or any(
            (distinct(each) != distinct(cell)).any() for each in others
        ):
            raise UnprovenError(f"the {node.op} that makes '{node.outputs[0].name}' mixes cells")
        places, levels = self.by_cell(cell)

        def operand(tensor: gs.Tensor) -> Picked | Floats | None:
            if tensor.name in traced:
                return self.picked(np.broadcast_to(traced[tensor.name].column, shape), places, levels)
            if not tensor.name or (value := self.observed.value(tensor)).size == 1:
                return None
            images = np.broadcast_to(value, (self.batch, *shape[1:]))
            if (distinct(images) != distinct(images[0])).any():
                raise UnprovenError(f"'{tensor.name}' differs within a batch")
            row = places.common_row(images[:1])
            return places.rows(images[:1]) if row is None else row[None]

        columns = self._block(places.width, levels, node.outputs[0], list(map(operand, node.inputs)))
        return Traced(places.spread(columns), cell)

    def _along_an_axis(self, node: gs.Node, shape: tuple[int, ...]) -> Traced:
        source = self.trace(node.inputs[0])
        axis, weights = self._axis_and_weights(node, source.cell.ndim)
        column, cell = (np.moveaxis(labels, axis, -1) for labels in source)
        if (distinct(cell) != distinct(cell)[..., :1]).any():
            raise UnprovenError(f"the {node.op} that makes '{node.outputs[0].name}' mixes cells")
        run = cell.shape[-1]
        places, levels = self.by_cell(cell[..., :1])
        operand = self.picked(column, places, levels)
        results = weights[0].shape[1] if weights else run
        columns = self._block(places.width * results, levels, node.outputs[0], [operand], run, weights)
        starts = distinct(places.spread(columns[::results]))
        labels = np.broadcast_arrays(starts + np.arange(results, dtype=np.int32), cell[..., :1])
        return Traced(*(np.moveaxis(each, -1, axis).reshape(shape) for each in labels))

    def _axis_and_weights(self, node: gs.Node, rank: int) -> tuple[int, tuple[Floats, ...]]:
        values, attrs = [self.observed.value(each) for each in node.inputs[1:] if each.name], node.attrs
        one_by_one = node.op == "Conv" and values[0].shape[2:] == (1, 1) and attrs.get("group", 1) == 1
        if one_by_one and keeps_its_map(node, self.observed):
            return 1, (values[0][:, :, 0, 0].T, *values[1:])
        if node.op == "MatMul" and values[0].ndim <= 2:
            return self._axis(node, -1, rank), (values[0].reshape(len(values[0]), -1),)
        if node.op == "ReduceSum" and len(axes := values[0] if values else attrs.get("axes", ())) == 1:
            axis = self._axis(node, int(axes[0]), rank)
            return axis, (np.ones((self.observed.shape(node.inputs[0])[axis], 1), np.float32),)
        if node.op == "Softmax":
            axis = self._axis(node, attrs.get("axis", -1 if self.opset >= 13 else 1), rank)
            if self.opset >= 13 or axis == rank - 1:
                return axis, ()
        raise _lost_at(node.op, node.outputs[0])


def keeps_its_map(conv: gs.Node, observed: Observed) -> bool:
    """Whether each cell of its output lies over the same cell of its input."""
    kernel, attrs = observed.value(conv.inputs[1]).shape[2:], conv.attrs
    reach = [(side - 1) * gap for side, gap in zip(kernel, attrs.get("dilations", (1, 1)), strict=False)]
    return (
        len(kernel) == 2
        and attrs.get("auto_pad", "NOTSET") == "NOTSET"
        and set(attrs.get("strides", [1])) == {1}
        and [2 * pad for pad in attrs.get("pads", [0] * 4)] == reach * 2
    )


def _lost_at(op: str, tensor: gs.Tensor) -> UnprovenError:
    return UnprovenError(f"cells cannot be followed through the {op} that makes '{tensor.name}'")


def _starts_the_tail(node: gs.Node) -> bool:
    """A convolution's output is a feature map, unless it takes an expectation over bins."""
    if node.op == "Conv":
        return not any(each.op in ("Softmax", "Transpose", "Reshape") for each in node.inputs[0].inputs)
    return node.op not in ELEMENTWISE | RESHAPES | REARRANGES | ALONG_AN_AXIS
