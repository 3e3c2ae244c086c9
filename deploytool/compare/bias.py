"""Drift that has a direction. Rounding has none, so a bias is a fault however small each box's share is."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from deploytool.boxes.detections import Detections
from deploytool.boxes.geometry import Floats, Indices, Mask, area, centres, sides
from deploytool.boxes.ragged import run_starts
from deploytool.compare.closeness import SIGMOID_ERROR
from deploytool.spec.tolerances import Tolerances

EDGES = ("left edge", "top edge", "right edge", "bottom edge")
SCORE = "score"
PAIRS_PER_IMAGE = 100
CONFIDENT = 0.25
FAINT_FACTOR = 3  # rounding biases the logits of the background further than those of objects
# Rounded weights are the same in every image. They bias all boxes by a part of the noise of one, and the
# boxes of a class, size or region by more.
NOISE_OVERALL, NOISE_IN_A_GROUP = 0.5, 1.5
SIGMAS = 3  # of the confidence bound on a median, which takes SIGMAS ** 2 images
FEWEST_BOXES, FEWEST_IMAGES = 5, 4  # of a group; the tail could fill a smaller one
SIDE_STEPS = (16, 32, 64, 128, 256)
REGIONS = tuple(
    f"{down} {across}".strip() or "centre"
    for down, across in product(("top", "", "bottom"), ("left", "", "right"))
)


@dataclass(frozen=True, eq=False)
class Bias:
    quantity: str  # SCORE, one of EDGES, or a part of the extras
    median: float  # in pixels, or as a share of the score
    group: str  # as a phrase such as "in the top left"; empty for all boxes and for a class
    class_index: int | None
    images: int
    expected: Detections  # the pairs of the group
    actual: Detections


class BiasTally:
    """Collects pairs of boxes, and tests their errors overall and by class, size and region."""

    def __init__(self, tolerances: Tolerances, input_size: tuple[int, int]) -> None:
        self._tolerances, self._input_size = tolerances, input_size
        self._pairs: list[tuple[Detections, Detections]] = []
        self._errors: list[dict[str, Floats]] = []

    def add(self, expected: Detections, actual: Detections) -> None:
        """Takes one image's pairs, row by row."""
        if len(expected):
            best = np.argsort(-expected.scores)[:PAIRS_PER_IMAGE]
            expected, actual = expected[best], actual[best]
            self._errors.append(_signed_errors(expected, actual))
            self._pairs.append((replace(expected, extras={}), replace(actual, extras={})))

    def strongest(self) -> Bias | None:
        """Returns the bias that is furthest beyond its limit, in the widest group that shows it."""
        if not self._pairs:
            return None
        expected, actual = (Detections.joined(side) for side in zip(*self._pairs, strict=True))
        image = np.repeat(np.arange(len(self._pairs)), [len(side) for side, _ in self._pairs])
        names = [name for name in self._errors[0] if self._floor(name) is not None]
        if not names:
            return None
        errors = np.nan_to_num(
            np.stack([np.concatenate([of[name] for of in self._errors]) for name in names], 1)
        )
        floors = np.array([self._floor(name) for name in names], np.float32)
        # A logit's error moves a high score by a smaller share than a low one.
        weighted = errors / np.where(np.array(names) == SCORE, 1.1 - expected.scores.clip(0, 1)[:, None], 1)

        best: tuple[float, Bias] | None = None
        confident = expected.scores > CONFIDENT
        for band, factor in ((confident, 1), (~confident, FAINT_FACTOR)):
            if not band.any():
                continue
            noise = _spread(weighted[band])
            for phrase, class_index, members in self._groups(expected):
                rows = np.flatnonzero(members & band)
                overall = not phrase and class_index is None
                if len(rows) < FEWEST_BOXES or not (overall or len(set(image[rows])) >= FEWEST_IMAGES):
                    continue
                share = NOISE_OVERALL if overall else NOISE_IN_A_GROUP
                bound, images = _least_median(weighted[rows], image[rows])
                limit = factor * floors * max(1, SIGMAS**2 / images)
                if not (bound > limit).any():
                    continue
                limit += share * np.maximum(noise, _spread(weighted[rows])) * max(1, SIGMAS**2 / images)
                column = int((bound / limit).argmax())
                # The group that holds the most biased boxes describes the fault best.
                median = float(np.median(errors[rows, column]))
                weight = len(rows) * abs(median) / floors[column] / factor * (1.25 if overall else 1)
                if bound[column] > limit[column] and (best is None or weight > best[0]):
                    bias = Bias(
                        names[column], median, phrase, class_index, images, expected[rows], actual[rows]
                    )
                    best = weight, bias
        return best[1] if best else None

    def _floor(self, quantity: str) -> float | None:
        return self._tolerances.score_bias if quantity == SCORE else self._tolerances.box_bias_px

    def _groups(self, boxes: Detections) -> Iterator[tuple[str, int | None, Mask]]:
        yield "", None, np.ones(len(boxes), np.bool_)
        for class_index in np.unique(boxes.classes).tolist():
            yield "", class_index, boxes.classes == class_index
        size = size_steps(boxes.boxes_xyxy)
        for step in range(len(SIDE_STEPS) + 1):
            yield f"of {size_range(step)}", None, size == step
        place = centres(boxes.boxes_xyxy) / self._input_size[::-1]
        for name, half in zip(
            ("left", "top", "right", "bottom"), np.vstack([place.T < 0.5, place.T >= 0.5]), strict=True
        ):
            yield f"in the {name} half", None, half
        across, down = np.clip(place * 3, 0, 2).astype(np.intp).T
        for index, region in enumerate(REGIONS):
            yield f"at the {region}", None, down * 3 + across == index


