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
NOISE_OVERALL, NOISE_IN_A_GROUP = 0.5, 0.7
SIGMAS_OVERALL, SIGMAS_IN_A_GROUP = 2, 3  # of the confidence bound on a median; the groups are many
ENOUGH_IMAGES = 9  # with fewer, the limits widen in proportion
FEWEST_BOXES, FEWEST_IMAGES = 5, 4  # of a group; the tail could fill a smaller one
OVERALL_WINS_BY = 1.25  # a bias of all boxes is the plainer story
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

    def biases(self) -> list[Bias]:
        """Returns the biased groups, first the one that holds the most error."""
        return [bias for _, bias in sorted(self._biases(), key=lambda pair: -pair[0])]

    def _biases(self) -> Iterator[tuple[float, Bias]]:
        """Yields each group's bias that is beyond its limit, after the squared error that it holds in all."""
        quantities = [name for name in self._errors[0] if self._floor(name)] if self._errors else []
        if not quantities:
            return
        expected, actual = (Detections.joined(side) for side in zip(*self._pairs, strict=True))
        image = np.repeat(np.arange(len(self._pairs)), [len(side) for side, _ in self._pairs])
        columns = [np.concatenate([errors[name] for errors in self._errors]) for name in quantities]
        errors = np.nan_to_num(np.stack(columns, 1))
        # A logit's error moves a high score by a smaller share than a low one.
        is_score = np.array(quantities) == SCORE
        weighted = errors / np.where(is_score, 1.1 - expected.scores.clip(0, 1)[:, None], 1)

        confident = expected.scores > CONFIDENT
        for band, factor in ((confident, 1), (~confident, FAINT_FACTOR)):
            if band.sum() < FEWEST_BOXES:
                continue
            noise = _spread(weighted[band])
            floors = factor * np.array([self._floor(name) for name in quantities], np.float32)
            for phrase, class_index, members in self._groups(expected):
                rows, overall = np.flatnonzero(members & band), not phrase and class_index is None
                images = len(run_starts(image[rows]))
                if len(rows) < FEWEST_BOXES or not (overall or images >= FEWEST_IMAGES):
                    continue
                share, sigmas = (
                    (NOISE_OVERALL, SIGMAS_OVERALL) if overall else (NOISE_IN_A_GROUP, SIGMAS_IN_A_GROUP)
                )
                limits = floors + share * np.maximum(noise, _spread(weighted[rows]))
                excess = (
                    _least_median(weighted[rows], image[rows], sigmas)
                    / limits
                    / max(1, ENOUGH_IMAGES / images)
                )
                if excess[column := int(excess.argmax())] > 1:
                    median = float(np.median(errors[rows, column]))
                    bias = Bias(
                        quantities[column], median, phrase, class_index, images, expected[rows], actual[rows]
                    )
                    held = len(rows) * (median / floors[column]) ** 2
                    yield held * (OVERALL_WINS_BY if overall else 1), bias

    def _floor(self, quantity: str) -> float | None:
        return self._tolerances.score_bias if quantity == SCORE else self._tolerances.box_bias_px

    def _groups(self, boxes: Detections) -> Iterator[tuple[str, int | None, Mask]]:
        """Yields for each group its phrase, its class if it is one, and its members."""
        yield "", None, np.ones(len(boxes), np.bool_)
        for class_index in np.unique(boxes.classes).tolist():
            yield "", class_index, boxes.classes == class_index
        size = size_steps(boxes.boxes_xyxy)
        for step in range(len(SIDE_STEPS) + 1):
            yield f"of {size_range(step)}", None, size == step
        x, y = np.nan_to_num(centres(boxes.boxes_xyxy) / self._input_size[::-1]).T
        for name, half in {"left": x < 0.5, "right": x >= 0.5, "top": y < 0.5, "bottom": y >= 0.5}.items():
            yield f"in the {name} half", None, half
        column, row = np.clip([3 * x, 3 * y], 0, 2).astype(np.intp)
        for index, region in enumerate(REGIONS):
            yield f"at the {region}", None, 3 * row + column == index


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
    """Returns each column's standard deviation, which neither the tail nor a bias of many rows inflates.

    For normal errors, a quarter of the distances between two rows are under 0.45 standard deviations.
    """
    distances = np.abs(errors - np.roll(errors, len(errors) // 2, axis=0))
    return np.asarray(np.quantile(distances, 0.25, axis=0) / 0.45)


def _least_median(errors: Floats, image: Indices, sigmas: float) -> Floats:
    """Returns how far from 0 each column's median is at least.

    The boxes of one image are not independent, so an image has one vote, which is its median.
    """
    starts = run_starts(image)
    ends = np.append(starts[1:], len(image))
    ranked = np.stack([column[np.lexsort([column, image])] for column in errors.T], 1)
    votes = np.sort((ranked[(starts + ends - 1) // 2] + ranked[(starts + ends) // 2]) / 2, axis=0)
    rank = max(0, math.floor((len(votes) - sigmas * math.sqrt(len(votes))) / 2))
    return np.asarray(np.maximum(votes[rank], -votes[-1 - rank]))
