"""Whether two sets give the same objects the same category ids."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from deploytool.boxes.geometry import Indices
from deploytool.boxes.matches import best_matches
from deploytool.mismatch.sets import NOISE, SAME_BOX, BoxSet, Mismatch, number_of

SAME_CATEGORIES = "the same category ids in each, as deploytool predict --labels writes them"
# COCO's 80 categories have ids up to 90.
COCO_IDS = tuple(id_ for id_ in range(1, 91) if id_ not in {12, 26, 29, 30, 45, 66, 68, 69, 71, 83})
WINS_PER_LOSS, SHARE_WON = 3, 0.35
FEWEST_WINS, FEWEST_SWAPPED, MOSTLY = 3, 6, 0.75

Pairings = Counter[tuple[int, int]]  # in how many images an object has these two categories


def pairings(suspect: BoxSet, reference: BoxSet) -> Pairings:
    """Where the reference gives an object several categories and one is the suspect's, that one counts."""
    probes = suspect.probes
    targets = reference.confident.on(probes.with_boxes)
    overlap, partner = probes.overlaps(targets)
    agreeing, _, _ = best_matches(probes.boxes_xyxy, probes.groups, targets.boxes_xyxy, targets.groups)
    rows = np.flatnonzero((overlap > SAME_BOX) & (probes.scores > NOISE))
    rows = rows[targets.scores[partner[rows]] > NOISE]
    # Only an object's best box, since a second class on it is no opinion of what it is.
    rows = rows[np.unique(partner[rows], return_index=True)[1]]
    own = probes.categories[rows]
    theirs = np.where(np.isin(rows, agreeing), own, targets.categories[partner[rows]])
    seen = dict.fromkeys(zip(probes.images[rows].tolist(), own.tolist(), theirs.tolist(), strict=True))
    return Counter((ours, other) for _, ours, other in seen)


def renumbered(suspect: BoxSet, reference: BoxSet) -> Mismatch | None:
    """Models also confuse classes, but not by a rule."""
    paired, (own, theirs) = pairings(suspect, reference), _images_by_category(suspect, reference)
    most, best = 0, None
    for rule, mapping in _rules(suspect, reference):
        wins = Counter(
            {pair: count for pair, count in paired.items() if pair[0] != pair[1] == mapping[pair[0]]}
        )
        moved = np.flatnonzero(mapping != np.arange(len(mapping)))
        losses = sum(paired[kind, kind] for kind in moved.tolist())
        needed = max(most, WINS_PER_LOSS * losses, SHARE_WON * min(own[moved].sum(), theirs[moved].sum()))
        # Two categories that follow one rule weigh as much as one in three images.
        if wins.total() + len(wins) > FEWEST_WINS and wins.total() > needed:
            most, best = wins.total(), _mismatch(suspect, reference, wins, f": {rule}")
    return best


def reordered(suspect: BoxSet, reference: BoxSet) -> Mismatch | None:
    """Nor do models confuse all classes, or the same two every time."""
    paired, (own, theirs) = pairings(suspect, reference), _images_by_category(suspect, reference)
    swapped = Counter({pair: count for pair, count in _exclusive(paired).items() if pair[0] != pair[1]})
    if swapped.total() < max(MOSTLY * paired.total(), own.sum() / 3, theirs.sum() / 4):
        # Unless nearly everything differs, a pair counts only if it holds for most objects of both.
        swapped = Counter(
            {
                pair: count
                for pair, count in swapped.items()
                if 2 * count > max(2, own[pair[0]], theirs[pair[1]])
            }
        )
    return _mismatch(suspect, reference, swapped) if swapped.total() >= FEWEST_SWAPPED else None


def _images_by_category(suspect: BoxSet, reference: BoxSet) -> tuple[Indices, Indices]:
    """In how many of the probed images each set has each category."""
    categories = len(suspect.category_ids)
    own, theirs = (
        np.bincount(np.unique(boxes.groups) % categories, minlength=categories)
        for boxes in (suspect.probes, reference.confident.on(suspect.probes.with_boxes))
    )
    return own, theirs


def _rules(suspect: BoxSet, reference: BoxSet) -> Iterator[tuple[str, Indices]]:
    """The usual ways in which the suspect's categories stand for others. -1 is for none that is in use."""
    numbers = list(map(number_of, suspect.category_ids))
    place_of = {number: place for place, number in enumerate(numbers) if number is not None}
    own, theirs = (
        {numbers[place] for place in np.unique(boxes.categories)} for boxes in (suspect, reference)
    )
    rules = {"its ids are one lower, as from 0 against from 1": {number: number + 1 for number in place_of}}
    for first in (0, 1) if theirs <= {*COCO_IDS} else ():
        rule = f"it counts COCO's 80 classes from {first}, against COCO's own ids up to 90"
        rules[rule] = dict(enumerate(COCO_IDS, first))
    for rule, meant in rules.items():
        if own <= meant.keys() and 0 not in theirs:
            by_place = {place_of[ours]: place_of.get(meant[ours], -1) for ours in meant.keys() & place_of}
            yield rule, np.array([by_place.get(place, -1) for place in range(len(numbers))], np.intp)


def _exclusive(paired: Pairings) -> Pairings:
    """The pairs of categories that are each mostly paired with the other."""
    own: Counter[int] = Counter()
    other: Counter[int] = Counter()
    for (ours, theirs), count in paired.items():
        own[ours] += count
        other[theirs] += count
    return Counter(
        {
            (ours, theirs): count
            for (ours, theirs), count in paired.items()
            if count >= MOSTLY * max(own[ours], other[theirs])
        }
    )


def _mismatch(suspect: BoxSet, reference: BoxSet, pairs: Pairings, rule: str = "") -> Mismatch:
    ids = suspect.category_ids
    examples = ", ".join(f"{ids[ours]!r} for {ids[theirs]!r}" for (ours, theirs), _ in pairs.most_common(4))
    return Mismatch(
        f"{suspect.name} and {reference.name} number their categories differently",
        f"on the same objects, the first has {examples}{rule}",
        SAME_CATEGORIES,
    )
