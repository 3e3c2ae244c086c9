"""The images that differ most, with their boxes."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from deploytool.boxes.detections import Detections
from deploytool.boxes.geometry import iou
from deploytool.compare.judging import UNEXCUSED, Judgement, describe_change
from deploytool.compare.reasons import Reason
from deploytool.data.images import ImageFile
from deploytool.parity.results import Box, ImageDifference
from deploytool.spec.tolerances import Tolerances

IMAGES_KEPT = 20
BOXES_KEPT = 300


class Gallery:
    def __init__(self, tolerances: Tolerances) -> None:
        self._tolerances = tolerances
        self._kept: dict[bool, list[tuple[ImageFile, Judgement]]] = {True: [], False: []}

    def add(self, file: ImageFile, judged: Judgement) -> None:
        if judged.unmatched:
            kept = self._kept[bool(judged.real)]
            kept.append((file, judged))
            kept.sort(key=lambda each: (-each[1].real, -each[1].tail, -each[1].unmatched))
            del kept[IMAGES_KEPT:]

    def images(self, real: bool) -> tuple[ImageDifference, ...]:
        return tuple(_difference(*each, self._tolerances) for each in self._kept[real])


def _difference(file: ImageFile, judged: Judgement, tolerances: Tolerances) -> ImageDifference:
    expected, actual, pairs = judged.expected, judged.actual, judged.pairs
    rows, columns = judged.changed.expected.tolist(), judged.changed.actual.tolist()
    changes = [
        describe_change(judged.missing[[row]], judged.extra[[column]], tolerances)
        for row, column in zip(rows, columns, strict=True)
    ]
    in_reference = _boxes(
        judged.missing,
        judged.why_missing,
        dict(zip(rows, changes, strict=True)),
        expected[pairs.expected],
        actual,
    )
    in_candidate = _boxes(
        judged.extra,
        judged.why_extra,
        dict(zip(columns, changes, strict=True)),
        actual[pairs.actual],
        expected,
    )

    def best(boxes: Sequence[Box], changed: bool) -> Box | None:
        worst = "real" if judged.real else "tail"
        return next((box for box in boxes if box.reason == worst and bool(box.change) == changed), None)

    missing, extra, changed = judged.count("real")
    return ImageDifference(
        image=file.name,
        path=None if file.path == Path() else file.path,
        reference_boxes=len(expected),
        candidate_boxes=len(actual),
        missing=missing,
        extra=extra,
        changed=changed,
        tail=judged.tail,
        excused=judged.excused,
        best_missing=best(in_reference, changed=False),
        best_extra=best(in_candidate, changed=False),
        best_changed=best(in_reference, changed=True),
        in_reference=in_reference,
        in_candidate=in_candidate,
    )


def _boxes(
    unmatched: Detections,
    reasons: Sequence[Reason],
    changes: Mapping[int, str],
    matched: Detections,
    other_side: Detections,
) -> tuple[Box, ...]:
    unmatched, matched, other_side = (each.upright() for each in (unmatched, matched, other_side))
    order = np.lexsort([-unmatched.scores, *(np.array(reasons, str) != why for why in UNEXCUSED)])
    rows: list[tuple[Detections, int, Reason | None]] = [(unmatched, row, reasons[row]) for row in order]
    rows += [(matched, row, None) for row in range(len(matched))]
    return tuple(
        Box(
            tuple(source.boxes_xyxy[row].tolist()),
            float(source.scores[row]),
            int(source.classes[row]),
            float(iou(source.boxes_xyxy[row], other_side.boxes_xyxy).max(initial=0)),
            reason,
            changes.get(row) if reason else None,
        )
        for source, row, reason in rows[:BOXES_KEPT]
    )
