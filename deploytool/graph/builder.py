"""A small typed layer over graphsurgeon, so that graph code reads like the formula it computes.

It alone knows about opsets and unique names.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from numpy.typing import ArrayLike, DTypeLike

DOMAIN = "deploytool"
LOWEST_OPSET = 12  # Min on integers, GatherND over a batch, and constants that a function's caller sets
AXES_BECOME_AN_INPUT = {"ReduceSum": 13, "Squeeze": 13, "Unsqueeze": 13}
AXES_OF_OTHER_REDUCTIONS = 18  # the opset from which those are an input too
COMPARISONS = ("Equal", "Greater", "GreaterOrEqual", "Less")

# Takes the iteration number and the state. Gives whether to go on, the new state, then rows to stack.
LoopBody = Callable[..., Sequence["Value"]]


class Builder:
    """Adds nodes to a graph. Within `loop` and `call`, they go to the body that is being built.

    It also offers the `Operations` that decoding is written in. With `for_tensorrt`, it avoids the forms
    that TensorRT misreads (see `misread.py`), even where those are faster on ONNX Runtime.
    """

    def __init__(self, graph: gs.Graph, for_tensorrt: bool = False) -> None:
        self.graph = graph
        self.avoids_axes_input = for_tensorrt and graph.opset >= AXES_OF_OTHER_REDUCTIONS
        self._scopes: list[tuple[gs.Graph, dict[tuple[Any, ...], Value]]] = [(graph, {})]
        self._taken = {name for part in (graph, *graph.subgraphs(recursive=True)) for name in _names(part)}
        self._numbers = count()

    def fresh_name(self, stem: str) -> str:
        names: Iterator[str] = (f"{DOMAIN}/{stem}_{number}" for number in self._numbers)
        return next(name for name in names if name not in self._taken)

    def constant(self, values: ArrayLike, dtype: DTypeLike = np.int64) -> "Value":
        array, known = np.asarray(values, dtype), self._scopes[-1][1]
        key = (array.dtype, array.shape, array.tobytes())
        if key not in known:
            known[key] = Value(self, gs.Constant(self.fresh_name("constant"), array), array.dtype)
        return known[key]

    def node(
        self,
        op: str,
        inputs: Sequence["Value"],
        dtypes: Sequence[DTypeLike],
        domain: str | None = None,
        **attrs: Any,
    ) -> list["Value"]:
        name = self.fresh_name(op)
        outputs = [gs.Variable(f"{name}:{index}") for index in range(len(dtypes))]
        node = gs.Node(op, name, attrs, [value.tensor for value in inputs], outputs, domain)
        self._scopes[-1][0].nodes.append(node)
        return [Value(self, tensor, np.dtype(dtype)) for tensor, dtype in zip(outputs, dtypes, strict=True)]

    def concat(self, values: Sequence["Value"], axis: int) -> "Value":
        return values[0].apply("Concat", *values[1:], axis=axis)

    def split(self, value: "Value", sizes: Sequence[int], axis: int) -> list["Value"]:
        dtypes = [value.dtype] * len(sizes)
        if self.graph.opset >= 13:
            return self.node("Split", [value, self.constant(sizes)], dtypes, axis=axis)
        return self.node("Split", [value], dtypes, axis=axis, split=list(sizes))

    def cast(self, value: "Value", dtype: DTypeLike) -> "Value":
        return value.cast(dtype)

    def transpose(self, value: "Value", *order: int) -> "Value":
        return value.transpose(*order)

    def reshape(self, value: "Value", shape: Sequence[int]) -> "Value":
        return value.reshape(shape)

    def expand(self, value: "Value", shape: "Value") -> "Value":
        return value.expand(shape)

    def pick(self, table: "Value", indices: "Value") -> "Value":
        return table.pick(indices, axis=0)

    def total(self, value: "Value", axis: int) -> "Value":
        return value.sum(axis)

    def elementwise(self, op: str, value: "Value", *others: "Value") -> "Value":
        return value.apply(op, *others)

    def softmax(self, value: "Value", axis: int) -> "Value":
        if self.graph.opset >= 13:
            return value.apply("Softmax", axis=axis)
        # The older operator takes in every later axis too.
        weights = (value - value.max(axis)).apply("Exp")
        return weights / weights.sum(axis)

    def count_to(self, limit: "Value") -> "Value":
        """0, 1, 2 and so on, below a limit of shape [1]."""
        return self.constant(0).apply("Range", limit.pick(0, axis=0), 1)

    def loop(self, most: "Value", go: "Value", state: Sequence["Value"], body: LoopBody) -> list["Value"]:
        """Up to `most` iterations while the scalar `go` holds. Gives the last state, then stacked rows."""
        graph = gs.Graph(name=self.fresh_name("body"), opset=self.graph.opset)
        inputs = [
            self._input(np.int64, []),
            self._input(np.bool_, []),
            *(self._input(each.dtype) for each in state),
        ]
        results = self._build(graph, inputs, lambda: body(inputs[0], *inputs[2:]))
        for result in results:
            result.tensor.dtype = result.dtype
        return self.node("Loop", [most, go, *state], [result.dtype for result in results[1:]], body=graph)

    def body(self, results: Callable[[], Sequence["Value"]], nodes: Sequence[gs.Node] = ()) -> gs.Graph:
        """A branch of an `If`, which starts with those nodes."""
        graph = gs.Graph(list(nodes), name=self.fresh_name("body"), opset=self.graph.opset)
        for result in self._build(graph, [], results):
            result.tensor.dtype = result.dtype
        return graph

    def call(
        self,
        name: str,
        inputs: Sequence["Value"],
        settings: Mapping[str, float],
        body: Callable[..., Sequence["Value"]],
        others: Mapping[str, float | str] | None = None,
    ) -> list["Value"]:
        """One node, defined by a function of that name. `body` gets the inputs, then the settings by name.

        The node also has the `others` as attributes, which the body does not read.
        """
        attributes = {**(others or {}), **{key: float(value) for key, value in settings.items()}}
        function = gs.Function(name, DOMAIN, opset=self.graph.opset, attrs=dict.fromkeys(attributes))
        parameters = [self._input(each.dtype) for each in inputs]

        def define() -> Sequence[Value]:
            # The body reads the node's attributes, so what a graph viewer shows is what runs.
            given = {
                key: self.node("Constant", [], [np.float32], value_float=gs.Node.AttributeRef(key, float))[0]
                for key in settings
            }
            return body(*parameters, given)

        results = self._build(function, parameters, define)
        self.graph.functions.append(function)
        return self.node(name, inputs, [result.dtype for result in results], DOMAIN, **attributes)

    def _input(self, dtype: DTypeLike, shape: Sequence[int] | None = None) -> "Value":
        return Value(self, gs.Variable(self.fresh_name("input"), np.dtype(dtype), shape), np.dtype(dtype))

    def _build(
        self, graph: gs.Graph, inputs: Sequence["Value"], body: Callable[[], Sequence["Value"]]
    ) -> list["Value"]:
        self._scopes.append((graph, {}))
        results = [result if result.tensor.inputs else result.apply("Identity") for result in body()]
        self._scopes.pop()
        graph.inputs, graph.outputs = [each.tensor for each in inputs], [each.tensor for each in results]
        return results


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
        if not axes:
            return self.apply(op, **attrs)
        if self.builder.graph.opset >= AXES_BECOME_AN_INPUT.get(op, AXES_OF_OTHER_REDUCTIONS):
            return self.apply(op, self._integers(axes), **attrs)
        return self.apply(op, axes=list(axes), **attrs)

    def __add__(self, other: "Operand") -> "Value":
        return self.apply("Add", other)

    def __sub__(self, other: "Operand") -> "Value":
        return self.apply("Sub", other)

    def __rsub__(self, other: float) -> "Value":
        return self._lift(other) - self

    def __neg__(self) -> "Value":
        return self.apply("Neg")

    def __mul__(self, other: "Operand") -> "Value":
        return self.apply("Mul", other)

    def __truediv__(self, other: "Operand") -> "Value":
        return self.apply("Div", other)

    def __gt__(self, other: "Operand") -> "Value":
        return self.apply("Greater", other)

    def __ge__(self, other: "Operand") -> "Value":
        return self.apply("GreaterOrEqual", other)

    def __lt__(self, other: "Operand") -> "Value":
        return self.apply("Less", other)

    def __and__(self, other: "Value") -> "Value":
        return self.apply("And", other)

    def __or__(self, other: "Value") -> "Value":
        return self.apply("Or", other)

    def __invert__(self) -> "Value":
        return self.apply("Not")

    def equals(self, other: "Operand") -> "Value":
        return self.apply("Equal", other)

    def minimum(self, other: "Operand") -> "Value":
        return self.apply("Min", other)

    def maximum(self, other: "Operand") -> "Value":
        return self.apply("Max", other)

    def cast(self, dtype: DTypeLike) -> "Value":
        if self.dtype == dtype:
            return self
        return self.apply("Cast", dtype=dtype, to=onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def where(self, condition: "Value", otherwise: "Operand" = 0) -> "Value":
        return condition.apply("Where", self, self._lift(otherwise), dtype=self.dtype)

    def sum(self, *axes: int, keep: bool = True) -> "Value":
        return self._along("ReduceSum", axes, keepdims=int(keep))

    def product(self, *axes: int, keep: bool = True) -> "Value":
        assert not (axes and self.builder.avoids_axes_input), "multiply the parts of a split instead"
        return self._along("ReduceProd", axes, keepdims=int(keep))

    def min(self, *axes: int, keep: bool = True) -> "Value":
        return self._extreme("Min", axes, keep)

    def max(self, *axes: int, keep: bool = True) -> "Value":
        return self._extreme("Max", axes, keep)

    def _extreme(self, kind: str, axes: Sequence[int], keep: bool) -> "Value":
        """With no axes, of all values."""
        if not (axes and self.builder.avoids_axes_input):
            return self._along(f"Reduce{kind}", axes, keepdims=int(keep))
        result = self
        for axis in axes:
            result = result.take(result.apply(f"Arg{kind}", dtype=np.int64, axis=axis), axis)
        return result if keep else result._along("Squeeze", axes)

    def argmax(self, axis: int) -> "Value":
        """The first of equal values wins."""
        return self.apply("ArgMax", dtype=np.int64, axis=axis)

    def top(self, count: "Operand") -> tuple["Value", "Value"]:
        """The largest along the last axis, falling, and their indices. Equal values keep their order."""
        values, indices = self.builder.node("TopK", [self, self._integers(count)], [self.dtype, np.int64])
        return values, indices

    def shape(self) -> "Value":
        return self.apply("Shape", dtype=np.int64)

    def size(self, axis: int) -> "Value":
        """[1]. TensorRT 8.6 and 9 would ignore a `start` and an `end` on the `Shape`."""
        return self.shape().pick([axis], axis=0)

    def reshape(self, shape: "Operand") -> "Value":
        """As in ONNX, a 0 keeps the size of that axis."""
        return self.apply("Reshape", self._integers(shape))

    def unsqueeze(self, axis: int) -> "Value":
        return self._along("Unsqueeze", [axis])

    def transpose(self, *order: int) -> "Value":
        return self.apply("Transpose", perm=list(order))

    def expand(self, shape: "Operand") -> "Value":
        return self.apply("Expand", self._integers(shape))

    def pick(self, indices: "Operand", axis: int) -> "Value":
        """NumPy's take."""
        return self.apply("Gather", self._integers(indices), axis=axis)

    def take(self, indices: "Value", axis: int) -> "Value":
        """NumPy's take_along_axis, without broadcasting."""
        return self.apply("GatherElements", indices, axis=axis)

    def take_rows(self, indices: "Value") -> "Value":
        """[B,N,width] and indices [B,M] to [B,M,width]."""
        return self.apply("GatherND", indices.unsqueeze(2), batch_dims=1)

    def put(self, indices: "Value", values: "Value", axis: int = 0) -> "Value":
        """NumPy's put_along_axis, on a copy."""
        return self.apply("ScatterElements", indices, values, axis=axis)

    def compress(self, condition: "Value") -> "Value":
        return self.apply("Compress", condition, axis=0)

    def pad(self, widths: "Operand") -> "Value":
        """With zeros: the widths before each axis, then those after each."""
        return self.apply("Pad", self._integers(widths))


Operand = Value | float | Sequence[float]


def _names(graph: gs.Graph) -> list[str]:
    return [*graph.tensors(), *(node.name for node in graph.nodes)]
