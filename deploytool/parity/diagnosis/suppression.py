"""Theories in which the candidate suppresses otherwise than it should."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, get_args

import numpy as np

from deploytool.boxes.detections import Anchors, Detections
from deploytool.boxes.ragged import places_in_run
from deploytool.boxes.suppress import candidates, postprocess, suppress
from deploytool.compare.closeness import close_boxes
from deploytool.compare.matching import match
from deploytool.parity.diagnosis.sample import Case, Theory, count_unmatched
from deploytool.parity.results import Cause, Observed
from deploytool.spec.frozen import as_flags, flag, stated_value
from deploytool.spec.suppression import MOST_BOXES, Method, Suppression
from deploytool.spec.tolerances import Tolerances

REPLACE = "deploytool export --replace puts the right NMS in"
STEPS = [round(0.05 * step, 2) for step in range(1, 20)]
SIGMAS = [0.05, 0.1, 0.2, 0.25, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 1, 2]
CODES = {
    "conf": "score-threshold",
    "iou": "iou-threshold",
    "max_det": "max-det",
    "max_candidates": "max-candidates",
}
SURE_DUPLICATE = 0.9
MOST_CLASSES = 10_000


class Suspects:
    """The theories for one sample, given the settings that the candidate is so far believed to have."""

    def __init__(
        self, cases: Sequence[Case], spec: Suppression, tolerances: Tolerances, seen: Observed
    ) -> None:
        self._cases, self._spec, self._tolerances, self._seen = cases, spec, tolerances, seen
        self._heads = {case: case.anchors or _as_a_head(case, tolerances) for case in cases}

    def __iter__(self) -> Iterator[Theory]:
        """The plainest first, since the first of equally good ones wins."""
        spec, seen = self._spec, self._seen
        yield from self._score_thresholds()
        yield from self._caps()
        yield from self._switches()
        if spec.nms != "none" and (seen.highest_iou or 0) > SURE_DUPLICATE:
            yield self._with("nms-missing", "nothing suppresses its boxes", nms="none")
        if "iou" not in spec.idle_fields():
            iou = self._best_iou(lambda value: self._with("", "", iou=value))
            message = f"its IoU threshold is about {iou:g}, not {spec.iou:g}"
            yield replace(self._with("iou-threshold", message, iou=iou), searched=True)
        yield from self._twice()
        for sigma in SIGMAS if spec.nms == "soft-gaussian" else ():
            message = f"its sigma is about {sigma:g}, not {spec.sigma:g}"
            yield replace(self._with("other-method", message, sigma=sigma), searched=True)
        for method in get_args(Method)[:-1]:
            if method != spec.nms:
                yield self._with(
                    "other-method", f"it suppresses as --nms {method} does, not {spec.nms}", nms=method
                )
        yield from self._candidate_caps()
        yield self._corners_as_sizes()

    def in_the_graph(self, name: str, value: Any) -> Theory:
        """Returns the theory that the setting has the value that the graph shows."""
        if name == "max_per_class":
            return self._cap_per_class(value)
        spoken = {"conf": "score threshold", "iou": "IoU threshold"}.get(name, flag(name))
        message = f"its {spoken} is {value}, not {stated_value(getattr(self._spec, name))}"
        code = (
            ("agnostic" if value else "per-class") if name == "agnostic" else CODES.get(name, "other-method")
        )
        return self._with(code, message, **{name: value})

    def _caps(self) -> Iterator[Theory]:
        """Some photo has the most boxes in any case, so only a count that several reach can be a cap."""
        fewest = 1 if self._cases[0].file is None else 2
        most, expected = self._seen.most_boxes, self._spec.max_det
        reached = sum(len(case.actual) == most < len(case.expected) for case in self._cases)
        if most > expected or (0 < most < expected and reached >= fewest):
            yield self._with(
                "max-det", f"it returns at most {most} boxes an image, not {expected}", max_det=most
            )
        by_class = np.concatenate([np.unique_counts(case.actual.classes).counts for case in self._cases])
        if 0 < (most := int(by_class.max(initial=0))) < expected and (by_class == most).sum() >= fewest:
            yield self._cap_per_class(most)

    def _cap_per_class(self, cap: int) -> Theory:
        def capped(head: Anchors) -> Detections:
            kept = postprocess(head, self._spec.model_copy(update={"max_det": MOST_BOXES}))
            by_class = np.argsort(kept.classes, kind="stable")
            return kept[np.sort(by_class[places_in_run(kept.classes[by_class]) < cap])][: self._spec.max_det]

        message = f"it returns at most {cap} boxes of a class"
        return self._by(Cause("max-per-class", message, REPLACE, cap), capped)

    def _twice(self) -> Iterator[Theory]:
        spec, hint = self._spec, "remove the second NMS; deploytool export --replace leaves one"

        def second(message: str, value: float | None = None, **changes: Any) -> Theory:
            again = spec.model_copy(update=changes)
            cause = Cause("nms-twice", f"NMS is applied twice{message}", hint, value)
            return self._by(cause, lambda head: suppress(postprocess(head, spec), again))

        yield second(", or with half the sigma" if spec.nms == "soft-gaussian" else "")
        yield second(", the second time over all classes", nms="hard", agnostic=True)
        iou = self._best_iou(lambda value: second("", nms="hard", iou=value))
        message = f", the second time as hard NMS with an IoU of about {iou:g}"
        yield replace(second(message, iou, nms="hard", iou=iou), searched=True)

    def _score_thresholds(self) -> Iterator[Theory]:
        lowest = self._seen.lowest_score
        if lowest is None or not 0 < lowest <= 1:
            return
        digits = -math.floor(math.log10(lowest))
        # People choose round numbers, and the lowest score lies a little above theirs.
        for step in (5 * 10 ** -(digits + 1), 10 ** -(digits + 1), 10 ** -(digits + 2), 10 ** -(digits + 4)):
            conf = round(math.floor(lowest / step) * step, digits + 4)
            message = f"its score threshold is about {conf:.3g}, not {self._spec.conf:g}"
            yield self._with("score-threshold", message, conf=conf)

    def _switches(self) -> Iterator[Theory]:
        spec = self._spec
        if spec.agnostic or spec.class_group:
            yield self._with(
                "per-class", "only boxes of one class suppress each other", agnostic=False, class_group=()
            )
        if not spec.agnostic:
            yield self._with("agnostic", "boxes of different classes suppress each other", agnostic=True)
        if spec.multi_label:
            yield self._with("best-class", "an anchor gives only its best class", multi_label=False)
        else:
            yield self._with(
                "multi-label",
                "an anchor gives every class above the threshold, not its best",
                multi_label=True,
            )
        adds = "does not add" if spec.pixel_offset else "adds"
        yield self._with(
            "pixel-offset", f"its IoU {adds} 1 to widths and heights", pixel_offset=not spec.pixel_offset
        )
        for name in ("merge_iou", "small_box", "min_area"):
            if getattr(spec, name):
                unset = Suppression.model_fields[name].default
                yield self._with("other-method", f"it takes no notice of {flag(name)}", **{name: unset})

    def _candidate_caps(self) -> Iterator[Theory]:
        """At least as many as it takes to reach its weakest box."""
        needed, expected = 0, self._spec.max_candidates
        for case in self._cases:
            if case.anchors and len(case.actual):
                ranked = candidates(case.anchors, self._spec)
                reached = match(
                    replace(ranked, scores=ranked.scores * 0),
                    replace(case.actual, scores=case.actual.scores * 0),
                    self._tolerances,
                )
                needed = max(needed, int(reached.expected.max(initial=-1)) + 1)
        for cap in dict.fromkeys(math.ceil(needed / step) * step for step in (100, 10, 1)):
            if 0 < cap < (expected or math.inf):
                message = f"only its best {cap} or so candidates enter NMS, not {expected or 'all'}"
                yield self._with("max-candidates", message, max_candidates=cap)

    def _corners_as_sizes(self) -> Theory:
        def grown(rows: Detections, sign: int) -> Detections:
            low, high = np.hsplit(rows.boxes_xyxy, 2)
            return replace(rows, boxes_xyxy=np.hstack([low, high + sign * low]))

        def misread(head: Anchors) -> Detections:
            ranked = candidates(head, self._spec)
            return grown(suppress(grown(ranked, 1), self._spec), -1)

        message = "its NMS is given corners, and takes them for x, y, width, height, so neighbours vanish"
        return self._by(Cause("nms-box-format", message, f"convert the boxes first; {REPLACE}"), misread)

    def _best_iou(self, theory: Callable[[float], Theory]) -> float:
        def misfit(value: float) -> int:
            return count_unmatched(list(map(theory(value).undo, self._cases)), self._tolerances)

        misfits = {value: misfit(value) for value in STEPS}
        best = [value for value in STEPS if misfits[value] == min(misfits.values())]
        coarse = best[len(best) // 2]
        return min((round(coarse + step / 100, 2) for step in (0, -1, 1, -2, 2, -3, 3, -4, 4)), key=misfit)

    def _with(self, code: str, message: str, **changes: Any) -> Theory:
        spec = self._spec.model_copy(update=changes)
        value = next((each for each in changes.values() if type(each) in (int, float)), None)
        intended = as_flags({name: each for name, each in changes.items() if each != ()})
        cause = Cause(
            code, message, REPLACE + (f"; if it is intended, give {intended}" if intended else ""), value
        )
        return replace(self._by(cause, lambda head: postprocess(head, spec)), spec=spec)

    def _by(self, cause: Cause, boxes_of: Callable[[Anchors], Detections]) -> Theory:
        def undo(case: Case) -> Case:
            head = self._heads[case]
            return case if head is None else replace(case, expected=boxes_of(head))

        return Theory(cause, undo)


def _as_a_head(case: Case, tolerances: Tolerances) -> Anchors | None:
    """With only final boxes, those of both sides stand in for the head."""
    extra = case.leftovers(tolerances)[1]
    rows = Detections.joined([case.expected, extra])
    if rows.defects() or not len(rows) or rows.classes.max() > MOST_CLASSES:
        return None
    scores = np.zeros((len(rows), rows.classes.max() + 1), np.float32)
    for row, (box, score, kind) in enumerate(zip(rows.boxes_xyxy, rows.scores, rows.classes, strict=True)):
        # An extra box in the very place of an earlier one is another class of its anchor.
        same = (
            close_boxes(rows.boxes_xyxy[:row], box, tolerances)
            & (scores[:row, kind] == 0)
            & scores[:row].any(1)
        )
        scores[same.argmax() if row >= len(case.expected) and same.any() else row, kind] = score
    return Anchors(rows.boxes_xyxy, scores, rows.extras)
