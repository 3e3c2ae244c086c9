"""Pairing the boxes of two runs, one to one."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from deploytool.boxes.detections import Detections
from deploytool.boxes.geometry import Floats, Indices, iou
from deploytool.boxes.neighbours import BoxIndex, reach_of
from deploytool.compare.closeness import close_boxes, corner_slack, score_slack
from deploytool.spec.tolerances import SAME_OBJECT_IOU, Tolerances


@dataclass(frozen=True, eq=False)
class Matching:
    expected: Indices
    actual: Indices
    iou: Floats

    def leftovers(self, expected: Detections, actual: Detections) -> tuple[Detections, Detections]:
        """The missing boxes and the extra ones."""
        return expected.without(self.expected), actual.without(self.actual)


def match(expected: Detections, actual: Detections, tolerances: Tolerances) -> Matching:
    """As many pairs of alike boxes as there can be, and among those the highest total IoU."""
    return _one_to_one(expected, actual, *_alike(expected, actual, tolerances))


def match_objects(expected: Detections, actual: Detections) -> Matching:
    """Pairs the boxes of the same objects one to one, whatever their scores."""
    return _one_to_one(expected, actual, *same_object_pairs(expected, actual))


def same_object_pairs(expected: Detections, actual: Detections) -> Indices:
    """Returns [2,pairs]: the rows of all boxes of one class that overlap enough to be one object."""
    pairs = [np.empty((2, 0), np.intp)]
    for rows, columns in _nearby_of_one_class(expected, actual, margin=0):
        same = iou(expected.boxes_xyxy[rows], actual.boxes_xyxy[columns]) >= SAME_OBJECT_IOU
        pairs.append(np.stack([rows[same], columns[same]]))
    return np.concatenate(pairs, axis=1)


def _nearby_of_one_class(
    expected: Detections, actual: Detections, margin: Floats | float
) -> Iterator[tuple[Indices, Indices]]:
    """Yields pairs of rows, among them all of one class whose boxes come within `margin` of each other."""
    index = BoxIndex(reach_of(actual.boxes_xyxy))
    for rows, columns in index.blocks_near(reach_of(expected.boxes_xyxy, margin)):
        row, column = np.nonzero(expected.classes[rows, None] == actual.classes[columns])
        yield rows[row], columns[column]


def _one_to_one(expected: Detections, actual: Detections, rows: Indices, columns: Indices) -> Matching:
    overlap = iou(expected.boxes_xyxy[rows], actual.boxes_xyxy[columns])
    contested = (np.bincount(rows)[rows] > 1) | (np.bincount(columns)[columns] > 1)
    contest = np.flatnonzero(contested)
    winners = contest[_assign(rows[contest], columns[contest], overlap[contest])]
    pairs = np.concatenate([np.flatnonzero(~contested), winners])
    return Matching(rows[pairs], columns[pairs], overlap[pairs])


def _alike(expected: Detections, actual: Detections, tolerances: Tolerances) -> tuple[Indices, Indices]:
    """The pairs of one class whose scores and corners are within tolerance."""
    pairs = [np.empty((2, 0), np.intp)]
    with np.errstate(all="ignore"):
        slack, margin = (
            score_slack(expected.scores, tolerances),
            corner_slack(expected.boxes_xyxy, tolerances),
        )
    for rows, columns in _nearby_of_one_class(expected, actual, margin[:, :2]):
        level = np.abs(expected.scores[rows] - actual.scores[columns]) <= slack[rows]
        rows, columns = rows[level], columns[level]
        close = close_boxes(expected.boxes_xyxy[rows], actual.boxes_xyxy[columns], tolerances)
        pairs.append(np.stack([rows[close], columns[close]]))
    rows, columns = np.concatenate(pairs, axis=1)
    return rows, columns


def _assign(rows: Indices, columns: Indices, overlap: Floats) -> Indices:
    """Which of the given pairs make the best one-to-one matching."""
    if not len(rows):
        return rows
    from scipy.optimize import linear_sum_assignment  # slow to load, and seldom needed

    (row_ids, row), (column_ids, column) = (np.unique(ids, return_inverse=True) for ids in (rows, columns))
    pair = np.full((len(row_ids), len(column_ids)), -1)
    pair[row, column] = np.arange(len(rows))
    worth = np.zeros(pair.shape)
    # One more pair is worth more than any sum of IoUs.
    worth[row, column] = len(row_ids) + 1 + np.nan_to_num(overlap).astype(np.float64)
    chosen = pair[linear_sum_assignment(worth, maximize=True)]
    return np.asarray(chosen[chosen >= 0])
