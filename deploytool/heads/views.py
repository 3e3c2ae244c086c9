"""The ways in which an output can be a list of anchors, and the feature pyramids that such lists make."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deploytool.boxes.geometry import Floats, Mask
from deploytool.boxes.outputs import Outputs
from deploytool.boxes.table import channels_come_first
from deploytool.heads.evidence import STRIDES, probability_channels
from deploytool.spec.head import Axes, Family, Size, cells_of

BY_RANK: dict[int, tuple[Axes, ...]] = {3: ("BCN", "BNC"), 4: ("BCHW", "BHWC"), 5: ("BAHWC",)}
ROUNDINGS = ("up", "down")
USUAL_STRIDES_FIRST = sorted(range(2, 513), key=lambda stride: stride // (stride & -stride))
# Those without a gap first, and among them the longer.
STRIDE_SETS = sorted(
    (each for count in range(1, len(STRIDES) + 1) for each in combinations(STRIDES, count)),
    key=lambda each: (each[-1] != each[0] << len(each) - 1, -len(each)),
)


@dataclass(frozen=True, eq=False)
class View:
    name: str
    axes: Axes
    tensor: NDArray[Any]

    def _length(self, axis: str) -> int:
        return self.tensor.shape[self.axes.index(axis)] if axis in self.axes else 1

    @property
    def width(self) -> int:
        return self._length("C")

    @property
    def cells(self) -> Size | None:
        return (self._length("H"), self._length("W")) if "H" in self.axes else None

    @property
    def rows(self) -> int:
        return math.prod(map(self._length, "NAHW"))

    @cached_property
    def channels(self) -> Floats:
        """[width,rows] of the first image."""
        values = (self.tensor[0] if self.axes[0] == "B" else self.tensor).astype(np.float32, copy=False)
        return (
            values.reshape(self.width, -1)
            if channels_come_first(self.axes)
            else values.reshape(-1, self.width).T
        )

    @cached_property
    def probabilities(self) -> Mask:
        return probability_channels(self.channels)

    @cached_property
    def mark(self) -> tuple[bool, float]:
        """Tells two outputs of one shape apart in the same way on every level, whatever their order."""
        return bool(self.probabilities.all()), float(np.median(np.nan_to_num(self.channels).max(0)))


Series = tuple[View, ...]  # one kind of output, by level, finest first


def views_of(outputs: Outputs, size: Size | None, batch: int) -> list[View]:
    def options(shape: tuple[int, ...]) -> Sequence[Axes]:
        if len(shape) == 2:
            return ("BN",) if shape[0] == batch else ("NC", "CN") if batch == 1 else ()
        if shape[2:] == (1, 4):
            return ("BN1C",)
        return BY_RANK.get(len(shape), ()) if size or len(shape) == 3 else ()

    found = (
        View(name, axes, tensor)
        for name, tensor in outputs.items()
        if tensor.size and tensor.dtype.kind in "fi"
        for axes in options(tensor.shape)
    )
    return [
        view
        for view in found
        if not (view.cells and size) or any(_strides((view,), size, each)[0] for each in ROUNDINGS)
    ]


def series_in(views: Sequence[View], rows: Sequence[int] | None = None) -> Iterator[Series]:
    """The outputs that are alike but for their level: on each of theirs, or on those with these `rows`."""
    alike: dict[tuple[Axes, int], dict[int, list[View]]] = {}
    for view in views:
        alike.setdefault((view.axes, view.width), {}).setdefault(view.rows, []).append(view)
    for by_rows in alike.values():
        levels = [by_rows.get(count, []) for count in rows or sorted(by_rows, reverse=True)]
        if len(levels) > 1:
            levels = [sorted(level, key=lambda view: view.mark) if level[1:] else level for level in levels]
        yield from zip(*levels, strict=False)


def pyramid_of(series: Series, family: Family, size: Size) -> dict[str, Any] | None:
    """The strides and the like that give the series its rows, within what the family states."""
    first = series[0]
    for rounding in sorted(ROUNDINGS, key=lambda each: each != family.rounding):
        for per_cell in (family.per_cell,) if family.per_cell or family.anchors else (1, 2, 3):
            if first.cells:
                options = [_strides(series, size, rounding, family.strides)]
            else:
                options = [family.strides] if family.strides else STRIDE_SETS
            for strides in options:
                counts = [len(level) for level in family.anchors] or [per_cell or 1] * len(strides)
                if (
                    all(strides)
                    and family.strides in ((), strides)
                    and _has_rows(series, size, strides, counts, rounding)
                ):
                    by_anchor = first.axes in ("BCHW", "BAHWC")
                    order = (not first.cells and family.order) or ("by-anchor" if by_anchor else "by-cell")
                    return {"strides": strides, "per_cell": per_cell, "rounding": rounding, "order": order}
    return None


def _has_rows(
    series: Series, size: Size, strides: Sequence[int], counts: Sequence[int], rounding: str
) -> bool:
    if len(counts) != len(strides):
        return False
    if series[0].axes in ("BCHW", "BHWC"):  # their anchors are folded into the channels
        return len(set(counts)) == 1
    rows = [
        math.prod(cells_of(size, stride, rounding)) * count
        for stride, count in zip(strides, counts, strict=True)
    ]
    return all(rows) and [view.rows for view in series] in (rows, [sum(rows)])


def _strides(series: Series, size: Size, rounding: str, stated: Sequence[int] = ()) -> tuple[int, ...]:
    """Of maps, with 0 where none fits. A small map fits several, and then doubling is the likeliest."""
    found: list[int] = []
    for view in series:
        options = (
            *stated,
            *(found[-1] << power for power in (1, 2) if found and found[-1]),
            *USUAL_STRIDES_FIRST,
        )
        found.append(
            next((stride for stride in options if cells_of(size, stride, rounding) == view.cells), 0)
        )
    return tuple(found)
