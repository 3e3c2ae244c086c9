"""The images that differ most, with their boxes."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from deploytool.boxes.detections import Detections
from deploytool.boxes.geometry import iou
from deploytool.compare.judging import Judgement
from deploytool.compare.reasons import Reason
from deploytool.data.images import ImageFile
from deploytool.parity.results import Box, ImageDifference

IMAGES_KEPT = 20
BOXES_KEPT = 300


class Gallery:
    def __init__(self) -> None:
        self._kept: dict[bool, list[tuple[ImageFile, Judgement]]] = {True: [], False: []}

    def add(self, file: ImageFile, judged: Judgement) -> None:
        if judged.unmatched:
            kept = self._kept[bool(judged.real)]
            kept.append((file, judged))
            kept.sort(key=lambda each: -(each[1].real or each[1].unmatched))
            del kept[IMAGES_KEPT:]

    def images(self, real: bool) -> tuple[ImageDifference, ...]:
        return tuple(_difference(*each) for each in self._kept[real])


def _difference(file: ImageFile, judged: Judgement) -> ImageDifference:
    expected, actual, pairs = judged.expected, judged.actual, judged.pairs
    in_reference = _boxes(judged.missing, judged.why_missing, expected[pairs.expected], actual)
    in_candidate = _boxes(judged.extra, judged.why_extra, actual[pairs.actual], expected)
    missing = judged.why_missing.count("real")
    return ImageDifference(
        image=file.name,
        path=None if file.path == Path() else file.path,
        reference_boxes=len(expected),
        candidate_boxes=len(actual),
        missing=missing,
        extra=judged.real - missing,
        excused=judged.unmatched - judged.real,
        best_missing=next((box for box in in_reference if box.reason == "real"), None),
        best_extra=next((box for box in in_candidate if box.reason == "real"), None),
        in_reference=in_reference,
        in_candidate=in_candidate,
    )


def _boxes(
    unmatched: Detections, reasons: Sequence[Reason], matched: Detections, other_side: Detections
) -> tuple[Box, ...]:
    unmatched, matched, other_side = (each.upright() for each in (unmatched, matched, other_side))
    order = np.lexsort([-unmatched.scores, np.array(reasons, str) != "real"])
    rows: list[tuple[Detections, int, Reason | None]] = [(unmatched, row, reasons[row]) for row in order]
    rows += [(matched, row, None) for row in range(len(matched))]
    return tuple(
        Box(
            tuple(source.boxes_xyxy[row].tolist()),
            float(source.scores[row]),
            int(source.classes[row]),
            float(iou(source.boxes_xyxy[row], other_side.boxes_xyxy).max(initial=0)),
            reason,
        )
        for source, row, reason in rows[:BOXES_KEPT]
    )
