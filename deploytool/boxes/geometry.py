"""Geometry of xyxy boxes. The last axis holds the four coordinates; the others broadcast."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Indices = NDArray[np.intp]
Mask = NDArray[np.bool_]


def sides(boxes: Floats) -> Floats:
    return boxes[..., 2:] - boxes[..., :2]


def area(boxes: Floats) -> Floats:
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def well_formed(boxes: Floats) -> Mask:
    """Finite and not inverted. A box of zero area is well formed."""
    with np.errstate(all="ignore"):
        size = sides(boxes)
    return np.asarray(((size >= 0) & (size < np.inf)).all(-1))


def iou(a: Floats, b: Floats) -> Floats:
    """Zero-area boxes give 0. Rounds as ONNX Runtime does, so that both agree on a threshold."""
    with np.errstate(all="ignore"):
        width = np.minimum(a[..., 2], b[..., 2]) - np.maximum(a[..., 0], b[..., 0])
        height = np.minimum(a[..., 3], b[..., 3]) - np.maximum(a[..., 1], b[..., 1])
        shared = np.maximum(width, 0) * np.maximum(height, 0)
        return np.where(shared > 0, shared / (area(a) + area(b) - shared), np.float32(0))


def blocks(rows: int, columns: int) -> list[slice]:
    """Slices of rows that keep a table of all pairs to about a million entries at a time."""
    step = max(1, 2**20 // max(1, columns))
    return [slice(start, start + step) for start in range(0, rows, step)]
