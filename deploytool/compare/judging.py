"""One image: the candidate's boxes against the reference's."""

from dataclasses import dataclass, replace

import numpy as np

from deploytool.boxes.detections import Anchors, Detections
from deploytool.compare.closeness import close_boxes, score_slack
from deploytool.compare.excuses import all_real, explain
from deploytool.compare.matching import Matching, match, match_objects, same_object_pairs
from deploytool.compare.reasons import Reason
from deploytool.spec.suppression import Suppression
from deploytool.spec.tolerances import Tolerances

UNEXCUSED: tuple[Reason, ...] = ("tail", "real")
NO_PAIRS = Matching(np.empty(0, np.intp), np.empty(0, np.intp), np.empty(0, np.float32))


@dataclass(frozen=True, eq=False)
class Judgement:
    expected: Detections
    actual: Detections
    pairs: Matching  # within tolerance
    missing: Detections  # the other boxes of each side
    extra: Detections
    why_missing: list[Reason]
    why_extra: list[Reason]
    changed: Matching = NO_PAIRS  # unexcused rows of `missing` and `extra` that are one object

    @property
    def unmatched(self) -> int:
        return len(self.missing) + len(self.extra)

    @property
    def real(self) -> int:
        return sum(self.count("real"))

    @property
    def tail(self) -> int:
        return sum(self.count("tail"))

    @property
    def excused(self) -> int:
        """The boxes that flipped on a threshold or tie."""
        return sum(reason not in UNEXCUSED for reason in self.why_missing + self.why_extra)

    def count(self, reason: Reason) -> tuple[int, int, int]:
        """Returns how many boxes with that reason are missing, extra and changed."""
        changed = sum(self.why_missing[row] == reason for row in self.changed.expected)
        return self.why_missing.count(reason) - changed, self.why_extra.count(reason) - changed, changed

    def first_change(self, tolerances: Tolerances) -> str | None:
        """Says how a changed box differs, and prefers one that is beyond the ceiling."""
        pairs = zip(self.changed.expected.tolist(), self.changed.actual.tolist(), strict=True)
        pair = min(pairs, key=lambda rows: self.why_missing[rows[0]] != "real", default=None)
        return pair and describe_change(self.missing[[pair[0]]], self.extra[[pair[1]]], tolerances)

    def same_objects(self) -> tuple[Detections, Detections]:
        """Returns the matched and the changed boxes of each side, row by row."""
        expected, actual = self.expected[self.pairs.expected], self.actual[self.pairs.actual]
        if not len(self.changed.iou):
            return expected, actual
        return (
            Detections.joined([expected, self.missing[self.changed.expected]]),
            Detections.joined([actual, self.extra[self.changed.actual]]),
        )


@dataclass(frozen=True)
class Judge:
    spec: Suppression
    tolerances: Tolerances
    may_excuse: bool = True

    def __call__(self, expected: Detections, actual: Detections, anchors: Anchors | None) -> Judgement:
        """`anchors` is the reference's raw head, if it has one."""
        judged = self._within_tolerance(expected, actual, anchors)
        if judged.real and self.may_excuse and self.tolerances.tail_share and not actual.defects():
            judged = self._within_ceiling(judged, anchors)
        return _with_changed_boxes(judged) if judged.real or judged.tail else judged

    def _within_tolerance(
        self, expected: Detections, actual: Detections, anchors: Anchors | None
    ) -> Judgement:
        pairs = match(expected, actual, self.tolerances)
        unmatched = pairs.leftovers(expected, actual)
        reasons = (
            explain((expected, actual), unmatched, anchors, self.spec, self.tolerances)
            if self.may_excuse
            else all_real(unmatched)
        )
        return Judgement(expected, actual, pairs, *unmatched, *reasons)

    def _within_ceiling(self, judged: Judgement, anchors: Anchors | None) -> Judgement:
        """Moves to the tail each real difference that is faint, or that the ceiling explains."""
        # No box acts on a better one, so the boxes above a score can be judged by themselves.
        faint = self.tolerances.faint_score
        spec = self.spec.model_copy(update={"conf": max(self.spec.conf, faint)})
        rows = [np.flatnonzero(side.scores > faint) for side in (judged.expected, judged.actual)]
        wider = Judge(spec, self.tolerances.ceiling())._within_tolerance(
            judged.expected[rows[0]], judged.actual[rows[1]], anchors
        )
        reasons: list[list[Reason]] = []
        for side, other_side, matched, why, confident, matched_wider, why_wider in zip(
            (judged.expected, judged.actual),
            (judged.actual, judged.expected),
            (judged.pairs.expected, judged.pairs.actual),
            (judged.why_missing, judged.why_extra),
            rows,
            (wider.pairs.expected, wider.pairs.actual),
            (wider.why_missing, wider.why_extra),
            strict=True,
        ):
            beyond = np.zeros(len(side), np.bool_)
            beyond[np.delete(confident, matched_wider)] = [reason == "real" for reason in why_wider]
            if self.tolerances.same_object_suffices:
                beyond[same_object_pairs(side, other_side)[0]] = False
            reasons.append(
                [
                    "tail" if reason == "real" and not is_beyond else reason
                    for reason, is_beyond in zip(why, np.delete(beyond, matched), strict=True)
                ]
            )
        return replace(judged, why_missing=reasons[0], why_extra=reasons[1])


def describe_counts(missing: int, extra: int, changed: int, example: str | None) -> str:
    """Returns a phrase such as "2 missing and 1 changed boxes (in one, the score fell by 0.1)"."""
    counts = {"missing": missing, "extra": extra, "changed": changed}
    listed = " and ".join(f"{count} {kind}" for kind, count in counts.items() if count)
    noun = "box" if missing + extra + changed == 1 else "boxes"
    return f"{listed} {noun}" + (f" (in one, {example})" if changed and example else "")


def describe_change(expected: Detections, actual: Detections, tolerances: Tolerances) -> str:
    """Says how one box differs from the reference's box of the same object."""
    gap = float(actual.scores[0] - expected.scores[0])
    changes = []
    if abs(gap) > score_slack(expected.scores[0], tolerances):
        changes.append(f"the score {'rose' if gap > 0 else 'fell'} by {abs(gap):.3g}")
    if not (changes and close_boxes(expected.boxes_xyxy, actual.boxes_xyxy, tolerances)[0]):
        changes.append(f"a corner moved by {np.abs(actual.boxes_xyxy - expected.boxes_xyxy).max():.3g} px")
    return " and ".join(changes)


def _with_changed_boxes(judged: Judgement) -> Judgement:
    """Pairs a missing with an extra box of the same object, so that they count as one difference."""
    why_missing, why_extra = list(judged.why_missing), list(judged.why_extra)
    pairs = match_objects(judged.missing, judged.extra)
    unexcused = np.zeros(len(pairs.iou), np.bool_)
    for pair, (row, column) in enumerate(zip(pairs.expected, pairs.actual, strict=True)):
        for reason in reversed(UNEXCUSED):
            if reason in (why_missing[row], why_extra[column]):
                why_missing[row] = why_extra[column] = reason
                unexcused[pair] = True
                break
    changed = Matching(pairs.expected[unexcused], pairs.actual[unexcused], pairs.iou[unexcused])
    return replace(judged, why_missing=why_missing, why_extra=why_extra, changed=changed)
