"""One run of the model, every setting scored on its candidates, and a recommendation."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from typing_extensions import Unpack

from deploytool.analysis.tuning import bootstrap
from deploytool.analysis.tuning.bench import Bench
from deploytool.analysis.tuning.choice import Choice
from deploytool.analysis.tuning.config import options_for_export, write_config
from deploytool.analysis.tuning.grid import Grid
from deploytool.analysis.tuning.judge import Judge
from deploytool.analysis.tuning.results import SCORE_FLOOR, Scored, Tuning
from deploytool.analysis.unsuppressed import unsuppressed
from deploytool.boxes.precision import Sample
from deploytool.data.images import find_images
from deploytool.data.truth import GroundTruth
from deploytool.errors import InputError
from deploytool.files import PathLike, require_suffix
from deploytool.heads.settings import Settings
from deploytool.mismatch.check import refuse
from deploytool.ownership import is_sealed, require_replaceable
from deploytool.progress import Progress
from deploytool.runs.opening import batches_for, open_subjects
from deploytool.spec.head import Head
from deploytool.spec.options import Options, parse_options
from deploytool.spec.suppression import MOST_BOXES, Method, Suppression
from deploytool.spec.targets import Target, as_run_on, require_expressible

LOW_AP50, MANY_UNJUDGED = 0.05, 0.25
BOXES_PER_OBJECT = 1.5  # false and double boxes take places too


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
    check: bool = True,
    progress: Progress | None = None,
    **options: Unpack[Options],
) -> Tuning:
    """The suppression options are the current setting. `output` is a config file for `export`.

    With `check`, labels that do not fit the model's boxes are refused.
    """
    request, grid = parse_options(options), Grid(methods or (), ious or (), sigmas or ())
    if min_precision is not None and not 0 < min_precision <= 1:
        raise InputError(
            f"--min-precision is a share up to 1, got {min_precision}", hint="--min-precision 0.9"
        )
    path = Path(output) if output else None
    if path:
        require_suffix(path, "-o", ".toml")
        require_replaceable(path, "an unedited config that tune wrote", is_sealed)
    files = find_images(images, request.pixel_range)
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
    contract = given.facts.contract if subject is not given else None
    target = contract.target if contract else None
    most_objects = max(truth.objects(place, None).count(categories) for place in range(len(files)))
    roomy = _with_room_for(most_objects, settings, target)
    specs = grid.settings(roomy.at(SCORE_FLOOR), head, target)
    # Both halves take about as long.
    running, scoring = (_half(progress, half) for half in (0, 1))

    bench = Bench(head, truth, categories, [as_run_on(target or "onnxruntime", spec) for spec in specs])
    bench.run(subject, batches_for([subject], files, settings.preprocess, running))
    sample = Sample(bench.objects, truth.numbers, categories, bootstrap.resampled(len(files)), roomy.max_det)
    if not sample.objects:
        raise InputError(
            f"'{labels}' has no object of the model's classes on these images", hint="other images"
        )
    judge = Judge(bench, sample, min_precision)
    point = judge.point(settings.suppression)
    if fit := bench.fit(given.label, specs[0]) if check else None:
        refuse(fit.misplaced(settings.names is not None, point.recall))
    current, *_ = results = judge.all(specs, scoring)
    if point.boxes and not current.ap50:
        raise InputError(
            f"none of the model's {point.boxes} boxes lies on a labelled object of its class",
            hint="labels of these images; check --names and --preprocess",
        )
    if fit:
        refuse(fit.in_other_terms())
    choice = Choice(results, min_precision)
    recommended = choice.recommended(current)
    conf = recommended.chosen.conf if recommended.chosen else settings.suppression.conf
    config = options_for_export(recommended.suppression.at(conf), settings, request)
    if path := path if recommended.chosen else None:
        write_config(path, config)
    return Tuning(
        model=given.facts.label,
        is_export=contract is not None,
        images=len(files),
        objects=sample.objects,
        most_objects=most_objects,
        ap_max_dets=sample.max_dets,
        settings=settings,
        min_precision=min_precision,
        current=current,
        current_point=point,
        recommended=recommended,
        cleaner=choice.cleaner(recommended),
        results=tuple(sorted(results, key=lambda each: -each.ap)),
        config=config,
        path=path,
        warnings=(
            *subject.facts.objections,
            *truth.warnings(categories),
            *_doubts(bench, recommended, conf, head, most_objects),
        ),
    )


def _with_room_for(objects: int, settings: Settings, target: Target | None) -> Suppression:
    """The current setting, with a higher --max-det if the default one is tight for that many objects."""
    spec = settings.suppression
    needed = min(MOST_BOXES, 100 * math.ceil(BOXES_PER_OBJECT * objects / 100))
    # A contract also holds the default, and does not say whether anybody chose it.
    chosen = settings.origins["max_det"] == "given" or spec.max_det != Suppression().max_det
    if chosen or needed <= spec.max_det:
        return spec
    roomy = spec.model_copy(update={"max_det": needed})
    try:
        require_expressible(target or "onnxruntime", roomy)
    except InputError as error:
        raise InputError(
            f"an image has {objects} objects, which calls for --max-det {needed}",
            error.problem,
            hint="the raw model, or a --max-det that this target can serve",
        ) from error
    return roomy


def _doubts(bench: Bench, best: Scored, conf: float, head: Head, most_objects: int) -> Iterator[str]:
    if not best.chosen:
        yield "the model finds none of the labelled objects, so there is no config; check --preprocess"
    elif best.ap50 < LOW_AP50:
        yield "the model finds hardly any of the labelled objects; check --preprocess and --labels"
    if best.gain_interval is None:
        yield f"too few images have objects ({bench.labelled_images}) to tell a gain from noise"
    if most_objects > best.suppression.max_det:
        yield (
            f"an image has {most_objects} objects, so --max-det {best.suppression.max_det} loses boxes, "
            "in these figures and in the config"
        )
    labelled = np.concatenate([each.categories for each in bench.objects])
    hits = bench.hits(best.suppression.at(max(SCORE_FLOOR, conf / 2)))
    absent = ~np.isin(hits.categories, labelled) & ~hits.ignored[:, 0]
    if absent.sum() > MANY_UNJUDGED * len(absent):
        yield (
            f"{absent.mean():.0%} of the boxes are of categories without any object, and count as false; "
            "if those were not labelled at all, remove them from the labels, or --conf comes out too high"
        )
    if "angles" in head.extras:
        yield "oriented boxes are scored by the upright ones around them"


def _half(progress: Progress | None, half: int) -> Progress:
    return lambda done, total: progress(50 * half + 50 * done // total, 100) if progress else None
