"""Joining a head's outputs into one table, with a row for every anchor of every level."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from deploytool.boxes.arrays import NUMPY, Operations, Tensor
from deploytool.spec.head import Axes, Head

EXACT = 2**24  # float32 holds every whole number up to this


def joined(outputs: Mapping[str, Tensor], head: Head, ops: Operations) -> Tensor:
    """Float32 [B,channels,N] or [B,N,channels], by the head's layout. It is copied only if it must be."""
    if not head.axes:
        return ops.cast(outputs[head.outputs[0][0]], np.float32)
    widths, axis = head.widths, head.channel_axis
    parts = []
    for roles, names, axes in zip(head.roles_by_part, head.outputs, head.axes, strict=True):
        width = sum(widths[role] for role in roles)
        levels = [_as_list(ops.cast(outputs[name], np.float32), axes, width, head, ops) for name in names]
        part = _concat(levels, 2 if channels_come_first(axes) else 1, ops)
        parts.append(part if channels_come_first(axes) == (axis == 1) else ops.transpose(part, 0, 2, 1))
    if head.roles == list(widths):
        return _concat(parts, axis, ops)
    by_role: dict[str, Tensor] = {}
    for roles, part in zip(head.roles_by_part, parts, strict=True):
        pieces = ops.split(part, [widths[role] for role in roles], axis) if len(roles) > 1 else [part]
        by_role |= dict(zip(roles, pieces, strict=True))
    return ops.concat([by_role[role] for role in widths], axis)


def unjoined(
    table: NDArray[np.float32], head: Head, shapes: Mapping[str, tuple[int, ...]]
) -> dict[str, NDArray[np.float32]]:
    """Returns outputs of these shapes that join into this table for every image. Prototypes are zero."""
    outputs = {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}
    own_axes = "BCN" if head.channel_axis == 1 else "BNC"
    if not head.axes or (
        head.axes == (own_axes,) and len(head.outputs[0]) == 1 and head.roles == list(head.widths)
    ):
        outputs[head.outputs[0][0]][:] = table
        return outputs
    # Joining the positions of each output's values shows where they go. Float32 holds them in two digits.
    ends = np.cumsum([math.prod(shape) for shape in shapes.values()])

    def parted(values: NDArray[np.generic]) -> dict[str, NDArray[np.float32]]:
        parts = zip(shapes.items(), np.split(values.astype(np.float32), ends[:-1]), strict=True)
        return {name: part.reshape(shape) for (name, shape), part in parts}

    high, low = (
        joined(parted(digit), head, NUMPY).astype(np.intp) for digit in np.divmod(np.arange(ends[-1]), EXACT)
    )
    values = np.zeros(ends[-1], np.float32)
    values[high * EXACT + low] = table
    return parted(values)


def channels_come_first(axes: Axes) -> bool:
    return axes in ("BCN", "CN", "BCHW")


def _as_list(tensor: Tensor, axes: Axes, width: int, head: Head, ops: Operations) -> Tensor:
    """[B,width,n] where channels come first, and otherwise [B,n,width]."""
    if axes in ("BCN", "BNC"):
        return tensor
    per_cell = head.anchors_per_cell[0] if head.strides else 1
    if axes == "BCHW" and per_cell > 1:
        tensor = ops.transpose(ops.reshape(tensor, [0, per_cell, width, -1]), 0, 2, 1, 3)
    batch = 0 if axes.startswith("B") else 1
    return ops.reshape(tensor, [batch, width, -1] if channels_come_first(axes) else [batch, -1, width])


def _concat(values: Sequence[Tensor], axis: int, ops: Operations) -> Tensor:
    return ops.concat(values, axis) if len(values) > 1 else values[0]
