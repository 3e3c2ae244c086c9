"""What the judgements of one candidate add up to."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property

import numpy as np

from deploytool.boxes.detections import Detections
from deploytool.boxes.geometry import Floats, iou
from deploytool.boxes.twins import overlap_with_an_earlier_rival
from deploytool.compare.bias import EDGES, SCORE, SIDE_STEPS, Bias, BiasTally, size_range, size_steps
from deploytool.compare.budgets import Budgets
from deploytool.compare.closeness import score_slack
from deploytool.compare.heads import listed_classes
from deploytool.compare.judging import Judge, Judgement, describe_counts
from deploytool.compare.reasons import Reason
from deploytool.parity.results import SCORE_BINS, Counts, Distributions, Drift, Finding, Observed

FEWEST_BEYOND = 4  # images on which only the reference comes that near a threshold
NEAR_SHARE = 0.25  # of a tolerance
SEE_THE_IMAGES = "see the diagnosis, and the worst images in an --html report"


class Tally:
    def __init__(self, judge: Judge, input_size: tuple[int, int]) -> None:
        self._judge, self.counts, self.drift = judge, Counts(), Drift()
        self.reference, self.candidate = Observed(), Observed()
        self.reasons = Counter[Reason]()
        self.budgets, self._biases = Budgets(judge), BiasTally(judge.tolerances, input_size)
        self._scores = np.zeros((2, SCORE_BINS), np.int64)
        self._box_counts = Counter[tuple[int, int]]()
        self._classes: set[int] = set()
        self._sizes: set[int] = set()
        self._first_change: str | None = None
        self._limits_seen: list[tuple[float, float]] = []  # the reference's, for each image

    def add(self, judged: Judgement) -> None:
        sides = expected, actual = judged.expected, judged.actual
        same_objects = judged.same_objects()
        self._note_drift(*same_objects)
        self._biases.add(*same_objects)
        self.budgets.add(judged)
        self._classes.update(expected.classes.tolist())
        self._sizes.update(size_steps(expected.boxes_xyxy).tolist())
        self._limits_seen.append(self._observe(self.reference, expected))
        self._observe(self.candidate, actual)
        for bins, side in zip(self._scores, sides, strict=True):
            steps = np.clip(np.nan_to_num(side.scores), 0, 1) * SCORE_BINS
            bins += np.bincount(np.minimum(steps.astype(np.intp), SCORE_BINS - 1), minlength=SCORE_BINS)
        self._box_counts[len(expected), len(actual)] += 1
        self.reasons.update(judged.why_missing + judged.why_extra)
        self.reasons.subtract(judged.why_missing[row] for row in judged.changed.expected)

        counts, (missing, extra, changed) = self.counts, judged.count("real")
        if changed and not self._first_change:
            self._first_change = judged.first_change(self._judge.tolerances)
        counts.reference += len(expected)
        counts.candidate += len(actual)
        counts.matched += len(judged.pairs.iou)
        counts.missing += missing
        counts.extra += extra
        counts.changed += changed
        counts.tail += judged.tail
        counts.excused += judged.excused
        counts.excused_missing += sum(reason not in ("real", "tail") for reason in judged.why_missing)
        counts.differing_images += bool(judged.real)

    @cached_property
    def biases(self) -> list[Bias]:
        """For after the last image."""
        return self._biases.biases()

    def distributions(self) -> Distributions:
        reference, candidate = map(tuple, self._scores.tolist())
        return Distributions(
            reference, candidate, tuple((*pair, count) for pair, count in sorted(self._box_counts.items()))
        )

    def unseen_classes(self, classes: Sequence[int]) -> tuple[int, ...]:
        """Returns those of which the reference found no box."""
        return tuple(index for index in classes if index not in self._classes)

    def unseen_sizes(self, largest_side: int) -> tuple[str, ...]:
        steps = range(1 + sum(side < largest_side for side in SIDE_STEPS))
        return tuple(size_range(step) for step in steps if step not in self._sizes)

    def findings(
        self, proven: bool, names: Sequence[str] = (), extras_differ: bool = False
    ) -> Iterator[Finding]:
        """Yields the gravest one. Excuses are `proven` when a raw head bore them out."""
        counts = self.counts
        if counts.differing_images:
            boxes = describe_counts(counts.missing, counts.extra, counts.changed, self._first_change)
            message = f"{boxes}, on {counts.differing_images} images"
            yield Finding("boxes-differ", message, SEE_THE_IMAGES)
        elif excess := self.budgets.long_tail():
            yield Finding("boxes-differ", excess, SEE_THE_IMAGES)
        elif self.biases and not (extras_differ and self.biases[0].quantity not in (SCORE, *EDGES)):
            message = f"{describe_bias(self.biases[0], names)}; rounding has no such direction"
            yield Finding("systematic-drift", message, "see the diagnosis")
        elif excess := self.budgets.too_many_excuses(proven):
            hint = "look for a shifted threshold" if proven else "a reference with a raw head, which can tell"
            yield Finding("too-many-excuses", excess, hint)
        elif excess := self.budgets.lean() or (None if extras_differ else self._stricter_threshold()):
            hint = "look for a shifted threshold, or scores that are all a little off"
            yield Finding("excuses-lean", excess, hint)
        elif counts.reference and not counts.matched:
            yield Finding("nothing-matched", "every box was excused and none was matched", "more images")

    def _note_drift(self, expected: Detections, actual: Detections) -> None:
        drift = self.drift
        drift.lowest_iou = _extreme(min, drift.lowest_iou, iou(expected.boxes_xyxy, actual.boxes_xyxy))
        drift.score = _extreme(max, drift.score, np.abs(expected.scores - actual.scores))
        drift.box_px = _extreme(max, drift.box_px, np.abs(expected.boxes_xyxy - actual.boxes_xyxy))

    def _observe(self, observed: Observed, detections: Detections) -> tuple[float, float]:
        """Returns the image's lowest score and highest overlap."""
        observed.lowest_score = _extreme(min, observed.lowest_score, detections.scores)
        observed.most_boxes = max(observed.most_boxes, len(detections))
        if not len(detections):
            return 1, 0
        highest = float(overlap_with_an_earlier_rival(detections, self._judge.spec).max())
        observed.highest_iou = max(observed.highest_iou or 0, highest)
        return float(detections.scores.min()), highest

    def _stricter_threshold(self) -> str | None:
        """Rounding loses some of the boxes near a threshold. A stricter threshold loses them all."""
        tolerances, (scores, overlaps) = self._judge.tolerances, np.array(self._limits_seen).T
        lowest, highest = self.candidate.lowest_score or 1, self.candidate.highest_iou or 0
        images = (scores < lowest - NEAR_SHARE * score_slack(lowest, tolerances)).sum()
        if images >= FEWEST_BEYOND:
            return f"it has no score under {lowest:.4g}, and the reference has on {images} images"
        images = (overlaps > highest + NEAR_SHARE * tolerances.iou).sum()
        if images >= FEWEST_BEYOND and "iou" not in self._judge.spec.idle_fields():
            return (
                f"its boxes overlap by at most {highest:.3g}, and the reference's by more on {images} images"
            )
        return None


def biased_boxes(bias: Bias, names: Sequence[str]) -> str:
    """Returns a phrase such as "boxes of class cat"."""
    if bias.class_index is None:
        return f"boxes {bias.group}".strip()
    return f"boxes of {listed_classes([bias.class_index], names)}"


def describe_bias(bias: Bias, names: Sequence[str]) -> str:
    amount = f"{100 * bias.median:+.2g}%" if bias.quantity == SCORE else f"{bias.median:+.2g} px"
    boxes = f"{len(bias.expected)} {biased_boxes(bias, names)}"
    return f"the {bias.quantity} is off by a median of {amount} in {boxes}, on {bias.images} images"


def _extreme(pick: Callable[[list[float]], float], so_far: float | None, values: Floats) -> float | None:
    numbers = values[np.isfinite(values)].tolist() + ([] if so_far is None else [so_far])
    return pick(numbers) if numbers else None
