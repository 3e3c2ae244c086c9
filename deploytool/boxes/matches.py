"""Which boxes of two lists lie on each other, for many images in one call and with no table of all pairs."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deploytool.boxes.geometry import Doubles, Indices, centres, iou, sides
from deploytool.boxes.ragged import run_starts, spread

PAIRS_AT_ONCE = 2**18
SLACK = 1e-6  # of a side, so that rounding loses no centre that is on an edge


def centred_in(
    boxes_xyxy: Doubles, groups: Indices, regions_xyxy: Doubles, region_groups: Indices
) -> tuple[Indices, Indices]:
    """Every pair of a box and a region of its group that holds the box's centre.

    Those include the pairs with an IoU of 0.5 or more, and those where the region covers half of the box.
    """
    middle, slack = centres(boxes_xyxy), SLACK * sides(regions_xyxy)
    low, high = regions_xyxy[:, :2] - slack, regions_xyxy[:, 2:] + slack
    places = _places(groups, middle[:, 0])
    order = np.argsort(places)
    first = np.searchsorted(places[order], _places(region_groups, low[:, 0]), "left")
    end = np.searchsorted(places[order], _places(region_groups, high[:, 0]), "right")
    boxes, regions = [np.empty(0, np.intp)], [np.empty(0, np.intp)]
    for region, member in _spread_in_parts(first, np.maximum(end - first, 0)):
        box = order[member]
        within = (low[region, 1] <= middle[box, 1]) & (middle[box, 1] <= high[region, 1])
        boxes.append(box[within])
        regions.append(region[within])
    return np.concatenate(boxes), np.concatenate(regions)


def best_matches(
    boxes_xyxy: Doubles, groups: Indices, others_xyxy: Doubles, other_groups: Indices
) -> tuple[Indices, Indices, Doubles]:
    """Each box with an IoU of 0.5 or more with another of its group, the best such one, and that IoU."""
    box, other = centred_in(boxes_xyxy, groups, others_xyxy, other_groups)
    overlap = iou(boxes_xyxy[box], others_xyxy[other])
    close = np.flatnonzero(overlap >= 0.5)
    close = close[np.lexsort((other[close], -overlap[close], box[close]))]
    best = close[run_starts(box[close])]
    return box[best], other[best], overlap[best]


def clusters_of(first: Indices, second: Indices) -> Indices:
    """A number for each pair, which it shares with those that a chain of common members links it to."""
    from scipy.sparse import coo_array, csgraph  # slow to load, and most commands do without

    members = max(first.max(initial=0), second.max(initial=0)) + 1
    links = coo_array((np.ones(len(first), np.bool_), (first, second)), (members, members))
    return np.asarray(csgraph.connected_components(links, directed=False)[1][first], np.intp)


def _places(groups: Indices, x: Doubles) -> NDArray[Any]:
    """Complex numbers sort by their real part first, so these sort by group and then by x."""
    return np.asarray(groups + 1j * x)


def _spread_in_parts(starts: Indices, lengths: Indices) -> Iterator[tuple[Indices, Indices]]:
    cuts = run_starts(np.cumsum(lengths) // PAIRS_AT_ONCE)[1:]
    for ranges in np.split(np.arange(len(starts)), cuts):
        owners, members = spread(starts[ranges], lengths[ranges])
        yield ranges[owners], members
