"""Joining a head's outputs into one table, with a row for every anchor of every level."""

from collections.abc import Mapping, Sequence

import numpy as np

from deploytool.boxes.arrays import Operations, Tensor
from deploytool.spec.head import Axes, Head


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
