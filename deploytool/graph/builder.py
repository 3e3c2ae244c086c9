"""A small typed layer over graphsurgeon, so that graph code reads like the formula it computes.

It alone knows about opsets and unique names.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from numpy.typing import ArrayLike, DTypeLike

LOWEST_OPSET = 11  # GatherElements, ScatterND, and a TopK whose order is defined
AXES_BECOME_AN_INPUT = {"ReduceSum": 13, "Squeeze": 13, "Unsqueeze": 13, "ReduceMax": 18, "ReduceMin": 18}
COMPARISONS = ("Equal", "Greater", "Less")


class Builder:
    def __init__(self, graph: gs.Graph) -> None:
        self.graph = graph
        self._taken = {name for part in (graph, *graph.subgraphs(recursive=True)) for name in _names(part)}
        self._constants: dict[tuple[Any, ...], Value] = {}
        self._count = 0

    def fresh_name(self, stem: str) -> str:
        while (name := f"deploytool/{stem}_{self._count}") in self._taken:
            self._count += 1
        self._count += 1
        return name

    def constant(self, values: ArrayLike, dtype: DTypeLike = np.int64) -> "Value":
        array = np.asarray(values, dtype)
        key = (array.dtype, array.shape, array.tobytes())
        if key not in self._constants:
            self._constants[key] = Value(self, gs.Constant(self.fresh_name("constant"), array), array.dtype)
        return self._constants[key]

    def node(
        self, op: str, inputs: Sequence["Value"], dtypes: Sequence[DTypeLike], **attrs: Any
    ) -> list["Value"]:
        name = self.fresh_name(op)
        outputs = [gs.Variable(f"{name}:{index}") for index in range(len(dtypes))]
        self.graph.nodes.append(gs.Node(op, name, attrs, [value.tensor for value in inputs], outputs))
        return [Value(self, tensor, np.dtype(dtype)) for tensor, dtype in zip(outputs, dtypes, strict=True)]

    def concat(self, values: Sequence["Value"], axis: int) -> "Value":
        return values[0].apply("Concat", *values[1:], axis=axis)

    def split(self, value: "Value", sizes: Sequence[int], axis: int) -> list["Value"]:
        dtypes = [value.dtype] * len(sizes)
        if self.graph.opset >= 13:
            return self.node("Split", [value, self.constant(sizes)], dtypes, axis=axis)
        return self.node("Split", [value], dtypes, axis=axis, split=list(sizes))

    def zeros(self, shape: "Value") -> "Value":
        return shape.apply("ConstantOfShape", dtype=np.float32)


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor in the graph. Plain numbers beside it take its type."""

    builder: Builder
    tensor: gs.Tensor
    dtype: np.dtype[Any]

    def apply(self, op: str, *others: "Operand", dtype: DTypeLike | None = None, **attrs: Any) -> "Value":
        result = np.bool_ if op in COMPARISONS else dtype or self.dtype
        return self.builder.node(op, [self, *map(self._lift, others)], [result], **attrs)[0]

    def _lift(self, other: "Operand", dtype: DTypeLike | None = None) -> "Value":
        return other if isinstance(other, Value) else self.builder.constant(other, dtype or self.dtype)

    def _integers(self, other: "Operand") -> "Value":
        return self._lift(other, np.int64)

    def _along(self, op: str, axes: Sequence[int], **attrs: Any) -> "Value":
        if self.builder.graph.opset >= AXES_BECOME_AN_INPUT[op]:
            return self.apply(op, self._integers(axes), **attrs)
        return self.apply(op, axes=list(axes), **attrs)

    def __add__(self, other: "Operand") -> "Value":
        return self.apply("Add", other)

    def __sub__(self, other: "Operand") -> "Value":
        return self.apply("Sub", other)

    def __mul__(self, other: "Operand") -> "Value":
        return self.apply("Mul", other)

    def __truediv__(self, other: "Operand") -> "Value":
        return self.apply("Div", other)

    def __gt__(self, other: "Operand") -> "Value":
        return self.apply("Greater", other)

    def __lt__(self, other: "Operand") -> "Value":
        return self.apply("Less", other)

    def __and__(self, other: "Value") -> "Value":
        return self.apply("And", other)

    def __invert__(self) -> "Value":
        return self.apply("Not")

    def cast(self, dtype: DTypeLike) -> "Value":
        if self.dtype == dtype:
            return self
        return self.apply("Cast", dtype=dtype, to=onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def where(self, condition: "Value", otherwise: "Operand" = 0) -> "Value":
        return condition.apply("Where", self, self._lift(otherwise), dtype=self.dtype)

    def sum(self, *axes: int, keep: bool = True) -> "Value":
        return self._along("ReduceSum", axes, keepdims=int(keep))

    def max(self, *axes: int, keep: bool = True) -> "Value":
        return self._along("ReduceMax", axes, keepdims=int(keep))

    def argmax(self, axis: int, keep: bool = True) -> "Value":
        """The first of equal values wins."""
        return self.apply("ArgMax", dtype=np.int64, axis=axis, keepdims=int(keep))

    def top(self, count: "Operand") -> tuple["Value", "Value"]:
        """The largest along the last axis, falling, and their indices. Equal values keep their order."""
        values, indices = self.builder.node("TopK", [self, self._integers(count)], [self.dtype, np.int64])
        return values, indices

    def shape(self) -> "Value":
        return self.apply("Shape", dtype=np.int64)

    def reshape(self, shape: "Operand") -> "Value":
        """As in ONNX, a 0 keeps the size of that axis."""
        return self.apply("Reshape", self._integers(shape))

    def unsqueeze(self, axis: int) -> "Value":
        return self._along("Unsqueeze", [axis])

    def swap_last_axes(self) -> "Value":
        return self.apply("Transpose", perm=[0, 2, 1])

    def expand(self, shape: "Operand") -> "Value":
        return self.apply("Expand", self._integers(shape))

    def pick(self, indices: "Operand", axis: int) -> "Value":
        """The same slices from every image."""
        return self.apply("Gather", self._integers(indices), axis=axis)

    def take(self, indices: "Value", axis: int) -> "Value":
        """NumPy's take_along_axis, without broadcasting."""
        return self.apply("GatherElements", indices, axis=axis)

    def take_rows(self, indices: "Value", width: int) -> "Value":
        """[B,N,width] and indices [B,M] to [B,M,width]."""
        return self.take(indices.unsqueeze(2).expand([1, 1, width]), axis=1)

    def pad(self, widths: "Operand") -> "Value":
        """With zeros: the widths before each axis, then those after each."""
        return self.apply("Pad", self._integers(widths))


Operand = Value | float | Sequence[float]


def _names(graph: gs.Graph) -> list[str]:
    return [*graph.tensors(), *(node.name for node in graph.nodes)]
