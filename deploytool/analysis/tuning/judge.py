"""The figures of each setting."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np

from deploytool.analysis.tuning import bootstrap
from deploytool.analysis.tuning.bench import Bench
from deploytool.analysis.tuning.results import Point, Scored
from deploytool.analysis.tuning.thresholds import Thresholds
from deploytool.boxes.geometry import Doubles
from deploytool.boxes.precision import Sample, summarised
from deploytool.progress import Progress
from deploytool.spec.frozen import as_flags
from deploytool.spec.suppression import Suppression

MOST_THREADS = 4  # each holds one setting's boxes, and Python's share of the work does not spread further
VARIED = ("nms", "iou", "sigma", "agnostic", "multi_label", "class_group", "merge_iou")


@dataclass(frozen=True)
class Judge:
    bench: Bench
    sample: Sample
    min_precision: float | None

    def all(self, specs: Sequence[Suppression], progress: Progress) -> list[Scored]:
        """Against the first."""
        pool, scored = ThreadPoolExecutor(min(MOST_THREADS, os.cpu_count() or 1)), []
        try:
            for each in pool.map(self._one, specs):
                scored.append(each)
                progress(len(scored), len(specs))
        finally:
            pool.shutdown(cancel_futures=True)
        precisions = np.array([resamples for _, resamples in scored])
        gains = precisions - precisions[0]
        enough = self.bench.labelled_images >= bootstrap.FEWEST_IMAGES
        return [
            replace(each, gain=gain, gain_interval=(gain - margin, gain + margin) if enough else None)
            for (each, _), gain, margin in zip(
                scored, gains[:, 0].tolist(), bootstrap.margins(gains).tolist(), strict=True
            )
        ]

    def point(self, spec: Suppression) -> Point:
        return Thresholds(self.bench.hits(spec), self.sample.objects, [spec.conf]).point(0)

    def _one(self, spec: Suppression) -> tuple[Scored, Doubles]:
        """Also gives the AP of each resample."""
        hits = self.bench.hits(spec)
        precisions, thresholds = self.sample.average_precisions(hits), Thresholds(hits, self.sample.objects)
        chosen = thresholds.best(self.min_precision)
        # Weak boxes are merged into strong ones, so a higher threshold does more than drop them.
        if chosen and spec.merge_iou is not None:
            chosen = self.point(spec.at(chosen.conf))
            chosen = chosen if chosen.precision >= (self.min_precision or 0) else None
        flags = as_flags({name: value for name, value in spec.in_effect().items() if name in VARIED})
        return Scored(
            flags, spec, *summarised(precisions[0]), 0, None, chosen, thresholds.curve()
        ), precisions.mean(1)
