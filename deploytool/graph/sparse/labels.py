"""Labels for every element of a tensor, broadcast along each axis on which they do not change.

A head may have a hundred million elements, but its labels mostly follow either the channel or the cell.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from deploytool.boxes.arrays import NumPyOperations
from deploytool.boxes.geometry import Indices, blocks

Labels = NDArray[np.int32]


def distinct(values: NDArray[Any]) -> NDArray[Any]:
    """Returns a view in which each broadcast axis has a length of 1."""
    return values[tuple(slice(None if stride else 1) for stride in values.strides)]


def broadcast_where_constant(labels: NDArray[Any]) -> NDArray[Any]:
    """Returns the same labels, with every axis broadcast that can be."""
    stored = least = distinct(labels)
    for axis in range(labels.ndim):
        first, last = (least[(*[slice(None)] * axis, end)] for end in (slice(1), slice(-1, None)))
        if least.shape[axis] > 1 and (first == last).all() and (least == first).all():
            least = first
    return labels if least is stored else np.broadcast_to(least.copy(), labels.shape)


def concatenated(parts: Sequence[Labels], axis: int) -> Labels:
    """Concatenates them, and keeps the other axes broadcast where all parts are."""
    shape = list(parts[0].shape)
    stored = list(np.max([distinct(part).shape for part in parts], axis=0))
    stored[axis] = shape[axis] = sum(part.shape[axis] for part in parts)
    return np.broadcast_to(np.concatenate([part[tuple(map(slice, stored))] for part in parts], axis), shape)


class LabelOperations(NumPyOperations):
    """Moves labels as a head's values are moved, without filling in their broadcast axes."""

    def cast(self, value: Labels, dtype: DTypeLike) -> Labels:
        return value

    def concat(self, values: Sequence[Labels], axis: int) -> Labels:
        return concatenated(values, axis)


@dataclass(frozen=True, eq=False)
class Places:
    """Where the elements of each cell lie in a tensor. Axes on which the cell does not change go whole."""

    flat: Indices  # [cells,n], into an array of `cell_shape`
    cell_shape: tuple[int, ...]  # the tensor's, with 1 for those axes
    shape: tuple[int, ...]

    @property
    def width(self) -> int:
        """The number of elements of a cell."""
        return int(self.flat.shape[1]) * math.prod(self.shape) // math.prod(self.cell_shape)

    def split(self, ends: Indices) -> list["Places"]:
        return [replace(self, flat=flat) for flat in np.split(self.flat, ends)]

    def rows(self, values: NDArray[Any], cells: slice = slice(None)) -> NDArray[Any]:
        """Returns [cells,width] of a tensor. Where `shape` has an axis of 1, the tensor's may be longer."""
        flat = self.flat[cells]
        # The first axis is the batch of 1, so that there is always an axis to index.
        axes = [0, *self._cell_axes]
        # NumPy 2.4 unravels a column of more than 8192 indices wrongly.
        index = np.unravel_index(flat.ravel(), [self.cell_shape[axis] for axis in axes])
        return np.moveaxis(values, axes, range(len(axes)))[index].reshape(len(flat), -1)

    def common_row(self, values: NDArray[Any]) -> NDArray[Any] | None:
        """Returns the row that all cells have in the tensor, or None if they differ."""
        (row,) = self.rows(values, slice(1))
        if not any(values.strides[axis] for axis in self._cell_axes):
            return np.asarray(row)
        same = all((self.rows(values, cells) == row).all() for cells in blocks(len(self.flat), len(row)))
        return row if same else None

    def spread(self, row: Labels) -> Labels:
        """Returns the tensor in which every cell has this row."""
        slots = np.empty(self.flat.size, np.intp)
        slots[self.flat] = np.arange(self.flat.shape[1])
        axes = [0, *self._cell_axes]
        whole = [size for axis, size in enumerate(self.shape) if axis not in axes]
        slots = distinct(broadcast_where_constant(slots.reshape([self.shape[axis] for axis in axes])))
        return np.broadcast_to(
            np.moveaxis(row.reshape(-1, *whole)[slots], range(len(axes)), axes), self.shape
        )

    @property
    def _cell_axes(self) -> list[int]:
        return [axis for axis, size in enumerate(self.cell_shape) if size > 1]
