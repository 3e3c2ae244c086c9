"""Other ways to read a set's boxes. One that fits another set far better than the plain way is the cause."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from deploytool.boxes.geometry import Doubles, Indices, centres, sides
from deploytool.boxes.ragged import run_starts
from deploytool.mismatch.forms import AS_COCO, may_be_corners
from deploytool.mismatch.sets import SAME_BOX, BoxSet, Mismatch, number_of

SAME_IDS = "the same image ids in each, as deploytool predict --labels writes them"
OTHER_IDS = "other ids for the same images"
CLEARLY_BETTER = 0.15  # in IoU
WINS_PER_LOSS, SHARE_WON = 4, 0.2
SURE_MATCH = 0.85
CLEARLY_SCALED = 0.05


@dataclass(frozen=True, eq=False)
class _Reading:
    difference: str
    hint: str
    boxes: BoxSet  # the probes, read this way
    fewest_wins: int  # a reading that is fitted to the boxes needs more than one that is fixed


def misread(suspect: BoxSet, reference: BoxSet) -> Mismatch | None:
    """Tries the other conventions for boxes and image ids."""
    probes = suspect.probes
    boxes, size = probes.boxes_xyxy, sides(probes.boxes_xyxy)
    readings = [
        _moved(probes, "centres (cx, cy, width, height) for its boxes", boxes - np.tile(size / 2, 2), 1),
        _moved(probes, "y before x in its boxes", boxes[:, [1, 0, 3, 2]], 2),
        *(
            _Reading(difference, SAME_IDS, replace(probes, images=images[probes.images]), 2)
            for difference, images in _renumberings(suspect, reference)
        ),
    ]
    if may_be_corners(suspect):
        readings.append(
            _moved(probes, "corners (x1, y1, x2, y2) for its boxes", np.hstack([boxes[:, :2], size]), 1)
        )
    return _best_of(readings, suspect, reference)


def rescaled(suspect: BoxSet, reference: BoxSet) -> Mismatch | None:
    """Tries one scale for all images, and a scale and a shift for each."""
    probes, readings = suspect.probes, []
    if np.abs((scale := _scale(suspect.confident, reference.confident)) - 1).max() > CLEARLY_SCALED:
        difference = "boxes at another image scale ({:.2f} times in x, {:.2f} in y)".format(*1 / scale)
        readings.append(_moved(probes, difference, probes.boxes_xyxy * np.tile(scale, 2), 2))
    for aligned in _aligned(probes, reference.confident):
        difference = "boxes at another image scale, as of a resized or padded image"
        readings.append(_moved(probes, difference, aligned, 3))
    return _best_of(readings, suspect, reference)


def _moved(probes: BoxSet, difference: str, boxes_xyxy: Doubles, fewest_wins: int) -> _Reading:
    return _Reading(difference, AS_COCO, replace(probes, boxes_xyxy=boxes_xyxy), fewest_wins)


def _best_of(readings: Sequence[_Reading], suspect: BoxSet, reference: BoxSet) -> Mismatch | None:
    """Names the reading under which the most boxes of `suspect` come to lie on those of `reference`."""
    probes, targets = suspect.probes, reference.confident
    plain, _ = probes.overlaps(targets.on(probes.with_boxes))
    most, best = 0, None
    for reading in readings:
        there = targets.on(reading.boxes.images)
        overlap, partner = reading.boxes.overlaps(there)
        won = (overlap > SAME_BOX) & (overlap > plain + CLEARLY_BETTER)
        wins, losses = len(set(partner[won])), ((plain > SAME_BOX) & (plain > overlap + CLEARLY_BETTER)).sum()
        possible = np.minimum(reading.boxes.count_by_image(), there.count_by_image()).sum()
        sure_wins = len(set(partner[won & (overlap > SURE_MATCH)]))
        enough = wins > reading.fewest_wins or sure_wins >= reading.fewest_wins
        if enough and wins > max(most, WINS_PER_LOSS * losses, SHARE_WON * possible):
            most = wins
            best = Mismatch(
                f"{suspect.name} has {reading.difference}, unlike {reference.name}",
                f"read that way, {(overlap > SAME_BOX).sum()} of its {len(probes)} best boxes lie on one of "
                f"the other's; as they are, {(plain > SAME_BOX).sum()} do",
                reading.hint,
            )
    return best


def _renumberings(suspect: BoxSet, reference: BoxSet) -> Iterator[tuple[str, Indices]]:
    """For each image, the one that it may stand for. -1 is none."""
    ids, own, other = suspect.image_ids, suspect.with_boxes, reference.with_boxes
    numbers = list(map(number_of, ids))
    place_of = {number: place for place, number in enumerate(numbers) if number is not None}
    ends = [(numbers[own[end]], numbers[other[end]]) for end in (0, -1)]
    shifts = [1, -1, *(ours - theirs for ours, theirs in ends if ours is not None and theirs is not None)]
    for shift in dict.fromkeys(filter(None, shifts)):
        images = [-1 if number is None else place_of.get(number - shift, -1) for number in numbers]
        # A shift that was fitted to one image, and pairs no other, is no rule.
        is_rule = abs(shift) == 1 or np.isin(images, other)[own].sum() > 1
        yield f"image ids that are shifted by {shift:+d}" if is_rule else OTHER_IDS, np.array(images, np.intp)
    if len(own) == len(other):
        by_order = np.full(len(ids), -1)
        by_order[own] = other
        yield OTHER_IDS, by_order


def _scale(own: BoxSet, other: BoxSet) -> Doubles:
    """In x and y: how much farther the boxes of a category reach in the same image of `other`."""
    shared = np.intersect1d(own.groups, other.groups)
    if not len(shared):
        return np.ones(2)
    reaches = np.ones((2, len(shared), 2))
    for reach, boxes in zip(reaches, (own, other), strict=True):
        rows = np.isin(boxes.groups, shared)
        np.maximum.at(reach, np.searchsorted(shared, boxes.groups[rows]), boxes.boxes_xyxy[rows, 2:])
    return np.asarray(np.median(reaches[1] / reaches[0], axis=0))


def _aligned(probes: BoxSet, targets: BoxSet) -> Iterator[Doubles]:
    """The boxes with each image moved, and then also stretched, so that one fits its like in `targets`.

    That one is left where it was, as its fit proves nothing. It is the largest that is its category's best.
    """
    groups, own = np.unique(probes.groups, return_index=True)
    target_groups, theirs = np.unique(targets.groups, return_index=True)
    _, ours_shared, theirs_shared = np.intersect1d(groups, target_groups, True, return_indices=True)
    own, theirs = own[ours_shared], theirs[theirs_shared]
    order = np.lexsort((-sides(probes.boxes_xyxy[own]).min(1), probes.images[own]))
    chosen = order[run_starts(probes.images[own][order])]
    own, theirs = own[chosen], theirs[chosen]
    source, target = probes.boxes_xyxy[own], targets.boxes_xyxy[theirs]
    scale, shift = np.ones((len(probes.image_ids), 2)), np.zeros((len(probes.image_ids), 2))
    for stretch in (np.ones((len(own), 2)), sides(target) / sides(source)):
        scale[probes.images[own]] = stretch
        shift[probes.images[own]] = centres(target) - stretch * centres(source)
        aligned = probes.boxes_xyxy * np.tile(scale[probes.images], 2) + np.tile(shift[probes.images], 2)
        aligned[own] = source
        yield aligned
