"""The comparisons, in the order that names a cause before its symptoms."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import permutations

import numpy as np

from deploytool.data.labels import CocoId
from deploytool.errors import InputError
from deploytool.mismatch import categories, forms, images, readings
from deploytool.mismatch.sets import BoxSet, Mismatch, number_of, ranked

UNLESS_RIGHT = "; or --no-check, if they are right as they are"
MOST_REFERENCES = 4  # every set is held against these, so that the work grows with the number of sets


def refuse(mismatch: Mismatch | None) -> None:
    if mismatch:
        raise InputError(mismatch.problem, mismatch.evidence, hint=mismatch.hint + UNLESS_RIGHT)


def among(sets: Sequence[BoxSet]) -> Mismatch | None:
    """The first kind of difference that any two show. The set that differs from the most others is named."""
    sets = [boxes for boxes in map(ranked, sets) if len(boxes)]
    references = sorted(sets, key=lambda boxes: -len(boxes.with_boxes))[:MOST_REFERENCES]
    pairs = [pair for pair in permutations(sets, 2) if pair[0] in references or pair[1] in references]
    for compare in (
        _other_units,
        _other_id_types,
        readings.misread,
        readings.rescaled,
        categories.renumbered,
        categories.reordered,
        images.disjoint,
        images.elsewhere,
        images.lacking,
    ):
        if found := [(pair, mismatch) for pair in pairs if (mismatch := compare(*pair))]:
            disputes = Counter(boxes for pair, _ in found for boxes in pair)
            return max(found, key=lambda dispute: disputes[dispute[0][0]])[1]
    return None


def _other_units(suspect: BoxSet, reference: BoxSet) -> Mismatch | None:
    for unit in (forms.normalised, forms.percent):
        if (found := unit(suspect)) and not unit(reference):
            return Mismatch(f"{found.problem}, unlike {reference.name}", found.evidence, found.hint)
    return None


def _other_id_types(suspect: BoxSet, reference: BoxSet) -> Mismatch | None:
    """Names against numbers, or file names against their stems."""
    for field, ids, own, theirs, hint in (
        ("image_id", suspect.image_ids, suspect.with_boxes, reference.with_boxes, readings.SAME_IDS),
        (
            "category_id",
            suspect.category_ids,
            np.unique(suspect.categories),
            np.unique(reference.categories),
            categories.SAME_CATEGORIES,
        ),
    ):
        if np.isin(own, theirs).any():
            continue
        kinds, other_kinds = ({_kind_of(ids[place]) for place in used} for used in (own, theirs))
        if not kinds & other_kinds:
            return Mismatch(
                f"{suspect.name} and {reference.name} have no {field} in common, as they are of other types",
                f"one has such as {ids[own[0]]!r}, and the other such as {ids[theirs[0]]!r}",
                hint,
            )
    return None


def _kind_of(id_: CocoId) -> tuple[bool, bool, bool]:
    """Whether it is a number, has a folder, and has a file's suffix."""
    text = str(id_)
    return number_of(id_) is not None, "/" in text or "\\" in text, bool(re.search(r"\.[A-Za-z]{3,4}$", text))
