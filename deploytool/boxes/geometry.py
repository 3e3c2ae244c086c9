"""Geometry of xyxy boxes. The last axis holds the four coordinates and perhaps an angle; others broadcast."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from deploytool.boxes.arrays import NUMPY
from deploytool.boxes.oriented import Gaussian, probiou

Floats = NDArray[np.float32]
Doubles = NDArray[Any]  # float64, which the functions here keep
Indices = NDArray[np.intp]
Mask = NDArray[np.bool_]


TINY = 1e-30  # keeps 0 / 0 at 0, and is lost in any other sum
LONGEST_SIDE = 1e18  # areas and squared diagonals still fit in float32


def sides(boxes: Floats) -> Floats:
    return boxes[..., 2:4] - boxes[..., :2]


def centres(boxes: Floats) -> Floats:
    return (boxes[..., :2] + boxes[..., 2:4]) / 2


def to_cxcywh(boxes_xyxy: Floats) -> Floats:
    return np.hstack([centres(boxes_xyxy), sides(boxes_xyxy)])


def from_cxcywh(boxes: Floats) -> Floats:
    return np.hstack([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2])


def outlines(boxes: Floats) -> Floats:
    """[M,4,2]: the corners of oriented boxes. An angle turns x towards y."""
    x, y = (sides(boxes)[:, None] / 2 * np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]], np.float32)).transpose(
        2, 0, 1
    )
    cos, sin = np.cos(boxes[:, 4:]), np.sin(boxes[:, 4:])
    return np.asarray(centres(boxes)[:, None] + np.stack([x * cos - y * sin, x * sin + y * cos], -1))


def area(boxes: Floats, pixel_offset: bool = False) -> Floats:
    return (boxes[..., 2] - boxes[..., 0] + pixel_offset) * (boxes[..., 3] - boxes[..., 1] + pixel_offset)


def well_formed(boxes: Floats) -> Mask:
    """Not inverted, and of a finite size. A box of zero area is well formed."""
    with np.errstate(all="ignore"):
        size = sides(boxes)
        return np.asarray(((size >= 0) & (size < np.float32(LONGEST_SIDE))).all(-1))


def intersection(a: Floats, b: Floats, pixel_offset: bool = False) -> Floats:
    width = np.minimum(a[..., 2], b[..., 2]) - np.maximum(a[..., 0], b[..., 0]) + pixel_offset
    height = np.minimum(a[..., 3], b[..., 3]) - np.maximum(a[..., 1], b[..., 1]) + pixel_offset
    return np.asarray(np.maximum(width, 0) * np.maximum(height, 0))


def iou(a: Floats, b: Floats, pixel_offset: bool = False) -> Floats:
    """Zero-area boxes give 0. Rounds as ONNX Runtime does, so that both agree on a threshold."""
    with np.errstate(all="ignore"):
        if a.shape[-1] > 4 and b.shape[-1] > 4:
            return np.asarray(np.nan_to_num(probiou(_gaussian(a), _gaussian(b), NUMPY)), np.float32)
        shared = intersection(a, b, pixel_offset)
        union = area(a, pixel_offset) + area(b, pixel_offset) - shared
        return np.where(shared > 0, shared / union, np.float32(0))


def _gaussian(boxes: Floats) -> Gaussian:
    (x, y), (width, height) = (np.moveaxis(each, -1, 0) for each in (centres(boxes), sides(boxes)))
    return Gaussian(x, y, width, height, np.cos(boxes[..., 4]), np.sin(boxes[..., 4]))


def centre_penalty(a: Floats, b: Floats) -> Floats:
    """The squared distance of the centres over the squared diagonal of the enclosing box."""
    with np.errstate(all="ignore"):
        distance = centres(a) - centres(b)
        diagonal = np.maximum(a[..., 2:4], b[..., 2:4]) - np.minimum(a[..., :2], b[..., :2])
        return np.asarray((distance * distance).sum(-1) / ((diagonal * diagonal).sum(-1) + TINY))


def blocks(rows: int, columns: int) -> list[slice]:
    """Slices of rows that keep a table of all pairs to about a million entries at a time."""
    step = max(1, 2**20 // max(1, columns))
    return [slice(start, start + step) for start in range(0, rows, step)]
