"""Precision and recall at each score threshold, and the one to ship."""

import numpy as np

from deploytool.analysis.tuning.results import Curve, Point
from deploytool.boxes.geometry import Indices, Mask
from deploytool.boxes.hits import Hits

THRESHOLDS = np.arange(1, 1000) / 1000
PLOTTED = np.r_[0, 4, 9:999:10]


class Thresholds:
    def __init__(self, hits: Hits, objects: int, thresholds: np.typing.ArrayLike = THRESHOLDS) -> None:
        self._conf = conf = np.asarray(thresholds, np.float64)
        passed = np.searchsorted(conf.astype(np.float32), hits.scores)

        def above(rows: Mask) -> Indices:
            return np.bincount(passed[rows], minlength=len(conf) + 1)[::-1].cumsum()[::-1][1:]

        self._boxes, right = above(~hits.ignored[:, 0]), above(hits.hit[:, 0])
        self._precision, self._recall = right / np.maximum(self._boxes, 1), right / objects
        self._f1 = 2 * right / (self._boxes + objects)
        self._duplicates = above(hits.repeats) / np.maximum(self._boxes, 1)

    def point(self, place: int) -> Point:
        shares = (float(each[place]) for each in (self._precision, self._recall, self._f1, self._duplicates))
        return Point(float(self._conf[place]), int(self._boxes[place]), *shares)

    def best(self, min_precision: float | None) -> Point | None:
        """The best F1, or the best recall at that precision. Of equals, the one in the middle."""
        allowed = self._precision >= (min_precision or 0)
        if min_precision is not None:
            allowed &= self._recall == (self._recall * allowed).max()
        merit = self._f1 * allowed
        equals = np.flatnonzero(merit == merit.max())
        return self.point(equals[len(equals) // 2]) if merit.max() > 0 else None

    def curve(self) -> Curve:
        places = PLOTTED[self._boxes[PLOTTED] > 0]
        return Curve(
            *(
                tuple(each[places].round(4).tolist())
                for each in (self._conf, self._precision, self._recall, self._f1)
            )
        )
