"""The operations that decoding is written in, so that one formula both runs on arrays and builds a graph."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

Tensor = Any  # an array, or a value in a graph. Both have + - * / and comparisons


class Operations(Protocol):
    def constant(self, values: ArrayLike, dtype: DTypeLike = np.int64) -> Tensor: ...
    def split(self, value: Tensor, sizes: Sequence[int], axis: int) -> Sequence[Tensor]: ...
    def concat(self, values: Sequence[Tensor], axis: int) -> Tensor: ...
    def cast(self, value: Tensor, dtype: DTypeLike) -> Tensor: ...
    def transpose(self, value: Tensor, *order: int) -> Tensor: ...
    def pick(self, table: Tensor, indices: Tensor) -> Tensor: ...
    def expand(self, value: Tensor, shape: Tensor) -> Tensor: ...
    def softmax(self, value: Tensor, axis: int) -> Tensor: ...

    def total(self, value: Tensor, axis: int) -> Tensor:
        """The axis stays."""

    def reshape(self, value: Tensor, shape: Sequence[int]) -> Tensor:
        """As in ONNX, a 0 keeps the size of that axis."""

    def elementwise(self, op: str, value: Tensor, *others: Tensor) -> Tensor:
        """By its name in ONNX."""


def _divide(a: Tensor, b: Tensor) -> Tensor:
    return a // b if a.dtype.kind == "i" else a / b


_ELEMENTWISE: dict[str, Callable[..., Tensor]] = {
    "Cos": np.cos,
    "Div": _divide,
    "Equal": np.equal,
    "Exp": np.exp,
    "Log": np.log,
    "Max": np.maximum,
    "Min": np.minimum,
    "Pow": np.power,
    "Sigmoid": lambda value: 1 / (1 + np.exp(-value)),
    "Sin": np.sin,
    "Sqrt": np.sqrt,
    "Tanh": np.tanh,
}


class NumPyOperations:
    def constant(self, values: ArrayLike, dtype: DTypeLike = np.int64) -> Tensor:
        return np.asarray(values, dtype)

    def split(self, value: Tensor, sizes: Sequence[int], axis: int) -> Sequence[Tensor]:
        return np.split(value, list(accumulate(sizes[:-1])), axis)

    def concat(self, values: Sequence[Tensor], axis: int) -> Tensor:
        return np.concatenate(values, axis)

    def cast(self, value: Tensor, dtype: DTypeLike) -> Tensor:
        return value.astype(dtype, copy=False)

    def transpose(self, value: Tensor, *order: int) -> Tensor:
        return value.transpose(order)

    def pick(self, table: Tensor, indices: Tensor) -> Tensor:
        return table[indices]

    def expand(self, value: Tensor, shape: Tensor) -> Tensor:
        return np.broadcast_to(value, shape)

    def softmax(self, value: Tensor, axis: int) -> Tensor:
        weights = np.exp(value - value.max(axis, keepdims=True))
        return weights / weights.sum(axis, keepdims=True)

    def total(self, value: Tensor, axis: int) -> Tensor:
        return value.sum(axis, keepdims=True)

    def reshape(self, value: Tensor, shape: Sequence[int]) -> Tensor:
        return value.reshape([size or value.shape[axis] for axis, size in enumerate(shape)])

    def elementwise(self, op: str, value: Tensor, *others: Tensor) -> Tensor:
        return _ELEMENTWISE[op](value, *others)


NUMPY: Operations = NumPyOperations()