def size_steps(boxes_xyxy: Floats) -> Indices:
    """Returns for each box the index of its size range, by the square root of its area."""
    return np.searchsorted(np.square(SIDE_STEPS), area(boxes_xyxy), side="right")


def size_range(step: int) -> str:
    if step == len(SIDE_STEPS):
        return f"over {SIDE_STEPS[-1]} px"
    return f"{SIDE_STEPS[step - 1]} to {SIDE_STEPS[step]} px" if step else f"under {SIDE_STEPS[0]} px"


def _signed_errors(expected: Detections, actual: Detections) -> dict[str, Floats]:
    with np.errstate(all="ignore"):
        errors = dict(zip(EDGES, (actual.boxes_xyxy - expected.boxes_xyxy).T, strict=True))
        gap = actual.scores - expected.scores
        errors[SCORE] = np.where(np.abs(gap) > SIGMOID_ERROR, gap / expected.scores, 0).astype(np.float32)
        for name, values in expected.extras.items():
            if name in actual.extras and actual.extras[name].shape == values.shape:
                gap = actual.extras[name] - values
                if name == "keypoints":
                    errors["keypoints' x"], errors["keypoints' y"] = np.median(gap[..., :2], axis=1).T
                elif name == "angles":
                    errors["turned end"] = np.sin(2 * gap) * sides(expected.boxes_xyxy).max(1) / 4
    return errors


def _spread(errors: Floats) -> Floats:
    """Returns each column's standard deviation, estimated so that the tail does not count."""
    return np.asarray(1.48 * np.median(np.abs(errors - np.median(errors, axis=0)), axis=0))


def _least_median(errors: Floats, image: Indices) -> tuple[Floats, int]:
    """Returns how far from 0 each column's median is at least, and on how many images.

    The boxes of one image are not independent, so an image has one vote, which is its median.
    """
    starts = run_starts(image)
    ends = np.append(starts[1:], len(image))
    ranked = np.stack([column[np.lexsort([column, image])] for column in errors.T], 1)
    votes = np.sort((ranked[(starts + ends - 1) // 2] + ranked[(starts + ends) // 2]) / 2, axis=0)
    rank = max(0, math.floor((len(votes) - SIGMAS * math.sqrt(len(votes))) / 2))
    return np.maximum(votes[rank], -votes[-1 - rank]), len(votes)
