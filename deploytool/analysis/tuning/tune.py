"""One run of the model, every setting scored on its candidates, and a recommendation."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from typing_extensions import Unpack

from deploytool.analysis.tuning import bootstrap
from deploytool.analysis.tuning.bench import Bench
from deploytool.analysis.tuning.config import options_for_export, write_config
from deploytool.analysis.tuning.grid import Grid
from deploytool.analysis.tuning.results import SCORE_FLOOR, Point, Scored, Tuning
from deploytool.analysis.tuning.thresholds import Thresholds
from deploytool.analysis.unsuppressed import unsuppressed
from deploytool.boxes.geometry import Doubles
from deploytool.boxes.precision import Sample, summarised
from deploytool.data.batches import Progress
from deploytool.data.images import find_images
from deploytool.data.truth import GroundTruth
from deploytool.errors import InputError
from deploytool.files import PathLike, require_suffix
from deploytool.runs.opening import batches_for, open_subjects
from deploytool.spec.frozen import as_flags
from deploytool.spec.options import Options, parse_options
from deploytool.spec.suppression import Method, Suppression

MOST_THREADS = 4  # each holds one setting's boxes, and Python's share of the work does not spread further
VARIED = ("nms", "iou", "sigma", "agnostic", "multi_label", "class_group", "merge_iou")


def tune(
    model: PathLike,
    images: PathLike,
    labels: PathLike,
    output: PathLike | None = None,
    *,
    methods: Sequence[Method] | None = None,
    ious: Sequence[float] | None = None,
    sigmas: Sequence[float] | None = None,
    min_precision: float | None = None,
    progress: Progress | None = None,
    **options: Unpack[Options],
) -> Tuning:
    """The suppression options are the current setting. `output` is a config file for `export`."""
    request, grid = parse_options(options), Grid(methods or (), ious or (), sigmas or ())
    if min_precision is not None and not 0 < min_precision <= 1:
        raise InputError(
            f"--min-precision is a share up to 1, got {min_precision}", hint="--min-precision 0.9"
        )
    path = Path(output) if output else None
    if path:
        require_suffix(path, "-o", ".toml")
    files = find_images(images)
    truth = GroundTruth(Path(labels), files)
    (given,) = open_subjects([model], request, files, allow_emulated=True)
    if not (raw := unsuppressed(given, request)):
        raise InputError(
            f"'{given.label}' returns final boxes, and tune needs the candidates before them",
            hint="the model without NMS, which deploytool export --strip makes of an ONNX file",
        )
    subject, head, settings = raw
    subject.require_threshold(SCORE_FLOOR)
    categories = truth.categories(settings.names, head)
    specs = grid.settings(_at(settings.suppression, SCORE_FLOOR), head)
    # Both halves take about as long.
    running, scoring = (_half(progress, half) for half in (0, 1))

    bench = Bench(head, truth, categories, specs)
    bench.run(subject, batches_for([subject], files, settings.preprocess, running))
    judge = _Judge(
        bench,
        Sample(bench.objects, truth.numbers, categories, bootstrap.resampled(len(files))),
        min_precision,
    )
    point = judge.point(settings.suppression)
    bench.fit.require(settings.names is not None, point.recall)
    current, *others = judge.all(specs, scoring)
    recommended = _recommended(current, others, min_precision)
    conf = recommended.chosen.conf if recommended.chosen else settings.suppression.conf
    config = options_for_export(_at(recommended.suppression, conf), settings, request)
    if path:
        write_config(path, config)
    notes = {
        f"{len(files)} images are too few to tell a gain from noise": current.gain_interval is None,
        "the model finds none of the labelled objects, so --conf is left as it is": not recommended.chosen,
        "oriented boxes are scored by the upright ones around them": "angles" in head.extras,
    }
    return Tuning(
        model=given.label,
        is_export=subject is not given,
        images=len(files),
        objects=judge.sample.objects,
        settings=settings,
        min_precision=min_precision,
        current=current,
        current_point=point,
        recommended=recommended,
        results=tuple(sorted([current, *others], key=lambda each: -each.ap)),
        config=config,
        path=path,
        warnings=(*subject.facts.objections, *truth.warnings(categories), *filter(notes.get, notes)),
    )


@dataclass(frozen=True)
class _Judge:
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
        enough = sum(not each.crowds.all() for each in self.bench.objects) >= bootstrap.FEWEST_IMAGES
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
            chosen = self.point(_at(spec, chosen.conf))
            chosen = chosen if chosen.precision >= (self.min_precision or 0) else None
        flags = as_flags({name: value for name, value in spec.in_effect().items() if name in VARIED})
        return Scored(
            flags, spec, *summarised(precisions[0]), 0, None, chosen, thresholds.curve()
        ), precisions.mean(1)


def _at(spec: Suppression, conf: float) -> Suppression:
    return spec.model_copy(update={"conf": conf}).without_idle_merge()


def _half(progress: Progress | None, half: int) -> Callable[[int, int], None]:
    return lambda done, total: progress(50 * half + 50 * done // total, 100) if progress else None


def _recommended(current: Scored, others: Sequence[Scored], min_precision: float | None) -> Scored:
    """AP counts boxes that nobody ships, and hardly minds a double one, so it cannot decide alone."""

    def shipped(each: Scored) -> float:
        return 0 if not each.chosen else each.chosen.recall if min_precision else each.chosen.f1

    better = [each for each in others if each.is_better and each.chosen and shipped(each) >= shipped(current)]
    best = max(better, key=lambda each: each.ap, default=current)
    if min_precision and not best.chosen:
        raise InputError(
            f"no score threshold gives a precision of {min_precision}",
            f"the most with the current setting is about {max(current.curve.precision, default=0):.2f}",
            hint="a lower --min-precision",
        )
    return best
