"""COCO's average precision, for a set of images and for resamples of it."""

from collections.abc import Sequence

import numpy as np
from scipy.sparse import csr_array

from deploytool.boxes.geometry import Doubles, Floats, Indices, Mask, blocks
from deploytool.boxes.hits import NONE, THRESHOLDS, Hits, Objects

RECALLS = np.linspace(0, 1, 101)
COCO_MAX_DETS = 100  # the boxes of one category in one image that pycocotools counts by default


class Sample:
    """Labelled images, each counted as often as a column of `weights` [images,R] says."""

    def __init__(
        self,
        objects: Sequence[Objects],
        images: Indices,
        categories: Indices,
        weights: Floats | None = None,
        max_det: int = COCO_MAX_DETS,
    ) -> None:
        """`images` numbers them from 0, in the order that settles equal scores.

        `max_det` boxes are counted if an image has more objects than COCO's usual number could find.
        """
        self._weights = np.ones((len(images), 1), np.float32) if weights is None else weights
        own = [each.categories[~each.crowds] for each in objects]
        category, image = np.concatenate(own), np.repeat(images, list(map(len, own)))
        judged = np.isin(category, categories[categories != NONE])
        self._categories, place = np.unique(category[judged], return_inverse=True)
        self.objects = len(place)
        crowded = np.bincount(image[judged]).max(initial=0) > COCO_MAX_DETS
        self.max_dets = max(max_det, COCO_MAX_DETS) if crowded else COCO_MAX_DETS
        counts = csr_array(
            (np.ones(len(place)), (place, image[judged])), (len(self._categories), len(images))
        )
        self._positives: Doubles = counts @ self._weights

    def average_precisions(self, hits: Hits) -> Doubles:
        """[R,10], for each IoU threshold: the mean over the categories that have objects."""
        rows = np.flatnonzero(hits.ranks < self.max_dets)
        rows = rows[np.lexsort((hits.images[rows], -hits.scores[rows], hits.categories[rows]))]
        starts, ends = (
            np.searchsorted(hits.categories[rows], self._categories, side) for side in ("left", "right")
        )
        total = np.zeros((self._weights.shape[1], len(THRESHOLDS)))
        for start, end, positives in zip(starts, ends, self._positives, strict=True):
            own = rows[start:end]
            total += self._of_category(hits.images[own], hits.hit[own], hits.ignored[own], positives)
        return np.asarray(total / np.maximum(np.count_nonzero(self._positives, axis=0), 1)[:, None])

    def _of_category(self, images: Indices, hit: Mask, ignored: Mask, positives: Doubles) -> Doubles:
        """Precision peaks only at hits, so the boxes between them are just counted."""
        result = np.zeros((len(positives), len(THRESHOLDS)))
        peaks = np.flatnonzero(hit.any(1))
        if not len(peaks):
            return result
        boxes = self._weight_up_to(peaks, images, np.ones(len(images), np.bool_))
        for level in np.flatnonzero(hit[peaks].any(0)):
            own = hit[peaks, level]
            judged = boxes[own]
            if ignored[:, level].any():
                judged -= self._weight_up_to(peaks[own], images, ignored[:, level])
            for part in blocks(len(positives), len(judged)):
                found = self._weights[images[peaks[own]], part].cumsum(0, np.float64)
                result[part, level] = _area_under(found, judged[:, part], positives[part])
        return result

    def _weight_up_to(self, places: Indices, images: Indices, marked: Mask) -> Floats:
        """[places,R]: of the marked boxes, up to and including each place."""
        ends = np.concatenate([[0], np.cumsum(marked)[places]])
        members = images[marked][: ends[-1]]
        between = csr_array(
            (np.ones(len(members), np.float32), members, ends), (len(places), len(self._weights))
        )
        return np.asarray((between @ self._weights).cumsum(0))


def _area_under(found: Doubles, judged: Floats, positives: Doubles) -> Doubles:
    """The mean, over RECALLS, of the best precision at that recall or a higher one."""
    best = np.maximum.accumulate((found / np.maximum(judged, 1))[::-1])[::-1]
    recall = found / np.maximum(positives, 1)
    nearest = (recall * 100 + 0.5).astype(np.intp)
    reached = nearest + (RECALLS[nearest] <= recall)
    return np.asarray((best * np.diff(reached, axis=0, prepend=0)).sum(0) / len(RECALLS))


def summarised(precisions: Doubles) -> tuple[float, float, float]:
    """AP, AP50 and AP75, from one value for each IoU threshold."""
    return float(precisions.mean()), float(precisions[0]), float(precisions[5])
