"""The marks of the HTML pages' plots, in a frame of 100 by 100 whose origin is at the top left."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from deploytool.parity.results import Distributions

Tick = tuple[float, str]  # the share of the axis, and its label
SHARES: Sequence[Tick] = [(20 * step, f"{step / 5:g}") for step in range(6)]


@dataclass(frozen=True)
class Dot:
    x: float
    y: float
    radius: float
    same: bool
    note: str


@dataclass(frozen=True)
class Counts:
    dots: Sequence[Dot]
    ticks: Sequence[Tick]


@dataclass(frozen=True)
class Lines:
    lines: Sequence[str]  # the points of each
    across: Sequence[Tick]
    up: Sequence[Tick]


def count_plot(distributions: Distributions) -> Counts:
    rows = distributions.box_counts
    top, ticks = _axis(max(max(row[:2]) for row in rows))
    most = max(images for _, _, images in rows)
    dots = [
        Dot(
            100 * ours / top,
            100 - 100 * theirs / top,
            3 + 6 * math.sqrt(images / most),
            ours == theirs,
            f"{ours} and {theirs} boxes: {images} images",
        )
        for ours, theirs, images in rows
    ]
    return Counts(dots, ticks)


def histograms(*series: Sequence[int]) -> Lines:
    """Stepped lines, of equal bins from 0 to 1."""
    top, ticks = _axis(max(map(max, series)))

    def steps(bins: Sequence[int]) -> str:
        corners = (
            ((index + side) / len(bins), count / top) for index, count in enumerate(bins) for side in (0, 1)
        )
        return _points([(0, 0), *corners, (1, 0)])

    return Lines(list(map(steps, series)), SHARES, ticks)


def curves(*series: tuple[Sequence[float], Sequence[float]]) -> Lines:
    """Each from its x and y values, all in 0..1."""
    return Lines([_points(zip(*each, strict=True)) for each in series], SHARES, SHARES)


def intervals(bounds: Sequence[tuple[float, float] | None]) -> list[tuple[float, ...] | None]:
    """The start, middle and end of each, around 0. The few that are far off do not set the scale."""
    reaches = sorted(max(map(abs, each)) for each in bounds if each)
    reach = max(1e-4, 1.1 * reaches[len(reaches) * 9 // 10]) if reaches else 1
    return [
        each and tuple(round(50 + 50 * at / reach, 1) for at in (each[0], sum(each) / 2, each[1]))
        for each in bounds
    ]


def _points(shares: Iterable[tuple[float, float]]) -> str:
    return " ".join(f"{100 * x:.2f},{100 - 100 * y:.2f}" for x, y in shares)


def _axis(largest: int) -> tuple[int, list[Tick]]:
    """Up to five round steps."""
    step = next(
        size
        for power in range(20)
        for size in (10**power, 2 * 10**power, 5 * 10**power)
        if 5 * size >= largest
    )
    top = step * max(1, math.ceil(largest / step))
    return top, [(100 * value / top, str(value)) for value in range(0, top + 1, step)]
