"""How many of a sample's boxes rounding may move beyond the tolerances, or flip on a threshold."""

import math
from collections import Counter

import numpy as np

from deploytool.compare.bias import CONFIDENT, FAINT_FACTOR
from deploytool.compare.judging import UNEXCUSED, Judge, Judgement

FEWEST_EXCUSES = 2  # one swap of near ties leaves a box unmatched on each side
COUNT_SIGMAS = 3
CLASS_TIE_SHARE = 0.2  # of the budget: to final boxes, agnostic and multi-label NMS look just like these
LEAN_SIGMAS = 3.3  # fair coins lean further once in a thousand runs
LEAN_SHARE = 0.1  # of the flips, or of their budget, may lean for the bias that rounded weights have


def allowance(share: float, boxes: int) -> int:
    """Returns the share of the boxes plus what chance may add, so more images exceed it no more often."""
    expected = share * boxes
    return math.floor(FEWEST_EXCUSES + expected + COUNT_SIGMAS * math.sqrt(expected)) if share else 0


class Budgets:
    """Counts the differences that are no fault one by one, but are one in numbers."""

    def __init__(self, judge: Judge) -> None:
        self._tolerances = tolerances = judge.tolerances
        bias = (tolerances.score_bias or 0) * (1 if judge.spec.conf >= CONFIDENT else FAINT_FACTOR)
        self._just_above_conf = judge.spec.conf * (1 + bias)
        self._boxes = self._tail = self._on_conf = 0
        self._excused, self._faint_weight = 0.0, 1 if judge.spec.conf >= CONFIDENT else 1 / FAINT_FACTOR
        self._unsteadiest = np.zeros(2)  # one image's tail, and one image's excused boxes
        self._missing, self._extra = Counter[str](), Counter[str]()
        self._matched_by_class, self._tied_by_class = Counter[int](), Counter[int]()

    def add(self, judged: Judgement) -> None:
        count = len(judged.expected)
        self._boxes += count
        self._tail += judged.tail
        sides = (judged.missing, judged.why_missing), (judged.extra, judged.why_extra)
        scores = np.concatenate(
            [boxes.scores[~np.isin(np.array(why, str), UNEXCUSED)] for boxes, why in sides]
        )
        # The background has many near ties, most of all where an image is padded.
        excused = float(np.where(scores > CONFIDENT, 1, self._faint_weight).sum())
        self._excused += excused
        # The boxes of one image are not independent, so a single unsteady image does not count in full.
        self._unsteadiest = np.maximum(self._unsteadiest, np.minimum([judged.tail, excused], count // 2))
        self._on_conf += int((judged.expected.scores < self._just_above_conf).sum())
        self._missing.update(judged.why_missing)
        self._extra.update(judged.why_extra)
        self._matched_by_class.update(judged.expected.classes[judged.pairs.expected].tolist())
        tied = [reason.endswith("-tie") for reason in judged.why_missing]
        self._tied_by_class.update(judged.missing.classes[tied].tolist())

    def long_tail(self) -> str | None:
        """Says so if more boxes are beyond the tolerances than rounding explains."""
        share = self._tolerances.tail_share
        most = allowance(share, self._boxes) + int(self._unsteadiest[0])
        if self._tail <= most:
            return None
        return (
            f"{self._tail} of {self._boxes} boxes are beyond the tolerances; rounding explains at most {most}"
        )

    def too_many_excuses(self, proven: bool) -> str | None:
        """Says so if more boxes flipped than rounding explains. A raw head makes the excuses `proven`."""
        share = self._tolerances.excused_share
        most = allowance(share, self._boxes) + (int(self._unsteadiest[1]) if share else 0)
        if self._excused > most:
            return f"{self._excused:.0f} boxes differ at a threshold or tie; rounding explains at most {most}"
        if proven:
            return None
        ties = self._missing["class-tie"] + self._extra["class-tie"]
        if ties > allowance(CLASS_TIE_SHARE * share, self._boxes):
            return f"{ties} boxes differ as if two classes were tied, which is more than rounding explains"
        # A class that is always taken for another, or always moved, would hide in the budget of the whole.
        for class_index, tied in sorted(self._tied_by_class.items()):
            if tied > max(FEWEST_EXCUSES, self._matched_by_class[class_index]):
                return f"most boxes of class {class_index} were excused as near ties"
        return None

    def lean(self) -> str | None:
        """Says so if the boxes that flipped are nearly all missing, or nearly all extra."""
        on_overlaps = self._missing["iou-threshold"], self._extra["iou-threshold"], 0
        for missing, extra, biased in (
            (self._missing.total(), self._extra.total(), self._on_conf),
            on_overlaps,
        ):
            flips = missing + extra
            allowed = max(
                min(biased, LEAN_SHARE * self._tolerances.excused_share * self._boxes), LEAN_SHARE * flips
            )
            if abs(missing - extra) > allowed + LEAN_SIGMAS * math.sqrt(flips):
                return f"{missing} of {flips} excused boxes are missing, not about half"
        return None
