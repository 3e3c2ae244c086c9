"""Runs of unequal length in one flat array, so that many images or classes are handled in one call."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from deploytool.boxes.geometry import Indices


def run_starts(keys: NDArray[Any]) -> Indices:
    """Where each run of equal keys begins."""
    return np.flatnonzero(np.concatenate([np.ones(keys[:1].shape, np.bool_), keys[1:] != keys[:-1]]))


def places_in_run(keys: NDArray[Any]) -> Indices:
    """0, 1, 2 and so on, from the start of each run of equal keys."""
    starts = run_starts(keys)
    return np.arange(len(keys)) - np.repeat(starts, np.diff(starts, append=len(keys)))


def spread(starts: Indices, lengths: Indices) -> tuple[Indices, Indices]:
    """For every member of these ranges, which range it is of, and the member itself."""
    owners = np.repeat(np.arange(len(starts)), lengths)
    return owners, np.arange(len(owners)) + (starts - np.cumsum(lengths) + lengths)[owners]


def by_turn(turns: Indices) -> list[Indices]:
    """The rows of turn 0, those of turn 1 and so on, each in their order."""
    order = np.argsort(turns, kind="stable")
    return np.split(order, run_starts(turns[order]))[1:]
