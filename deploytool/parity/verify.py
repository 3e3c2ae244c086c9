"""`verify`: the same tensors through every model, and a verdict on the boxes."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import get_args

from typing_extensions import Unpack

from deploytool.data.batches import Batch
from deploytool.data.images import find_images
from deploytool.data.truth import GroundTruth
from deploytool.errors import CannotRunError, InputError
from deploytool.files import PathLike
from deploytool.mismatch.fit import LabelFit
from deploytool.parity.accuracy import Scorecard
from deploytool.parity.claims import Claims, examine
from deploytool.parity.results import Verdict
from deploytool.parity.trial import Trial, run_of
from deploytool.progress import Progress
from deploytool.runs.opening import batches_for, images_of, open_subjects
from deploytool.runs.subject import Subject, sound
from deploytool.runtimes.catalogue import RUNTIMES, Runtime
from deploytool.spec.options import Options, parse_options, require_choice
from deploytool.spec.precision import coarsest
from deploytool.spec.preprocess import Preprocess
from deploytool.spec.tensors import Precision
from deploytool.spec.tolerances import require_valid_overrides

USUAL_AP_DROP = 0.01


def verify(
    reference: PathLike,
    candidates: PathLike | Sequence[PathLike],
    images: PathLike | None = None,
    *,
    precision: Precision | None = None,
    score_tolerance: float | None = None,
    box_tolerance: float | None = None,
    box_share_tolerance: float | None = None,
    iou_tolerance: float | None = None,
    max_excused: float | None = None,
    min_boxes: int = 1,
    labels: PathLike | None = None,
    max_ap_drop: float | None = None,
    check: bool = True,
    require: Sequence[Runtime] = (),
    allow_emulated: bool = False,
    progress: Progress | None = None,
    **options: Unpack[Options],
) -> Verdict:
    """Judges each candidate against the reference. A failed gate is returned, not raised.

    Recordings alone need no `images`. With `check`, labels that do not fit the reference fail the gate.
    """
    request = parse_options(options)
    sources = [candidates] if isinstance(candidates, str | os.PathLike) else list(candidates)
    overrides = {
        "score_tolerance": score_tolerance,
        "box_tolerance": box_tolerance,
        "box_share_tolerance": box_share_tolerance,
        "iou_tolerance": iou_tolerance,
        "max_excused": max_excused,
    }
    require_valid_overrides(overrides)
    require_choice("precision", precision, get_args(Precision))
    if not sources or min_boxes < 1:
        raise InputError(
            "a check that compares nothing is no pass", hint="a candidate, and --min-boxes 1 or more"
        )
    ap_drop = _ap_drop(labels, max_ap_drop)
    files = None if images is None else find_images(images, request.pixel_range)
    subjects = first, *others = open_subjects([reference, *sources], request, files, allow_emulated, "verify")
    runtimes = _require_runtimes(subjects, require)
    named = files or images_of(first)
    truth = GroundTruth(Path(labels), named) if labels else None

    for subject in () if first.facts.head else subjects:  # a raw reference shows the candidates itself
        subject.count_rows_at_caps()

    trials = []
    for candidate in others:
        # Another tool's engine says nothing of itself, and as the reference it is taken to be exact.
        rounding = precision or coarsest([_own_precision(candidate), first.facts.precision or "fp32"])
        claims = examine(candidate, first, request)
        _refuse_self_comparison(first, candidate, claims)
        scorecard = None
        if truth:
            categories = truth.categories(claims.settings.names, claims.head)
            fit = LabelFit(first.label, truth, categories) if check else None
            scorecard = Scorecard(truth, categories, ap_drop, claims.settings, fit)
        trials.append(Trial(first, candidate, claims, rounding, overrides, scorecard))
    preprocess = _shared_preprocess(trials)
    for batch in batches_for(subjects, files, preprocess, progress):
        _add_batch(batch, first, trials)
    del batch  # the probes need the room

    _require_boxes(trials, min_boxes, len(named))
    comparisons = tuple(trial.conclude(preprocess) for trial in trials)
    passed = all(each.passed for each in comparisons)
    return Verdict(
        passed, runtimes, len(named), first.facts.input_size, run_of(first), comparisons, request.pixel_range
    )


def _add_batch(batch: Batch, reference: Subject, trials: Sequence[Trial]) -> None:
    truths = list(map(sound, reference.run(batch)))
    for trial in trials:
        for index, output in enumerate(trial.candidate.run(batch)):
            trial.add(batch.only(index), truths[index], output)


def _ap_drop(labels: PathLike | None, given: float | None) -> float:
    if given is not None and not (labels and 0 <= given < 1):
        raise InputError(
            "--max-ap-drop goes with --labels, and is an AP from 0 to 1",
            hint="both, such as --max-ap-drop 0.01",
        )
    return USUAL_AP_DROP if given is None else given


def _require_runtimes(subjects: Sequence[Subject], required: Sequence[Runtime]) -> tuple[Runtime, ...]:
    runtimes = tuple(dict.fromkeys(each.facts.runtime for each in subjects))
    for runtime in required:
        require_choice("require", runtime, list(RUNTIMES))
        # TensorRT-RTX is another product, and ONNX Runtime gives TensorRT only a part of the graph.
        if not any(runtime in (ran, ran.removesuffix("-cuda").removesuffix("-tensorrt")) for ran in runtimes):
            raise CannotRunError(
                f"--require {runtime}, but these models run on {' and '.join(runtimes)}",
                hint=f"a model that runs on {runtime}",
            )
    return runtimes


def _own_precision(candidate: Subject) -> Precision:
    if candidate.facts.precision is None:
        raise InputError(
            f"'{candidate.label}' does not say what precision it was built in",
            hint="--precision fp16, bf16 or int8; fp32 only if TF32 was off, as with trtexec --noTF32",
        )
    return candidate.facts.precision


def _refuse_self_comparison(reference: Subject, candidate: Subject, claims: Claims) -> None:
    ours, theirs = ((each.facts.runtime, each.facts.identity) for each in (reference, candidate))
    # One that lacks NMS goes on, to be told so.
    if ours == theirs and not claims.lacks_nms:
        raise InputError(
            f"'{candidate.label}' is the reference itself, so the comparison could not fail",
            hint="the model that it was exported from, as the reference",
        )


def _shared_preprocess(trials: Sequence[Trial]) -> Preprocess:
    settings = [trial.claims.settings for trial in trials]
    stated = [each.preprocess for each in settings if each.origins["preprocess"] in ("given", "contract")]
    if not all(each.agrees_with(stated[0]) for each in stated):
        raise InputError(
            "the candidates' contracts differ in their preprocessing, so they cannot share a tensor",
            hint="verify them one at a time",
        )
    return stated[0] if stated else settings[0].preprocess


def _require_boxes(trials: Sequence[Trial], min_boxes: int, images: int) -> None:
    otherwise_passing = (trial for trial in trials if not trial.findings_without_matching())
    fewest = min((trial.tally.counts.reference for trial in otherwise_passing), default=min_boxes)
    if fewest < min_boxes:
        raise InputError(
            f"the reference found {fewest} boxes in {images} images, and --min-boxes is {min_boxes}",
            hint="images with objects that the model knows; also check --preprocess and --weights",
        )
