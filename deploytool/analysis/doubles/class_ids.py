"""Which class each category id of a results file stands for."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from deploytool.analysis.mismatch.categories import COCO_IDS, pairings
from deploytool.analysis.mismatch.sets import BoxSet, number_of, ranked
from deploytool.boxes.geometry import Indices
from deploytool.boxes.hits import NONE
from deploytool.data.labels import CocoId, PerImageLabels, id_order
from deploytool.data.names import BACKGROUND, read_names
from deploytool.data.results import places
from deploytool.data.truth import GroundTruth
from deploytool.errors import InputError
from deploytool.spec.options import Request

FEWEST_AGREEING, CLEARLY_MORE = 2, 3


def classes_of(
    found: BoxSet, labelled: BoxSet | None, truth: GroundTruth | None, request: Request, first: int | None
) -> tuple[Sequence[str], Indices]:
    """The names of the classes, and each box's class. With labels, the classes are their categories.

    `first` is the id of the first class, if the user stated it.
    """
    if truth:
        own = truth.labels.categories
        names: Sequence[str] = [category.name.strip() or str(category.id) for category in own]
        if first is None and not isinstance(truth.labels, PerImageLabels):
            return names, _among(found, [category.id for category in own], "which the labels lack")
        in_order = np.array(sorted(range(len(own)), key=lambda place: id_order(own[place].id)), np.intp)
    elif request.names is not None:
        names = read_names(request.names)
        in_order = np.arange(len(names))
    elif first is None:
        return list(map(str, found.category_ids)), found.categories
    else:
        raise InputError("--first-category has no effect without --names or --labels", hint="one of them")
    first = _first_id(found, labelled, names) if first is None else first
    counted = f"which is none of the {len(names)} classes, counted from {first}"
    return names, in_order[_among(found, range(first, first + len(names)), counted)]


def _among(found: BoxSet, ids: Sequence[CocoId], otherwise: str) -> Indices:
    known = places(found.category_ids, ids)
    if (known == NONE).any():
        raise InputError(
            f"{found.name} has the category_id {found.category_ids[int(known.argmin())]!r}, {otherwise}",
            hint="--labels with the file that the ids come from; or --first-category, if they count classes",
        )
    return known[found.categories]


def _first_id(found: BoxSet, labelled: BoxSet | None, names: Sequence[str]) -> int:
    """0, as `predict` counts, or 1, as Ultralytics and COCO do. Ids that fit neither give 0."""
    numbers = set(map(number_of, found.category_ids))
    if not numbers or not numbers <= set(range(1, len(names) + 1)):
        return 0
    if labelled is not None:
        agreeing = [_agreeing(found, labelled, first) for first in (0, 1)]
        for first in (0, 1):
            if agreeing[first] >= max(FEWEST_AGREEING, CLEARLY_MORE * agreeing[1 - first]):
                return first
    # COCO's own ids skip some numbers, so for its classes the last id proves nothing.
    may_be_coco = len(names) == len(COCO_IDS) and numbers <= {*COCO_IDS}
    if len(names) in numbers and not may_be_coco:
        return 1
    if names[0].strip("_").lower() == BACKGROUND:
        return 0
    lowest = min(filter(None, numbers))
    readings = " or ".join(map(repr, names[lowest - 1 : lowest + 1]))
    raise InputError(
        f"{found.name} does not show how its category ids count the classes",
        f"there is no id 0, and its id {lowest} could be {readings}"
        + "; or they are COCO's own ids, which skip numbers" * may_be_coco,
        hint="--first-category 0 (as deploytool predict counts) or 1 (as Ultralytics does), "
        "or --labels with the COCO file that the ids come from",
    )


def _agreeing(found: BoxSet, labelled: BoxSet, first: int) -> int:
    """How often a box has the class of the object that it lies on, if the ids count from `first`."""
    kind = places(found.category_ids, range(first, first + len(labelled.category_ids)))[found.categories]
    read = replace(found, category_ids=labelled.category_ids, categories=kind)
    paired = pairings(ranked(read[(kind != NONE) & (found.images != NONE)]), ranked(labelled))
    return sum(count for (ours, theirs), count in paired.items() if ours == theirs)
