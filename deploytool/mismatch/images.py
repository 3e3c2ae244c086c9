"""Whether two sets are of the same images. Either may have found nothing in some of them."""

import numpy as np

from deploytool.boxes.geometry import Indices, Mask
from deploytool.boxes.matches import best_matches
from deploytool.mismatch.readings import SAME_IDS
from deploytool.mismatch.sets import NOISE, BoxSet, Mismatch

SAME_IMAGES = "results for the same images"
FEWEST_APART, FEWEST_ELSEWHERE = 4, 6  # of evidence, as `_evidence` counts it
FEW_IN_PLACE, IN_PLACE_IOU = 0.15, 0.6  # two weak models may each find other objects
FEWEST_LACKING, FEWEST_DUE = 5, 3  # images
SHARE_CUT_OFF, SHARE_SCATTERED, BY_CHANCE = 0.1, 0.35, 1e-3


def disjoint(suspect: BoxSet, reference: BoxSet) -> Mismatch | None:
    """Both find objects of the same categories, but never in the same image."""
    if np.isin(suspect.with_boxes, reference.with_boxes).any():
        return None
    if min(_evidence(boxes.count_by_image()) for boxes in _comparable(suspect, reference)) < FEWEST_APART:
        return None
    own, theirs = (boxes.image_ids[boxes.images[0]] for boxes in (suspect, reference))
    return Mismatch(
        f"{suspect.name} and {reference.name} have no image_id in common",
        f"the first of one is {own!r}, and of the other {theirs!r}",
        f"{SAME_IMAGES}, with {SAME_IDS}",
    )


def elsewhere(suspect: BoxSet, reference: BoxSet) -> Mismatch | None:
    """Both find objects of the same categories under the same image ids, but in other places."""
    if (suspect.probes.overlaps(reference.confident)[0] > IN_PLACE_IOU).mean() > FEW_IN_PLACE:
        return None
    own, other = _comparable(suspect, reference)
    possible = np.minimum(own.count_by_image(), other.count_by_image())
    from_either = (
        a[a.overlaps(b)[0] > IN_PLACE_IOU].count_by_image() for a, b in ((own, other), (other, own))
    )
    placed = np.minimum(np.maximum(*from_either), possible)
    if (placed / np.sqrt(possible.clip(1))).sum() > FEW_IN_PLACE * (_evidence(possible) - FEWEST_ELSEWHERE):
        return None
    return Mismatch(
        f"{suspect.name} and {reference.name} are of other images, or in other coordinates",
        f"under the same image ids, only {placed.sum()} of {possible.sum()} boxes are in the same place",
        f"{SAME_IMAGES}, in the pixels of the original image",
    )


def lacking(suspect: BoxSet, reference: BoxSet) -> Mismatch | None:
    """The suspect has no box at all in many images with objects such as it finds in the others."""
    absent = ~np.isin(reference.with_boxes, suspect.with_boxes)
    if suspect.is_complete or absent.sum() < FEWEST_LACKING:
        return None
    objects = reference.confident.of(suspect.confident.categories)
    found = np.zeros(len(objects), np.bool_)
    found[best_matches(objects.boxes_xyxy, objects.groups, suspect.boxes_xyxy, suspect.groups)[0]] = True
    if not found.any():
        return None
    # A weaker model, or a higher threshold, misses those that the reference is less sure of.
    clear = objects.scores >= np.quantile(objects.scores[found], 0.25)
    due, found = objects[clear], found[clear]
    missed = np.setdiff1d(due.with_boxes, suspect.with_boxes)
    cut_off = np.isin(missed, reference.with_boxes[_cut_off(absent)]).sum() >= FEWEST_DUE
    if not (cut_off or _are_too_many(missed, due, found)):
        return None
    return Mismatch(
        f"{suspect.name} lacks images that are in {reference.name}",
        f"it has no box in {absent.sum()} of those {len(absent)}, though {len(missed)} of them, such as "
        f"{due.image_ids[missed[0]]!r}, have objects like those that it finds in the rest",
        SAME_IMAGES,
    )


def _cut_off(absent: Mask) -> Mask:
    """The absent images at either end, if they are a longer run than misses in any order would make."""
    ends = np.logical_and.accumulate(absent) | np.logical_and.accumulate(absent[::-1])[::-1]
    steps = np.arange(ends.sum())
    splits = len(steps) if absent[0] and absent[-1] else 1
    chance = splits * np.prod((absent.sum() - steps) / (len(absent) - steps))
    return np.asarray(ends & (len(steps) >= SHARE_CUT_OFF * len(absent) and chance < BY_CHANCE))


def _are_too_many(missed: Indices, due: BoxSet, found: Mask) -> bool:
    """Whether far more images are missed than the share of the objects that is missed elsewhere explains."""
    # An image is not missed because of one box, so only its further objects say how much is found.
    first = len(np.unique(due.images[found]))
    further = (~np.isin(due.images, missed)).sum() - first
    miss_rate = (further - (found.sum() - first) + 2) / (further + 2)
    expected = (miss_rate ** np.sqrt(due.count_by_image()[due.with_boxes])).sum()
    return bool(len(missed) >= max(2 * expected + FEWEST_LACKING, SHARE_SCATTERED * len(due.with_boxes)))


def _comparable(one: BoxSet, other: BoxSet) -> tuple[BoxSet, BoxSet]:
    """The confident boxes of the categories that both know."""
    one, other = (boxes.confident[boxes.confident.scores > NOISE] for boxes in (one, other))
    return one.of(other.categories), other.of(one.categories)


def _evidence(boxes_by_image: Indices) -> float:
    """The boxes of one image are not independent, so four count as two images of one box."""
    return float(np.sqrt(boxes_by_image).sum())
