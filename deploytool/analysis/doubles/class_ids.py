"""Which class each category id of a results file stands for."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from deploytool.boxes.geometry import Indices
from deploytool.boxes.hits import NONE
from deploytool.data.labels import CocoId, PerImageLabels, id_order
from deploytool.data.names import BACKGROUND, numbered_names, read_names
from deploytool.data.results import places
from deploytool.data.truth import GroundTruth
from deploytool.errors import InputError
from deploytool.mismatch.categories import COCO_IDS, pairings
from deploytool.mismatch.sets import BoxSet, ranked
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
    count = len(names)
    ids = _class_ids(found, labelled, names, request) if first is None else range(first, first + count)
    counted = f"which is none of the {count} classes, counted from {first or 0}"
    return names, in_order[_among(found, ids, counted)]


def _among(found: BoxSet, ids: Sequence[CocoId], otherwise: str) -> Indices:
    known = places(found.category_ids, ids)
    if (known == NONE).any():
        raise InputError(
            f"{found.name} has the category_id {found.category_ids[int(known.argmin())]!r}, {otherwise}",
            hint="--labels with the file that the ids come from; or --first-category, if they count classes",
        )
    return known[found.categories]


def _class_ids(
    found: BoxSet, labelled: BoxSet | None, names: Sequence[str], request: Request
) -> Sequence[int]:
    """Returns each class's id: from 0 as `predict` counts, from 1 as Ultralytics does, or a dataset's."""
    from_zero = range(len(names))
    numberings = [from_zero, range(1, len(names) + 1), *_skipping_ids(names, request)]
    # Each one that fits, by the classes that it makes of the ids in use. Those that agree on them are one.
    readings = {tuple(places(found.category_ids, ids).tolist()): ids for ids in numberings}
    readings = {classes: ids for classes, ids in readings.items() if NONE not in classes}
    if len(readings) < 2:
        return next(iter(readings.values()), from_zero)
    if labelled is not None:
        agreeing = {classes: _agreeing(found, labelled, np.array(classes)) for classes in readings}
        for classes, ids in readings.items():
            # Only the ids on which two readings differ can tell them apart.
            if all(
                agreeing[classes][differ].sum()
                >= max(FEWEST_AGREEING, CLEARLY_MORE * agreeing[rival][differ].sum())
                for rival in readings.keys() - {classes}
                for differ in [np.not_equal(classes, rival)]
            ):
                return ids
    if names[0].strip("_").lower() == BACKGROUND and from_zero in readings.values():
        return from_zero
    place = int(np.ptp(list(readings), axis=0).astype(bool).argmax())
    meanings = " or ".join(repr(names[kind]) for kind in sorted({classes[place] for classes in readings}))
    whose = "COCO's" if numberings[-1] == COCO_IDS else "a dataset's"
    may_skip = any(NONE not in places(found.category_ids, ids) for ids in numberings[2:])
    raise InputError(
        f"{found.name} does not show how its category ids count the classes",
        f"its id {found.category_ids[place]} could be {meanings}"
        + f"; they may be {whose} own ids, which skip numbers" * may_skip,
        hint="--first-category 0 (as deploytool predict counts) or 1 (as Ultralytics does), "
        "or --labels with the COCO file that the ids come from",
    )


def _skipping_ids(names: Sequence[str], request: Request) -> list[Sequence[int]]:
    """Returns the ids of --names if they skip numbers, or else COCO's if there are 80 classes."""
    given = numbered_names(request.names or ())
    ids = tuple(given)
    if given and list(given.values()) == list(names[: len(given)]) and ids[-1] > len(ids) - (ids[0] == 0):
        return [ids]
    return [COCO_IDS] if len(names) == len(COCO_IDS) else []


def _agreeing(found: BoxSet, labelled: BoxSet, classes: Indices) -> Indices:
    """Counts, for each id, how often its boxes lie on an object of the class that it is taken for."""
    read = replace(found, category_ids=labelled.category_ids, categories=classes[found.categories])
    paired = pairings(ranked(read[found.images != NONE]), ranked(labelled))
    return np.array([paired[kind, kind] for kind in classes.tolist()])
