"""Box geometry as graph nodes, in the reference's order of operations so that both round alike."""

from dataclasses import dataclass

import numpy as np

from deploytool.boxes.geometry import TINY
from deploytool.boxes.neighbours import ORIENTED_REACH
from deploytool.boxes.oriented import Gaussian, probiou
from deploytool.graph.builder import Value


def field_rows(oriented: bool = False) -> tuple[int, ...]:
    return (2, 2, 1, 1, *[1, 1] * oriented)


@dataclass(frozen=True)
class Boxes:
    """The first axis of each field holds its components. The other axes broadcast."""

    low: Value
    high: Value
    area: Value
    group: Value
    cos: Value | None = None
    sin: Value | None = None

    @classmethod
    def of(cls, table: Value, oriented: bool = False) -> "Boxes":
        return cls(*table.builder.split(table, field_rows(oriented), axis=0))

    def gaussian(self) -> Gaussian:
        centre, size = (self.low + self.high) * 0.5, self.high - self.low
        (x, y), (width, height) = (pair.builder.split(pair, [1, 1], axis=0) for pair in (centre, size))
        return Gaussian(x, y, width, height, self.cos, self.sin)

    def reach_across(self) -> tuple[Value, Value]:
        """Returns the left and right ends of `reach_of`, for fields of two axes."""
        left, right = self.low.pick(0, axis=0), self.high.pick(0, axis=0)
        margin = (self.high - self.low).max(0, keep=False) * ORIENTED_REACH + 1 if self.cos else 1
        return left - margin, right + margin

    def shorter_side(self) -> Value:
        width, height = self.low.builder.split(self.high - self.low, [1, 1], axis=0)
        return width.minimum(height)


def box_table(
    boxes_xyxy: Value, scores: Value, groups: Value, pixel_offset: bool, angles: Value | None = None
) -> Value:
    """[rows,B,M]: the fields of `Boxes`, in one tensor so that one gather picks them all."""
    builder = scores.builder
    corners = boxes_xyxy.transpose(2, 0, 1).where(scores > 0)  # a NaN in an unused row would spread
    low, high = builder.split(corners, [2, 2], axis=0)
    area = _area(high - low, pixel_offset).maximum(TINY)
    turns = [angles.where(scores > 0).apply(op).unsqueeze(0) for op in ("Cos", "Sin")] if angles else []
    return builder.concat([corners, area, groups.cast(np.float32).unsqueeze(0), *turns], axis=0)


def to_cxcywh(boxes_xyxy: Value, axis: int) -> Value:
    low, high = boxes_xyxy.builder.split(boxes_xyxy, [2, 2], axis)
    return boxes_xyxy.builder.concat([(low + high) * 0.5, high - low], axis)


def iou(a: Boxes, b: Boxes, pixel_offset: bool) -> Value:
    """0 between boxes of different groups."""
    if a.cos:
        overlap: Value = probiou(a.gaussian(), b.gaussian(), a.cos.builder)
        return overlap.where(a.group.equals(b.group) & (overlap > 0))
    shared = _area(a.high.minimum(b.high) - a.low.maximum(b.low), pixel_offset)
    return shared / (a.area + b.area - shared) * a.group.equals(b.group).cast(np.float32)


def centre_penalty(a: Boxes, b: Boxes) -> Value:
    """The squared distance of the centres over the squared diagonal of the enclosing box."""
    distance = (a.low + a.high) * 0.5 - (b.low + b.high) * 0.5
    diagonal = a.high.maximum(b.high) - a.low.minimum(b.low)
    return _squared_length(distance) / (_squared_length(diagonal) + TINY)


def _area(size: Value, pixel_offset: bool) -> Value:
    width, height = size.builder.split((size + 1 if pixel_offset else size).apply("Relu"), [1, 1], axis=0)
    return width * height


def _squared_length(pair: Value) -> Value:
    x, y = pair.builder.split(pair * pair, [1, 1], axis=0)
    return x + y
