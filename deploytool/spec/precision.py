"""Ranking precisions, and telling a model's from those of its layers."""

import math
from collections.abc import Iterable, Sequence
from typing import get_args

from deploytool.spec.tensors import Precision

FINEST_FIRST: tuple[Precision, ...] = get_args(Precision)
PREVAILING_SHARE = 0.25


def coarsest(precisions: Iterable[Precision]) -> Precision:
    return max(precisions, key=FINEST_FIRST.index)


def finest(precisions: Iterable[Precision]) -> Precision:
    return min(precisions, key=FINEST_FIRST.index)


def prevailing(layers: Sequence[Precision]) -> Precision:
    """Returns the coarsest precision that a quarter of the layers have or exceed in coarseness.

    A few coarse layers must not loosen a whole model's tolerances, nor a float head tighten an int8 body's.
    """
    coarsest_first = sorted(layers, key=FINEST_FIRST.index, reverse=True)
    return coarsest_first[math.ceil(PREVAILING_SHARE * len(layers)) - 1]
