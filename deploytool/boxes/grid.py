"""Where on its feature map each anchor lies. Worked out from its index, so that few anchors cost little."""

from functools import cached_property

import numpy as np

from deploytool.boxes.arrays import Operations, Tensor
from deploytool.spec.head import Head


class Grid:
    def __init__(self, head: Head, image: Tensor, ops: Operations) -> None:
        """`image` is the input's width and height, as integers."""
        self._head, self._ops = head, ops
        self._strides, self._per_cell = ops.constant(head.strides), ops.constant(head.anchors_per_cell)
        slack = self._strides - 1 if head.rounding == "up" else self._strides * 0
        self._across, self._down = (
            ops.elementwise("Div", side + slack, self._strides) for side in ops.split(image, [1, 1], 0)
        )
        self._counts = self._across * self._down * self._per_cell

    @cached_property
    def anchors(self) -> Tensor:
        """[1]: how many there are."""
        return self._ops.total(self._counts, 0)

    def locate(self, index: Tensor) -> dict[str, Tensor]:
        """For indices [B,1,M], the variables of a head's formulas, as [B,2,M] or [B,1,M]."""
        head, ops = self._head, self._ops
        earlier = ops.constant(np.tri(len(head.strides), k=-1))
        starts = ops.total(earlier * self._counts, 1)
        level = ops.total(ops.cast(index >= starts, np.int64), 1) - 1
        within = index - ops.pick(ops.reshape(starts, [-1]), level)
        across, down = ops.pick(self._across, level), ops.pick(self._down, level)
        if max(head.anchors_per_cell) == 1:
            cell, anchor = within, within * 0
        elif head.order == "by-anchor":
            anchor, cell = self._divide(within, across * down)
        else:
            cell, anchor = self._divide(within, ops.pick(self._per_cell, level))
        row, column = self._divide(cell, across)
        found = {
            "cell": ops.concat([column, row], 1),
            "cells": ops.concat([across, down], 1),
            "stride": ops.pick(self._strides, level),
        }
        if head.anchors:
            place = ops.pick(ops.constant(np.cumsum([0, *head.anchors_per_cell[:-1]])), level) + anchor
            sides = np.concatenate(head.anchors).T
            found["anchor"] = ops.concat(
                [ops.pick(ops.constant(each, np.float32), place) for each in sides], 1
            )
        return {name: ops.cast(value, np.float32) for name, value in found.items()}

    def _divide(self, number: Tensor, by: Tensor) -> tuple[Tensor, Tensor]:
        times = self._ops.elementwise("Div", number, by)
        return times, number - times * by
