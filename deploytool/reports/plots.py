"""The marks of the HTML page's plots, in a frame of 100 by 100 whose origin is at the top left."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from deploytool.parity.results import Distributions

Tick = tuple[float, str]  # the share of the axis, and its label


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
class Scores:
    reference: str  # the points of a stepped line
    candidate: str
    ticks: Sequence[Tick]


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


def score_plot(distributions: Distributions) -> Scores:
    top, ticks = _axis(max(*distributions.reference_scores, *distributions.candidate_scores))

    def steps(bins: Sequence[int]) -> str:
        corners = (
            f"{100 * (index + side) / len(bins):g},{100 - 100 * count / top:.2f}"
            for index, count in enumerate(bins)
            for side in (0, 1)
        )
        return " ".join(["0,100", *corners, "100,100"])

    return Scores(steps(distributions.reference_scores), steps(distributions.candidate_scores), ticks)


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
