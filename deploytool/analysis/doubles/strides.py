"""Which feature maps answer for the same object."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from deploytool.analysis.doubles.results import StridePair
from deploytool.boxes.arrays import NUMPY
from deploytool.boxes.geometry import Floats, Indices, centres, sides
from deploytool.boxes.grid import Grid
from deploytool.heads.detector import RawHead
from deploytool.heads.evidence import grid_of
from deploytool.spec.head import Head

FITTING = 0.9  # of the boxes lie where their cells are


@dataclass(eq=False)
class _Layout:
    strides: Floats  # of each anchor
    cells: Floats  # [N,2]: their centres in pixels
    fitting: int = 0
    pairs: Counter[tuple[int, int]] = field(default_factory=Counter)


class StrideTally:
    """A decoded head does not say how its anchors are laid out, so the usual ways are held to its boxes."""

    def __init__(self) -> None:
        self._layouts: list[_Layout] | None = None
        self._boxes = 0

    def add(
        self, output: RawHead, anchors: Indices, boxes_xyxy: Floats, better: Indices, worse: Indices
    ) -> None:
        if self._layouts is None:
            self._layouts = _layouts_of(output)
        self._boxes += len(anchors)
        for layout in self._layouts:
            strides = layout.strides[anchors]
            off = np.abs(layout.cells[anchors] - centres(boxes_xyxy))
            near = (off <= sides(boxes_xyxy) / 2 + 2 * strides[:, None]).all(1)
            layout.fitting += len(near) if output.head.has_grid else int(near.sum())
            both = np.sort([strides[better], strides[worse]], axis=0).astype(np.intp)
            layout.pairs.update(zip(*both.tolist(), strict=True))

    def pairs(self) -> tuple[StridePair, ...] | None:
        best = max(self._layouts or (), key=lambda layout: layout.fitting, default=None)
        if best is None or best.fitting < FITTING * self._boxes:
            return None
        return tuple(StridePair(*each) for each in best.pairs.most_common())


def _layouts_of(output: RawHead) -> list[_Layout]:
    head, count = output.head, output.tensor.shape[2 - output.head.channel_axis]
    heads: list[Head] = [head] if head.has_grid else []
    if not heads and (grid := grid_of(count, output.size)):
        heads = [
            head.changed(strides=strides, per_cell=grid.anchors_per_cell, order=order)
            for strides in (grid.strides, grid.strides[::-1])
            for order in ("by-anchor", "by-cell")
        ]
    located = (
        Grid(each, np.array(output.size[::-1]), NUMPY).locate(np.arange(count)[None, None]) for each in heads
    )
    return [_Layout(each["stride"][0, 0], ((each["cell"] + 0.5) * each["stride"])[0].T) for each in located]
