"""The overlap of oriented boxes: ProbIoU, from the Hellinger distance of the Gaussians that fit them."""

from typing import NamedTuple

import numpy as np

from deploytool.boxes.arrays import Operations, Tensor

SMALLEST_SIDE = 1e-4  # keeps the products of a box without area finite


class Gaussian(NamedTuple):
    x: Tensor
    y: Tensor
    width: Tensor
    height: Tensor
    cos: Tensor
    sin: Tensor


def probiou(a: Gaussian, b: Gaussian, ops: Operations) -> Tensor:
    """In each box's own axes, where no term cancels another and thin boxes keep their precision."""

    def at_least(value: Tensor, limit: float) -> Tensor:
        return ops.elementwise("Max", value, ops.constant(limit, np.float32))

    def square(value: Tensor) -> Tensor:
        return value * value

    wa, ha, wb, hb = (at_least(side, SMALLEST_SIDE) for side in (a.width, a.height, b.width, b.height))
    cos, sin = a.cos * b.cos + a.sin * b.sin, a.sin * b.cos - a.cos * b.sin
    # 144 times the determinant of the two covariances' sum. A side's variance is its square over 12.
    spread = (
        square(wa * ha)
        + square(wb * hb)
        + (square(wa * hb) + square(ha * wb)) * square(cos)
        + (square(wa * wb) + square(ha * hb)) * square(sin)
    )
    x, y = a.x - b.x, a.y - b.y
    apart_a, apart_b = (
        square((x * box.cos + y * box.sin) * height) + square((y * box.cos - x * box.sin) * width)
        for box, width, height in ((a, wa, ha), (b, wb, hb))
    )
    alike = ops.elementwise("Sqrt", wa * ha * wb * hb / spread) * 2
    bhattacharyya = alike * ops.elementwise("Exp", (apart_a + apart_b) / spread * -3)
    has_area = (a.width * a.height > 0) & (b.width * b.height > 0)
    return (1 - ops.elementwise("Sqrt", at_least(1 - bhattacharyya, 0))) * ops.cast(has_area, np.float32)
