"""What the judgements of one candidate add up to, in constant memory."""

import math
from collections import Counter
from collections.abc import Callable, Iterator

import numpy as np

from deploytool.boxes.detections import Detections
from deploytool.boxes.geometry import Floats
from deploytool.boxes.twins import overlap_with_an_earlier_rival
from deploytool.compare.judging import Judgement
from deploytool.compare.reasons import Reason
from deploytool.parity.results import SCORE_BINS, Counts, Distributions, Drift, Finding, Observed
from deploytool.spec.suppression import Suppression

FEWEST_EXCUSES = 2  # one swap of near ties leaves a box unmatched on each side
CLASS_TIE_SHARE = 0.2  # of the budget: to final boxes, agnostic and multi-label NMS look just like these
LEAN_SIGMAS = 3.3  # fair coins lean further once in a thousand runs


class Tally:
    def __init__(self, spec: Suppression) -> None:
        self.spec, self.counts, self.drift = spec, Counts(), Drift()
        self.reference, self.candidate = Observed(), Observed()
        self.reasons = Counter[Reason]()
        self._scores = np.zeros((2, SCORE_BINS), np.int64)
        self._box_counts = Counter[tuple[int, int]]()
        self._matched_by_class, self._tied_by_class = Counter[int](), Counter[int]()

    def add(self, judged: Judgement) -> None:
        expected, actual, pairs = judged.expected, judged.actual, judged.pairs
        self._note_drift(expected[pairs.expected], actual[pairs.actual], pairs.iou)
        for observed, bins, side in zip(
            (self.reference, self.candidate), self._scores, (expected, actual), strict=True
        ):
            self._observe(observed, side)
            steps = np.clip(np.nan_to_num(side.scores), 0, 1) * SCORE_BINS
            bins += np.bincount(np.minimum(steps.astype(np.intp), SCORE_BINS - 1), minlength=SCORE_BINS)
        self._box_counts[len(expected), len(actual)] += 1
        self.reasons.update(judged.why_missing + judged.why_extra)
        self._matched_by_class.update(expected.classes[pairs.expected].tolist())
        self._tied_by_class.update(
            judged.missing.classes[[why.endswith("-tie") for why in judged.why_missing]].tolist()
        )

        counts, missing = self.counts, judged.why_missing.count("real")
        counts.reference += len(expected)
        counts.candidate += len(actual)
        counts.matched += len(pairs.iou)
        counts.missing += missing
        counts.extra += judged.real - missing
        counts.excused += judged.unmatched - judged.real
        counts.excused_missing += len(judged.missing) - missing
        counts.differing_images += bool(judged.real)

    def distributions(self) -> Distributions:
        reference, candidate = map(tuple, self._scores.tolist())
        return Distributions(
            reference, candidate, tuple((*pair, count) for pair, count in sorted(self._box_counts.items()))
        )

    def findings(self, excused_share: float, proven: bool) -> Iterator[Finding]:
        """Excuses are `proven` when a raw head bore them out."""
        counts = self.counts
        if counts.differing_images:
            message = (
                f"{counts.missing} missing and {counts.extra} extra, on {counts.differing_images} images"
            )
            yield Finding(
                "boxes-differ", message, "see the diagnosis, and the worst images in an --html report"
            )
            return
        budget = max(FEWEST_EXCUSES if excused_share else 0, math.floor(excused_share * counts.reference))
        # A class that is always taken for another, or always moved, would hide in the budget of the whole.
        unsteady = [
            kind for kind, tied in self._tied_by_class.items() if tied > max(1, self._matched_by_class[kind])
        ]
        if counts.excused > budget:
            message = (
                f"{counts.excused} boxes differ at a threshold or tie; rounding explains at most {budget}"
            )
            yield Finding(
                "too-many-excuses", message, "look for a shifted threshold; with few images, use more"
            )
        elif abs(2 * counts.excused_missing - counts.excused) > LEAN_SIGMAS * math.sqrt(counts.excused):
            message = (
                f"{counts.excused_missing} of {counts.excused} excused boxes are missing, not about half"
            )
            yield Finding(
                "excuses-lean", message, "look for a shifted threshold, or scores that are all a little off"
            )
        elif (
            not proven
            and (ties := self.reasons["class-tie"]) > CLASS_TIE_SHARE * excused_share * counts.reference
        ):
            message = f"{ties} boxes differ as if two classes were tied, which is more than rounding explains"
            yield Finding("too-many-excuses", message, "a reference with a raw head, which can tell")
        elif unsteady and not proven:
            message = f"most boxes of class {min(unsteady)} were excused as near ties"
            yield Finding(
                "too-many-excuses", message, "look for a wrong class or box; with few images, use more"
            )
        elif counts.reference and not counts.matched:
            yield Finding("nothing-matched", "every box was excused and none was matched", "more images")

    def _note_drift(self, expected: Detections, actual: Detections, overlap: Floats) -> None:
        drift = self.drift
        drift.lowest_iou = _extreme(min, drift.lowest_iou, overlap)
        drift.score = _extreme(max, drift.score, np.abs(expected.scores - actual.scores))
        drift.box_px = _extreme(max, drift.box_px, np.abs(expected.boxes_xyxy - actual.boxes_xyxy))

    def _observe(self, observed: Observed, detections: Detections) -> None:
        observed.lowest_score = _extreme(min, observed.lowest_score, detections.scores)
        if len(detections):
            highest = float(overlap_with_an_earlier_rival(detections, self.spec).max())
            observed.highest_iou = max(observed.highest_iou or 0, highest)
        observed.most_boxes = max(observed.most_boxes, len(detections))


def _extreme(pick: Callable[[list[float]], float], so_far: float | None, values: Floats) -> float | None:
    numbers = values[np.isfinite(values)].tolist() + ([] if so_far is None else [so_far])
    return pick(numbers) if numbers else None
