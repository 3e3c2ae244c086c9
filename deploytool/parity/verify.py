"""`verify`: the same tensors through every model, and a verdict on the boxes."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import get_args

from typing_extensions import Unpack

from deploytool.data.batches import Progress, stream
from deploytool.data.images import find_images
from deploytool.errors import CannotRunError, InputError
from deploytool.files import PathLike, sha256
from deploytool.heads.detector import Detector
from deploytool.heads.families import family_named
from deploytool.heads.probe import choose_shape, stated_size
from deploytool.heads.recognise import obey
from deploytool.heads.survey import Survey, survey
from deploytool.parity.claims import examine
from deploytool.parity.reference import Reference
from deploytool.parity.results import Verdict
from deploytool.parity.trial import Trial, run_of
from deploytool.runtimes.model import Model, Runtime
from deploytool.runtimes.sources import factory_in, open_models
from deploytool.spec.contract import read_contract
from deploytool.spec.options import Options, Request, parse_options, require_choice
from deploytool.spec.preprocess import Preprocess
from deploytool.spec.tensors import Precision


def verify(
    reference: PathLike,
    candidates: PathLike | Sequence[PathLike],
    images: PathLike,
    *,
    precision: Precision | None = None,
    min_boxes: int = 1,
    require: Sequence[Runtime] = (),
    allow_emulated: bool = False,
    progress: Progress | None = None,
    **options: Unpack[Options],
) -> Verdict:
    """Judges each candidate against the reference. A failed gate is returned, not raised."""
    request = parse_options(options)
    sources = [candidates] if isinstance(candidates, str | os.PathLike) else list(candidates)
    require_choice("precision", precision, get_args(Precision))
    if not sources or min_boxes < 1:
        raise InputError(
            "a check that compares nothing is no pass", hint="a candidate, and --min-boxes 1 or more"
        )
    files = find_images(images)
    models = open_models([reference, *sources], request, allow_emulated)
    runtimes = _require_runtimes(models, require)
    precisions = [precision or _own_precision(model) for model in models[1:]]

    expected, *actual = _survey_all(models, request)
    truth = Reference(Detector(expected))
    trials = [
        Trial(truth, Detector(each), examine(each, expected, request), tolerances)
        for each, tolerances in zip(actual, precisions, strict=True)
    ]
    _refuse_self_comparison(models[0], trials)
    size = truth.detector.size
    batch_size = max(
        detector.batch_size for detector in (truth.detector, *(trial.detector for trial in trials))
    )
    for batch in stream(files, size, _shared_preprocess(trials), batch_size, progress):
        results = truth.detector.run(batch.tensor)
        for trial in trials:
            for file, *pair in zip(batch.files, results, trial.detector.run(batch.tensor), strict=True):
                trial.add(file.name, *pair)

    _require_boxes(trials, min_boxes, len(files))
    comparisons = tuple(trial.conclude() for trial in trials)
    return Verdict(
        all(each.passed for each in comparisons), runtimes, len(files), size, run_of(models[0]), comparisons
    )


def _require_runtimes(models: Sequence[Model], required: Sequence[Runtime]) -> tuple[Runtime, ...]:
    runtimes = tuple(dict.fromkeys(model.runtime for model in models))
    for runtime in required:
        require_choice("require", runtime, get_args(Runtime))
        # TensorRT-RTX is another product, and ONNX Runtime gives TensorRT only a part of the graph.
        if not any(runtime in (ran, ran.removesuffix("-cuda").removesuffix("-tensorrt")) for ran in runtimes):
            raise CannotRunError(
                f"--require {runtime}, but these models run on {' and '.join(runtimes)}",
                hint=f"a model that runs on {runtime}",
            )
    return runtimes


def _own_precision(model: Model) -> Precision:
    if model.precision is None:
        raise InputError(
            f"'{model.label}' does not say what precision it was built in",
            hint="--precision fp16 or int8; fp32 only if TF32 was off, as with trtexec --noTF32",
        )
    return model.precision


def _refuse_self_comparison(reference: Model, trials: Sequence[Trial]) -> None:
    # One that lacks NMS goes on, to be told so.
    for model in (trial.detector.model for trial in trials if not trial.claims.lacks_nms):
        if model.runtime == reference.runtime and _identity(model) == _identity(reference):
            raise InputError(
                f"'{model.label}' is the reference itself, so the comparison could not fail",
                hint="the model that it was exported from, as the reference",
            )


def _identity(model: Model) -> tuple[str, str | None]:
    """One source file can hold several factories."""
    factory = factory_in(model.label)
    return sha256(model.files[: 1 if model.engine else None]), factory["name"] if factory else None


def _survey_all(models: Sequence[Model], request: Request) -> list[Survey]:
    """At one input size: the user's, or else the first that a model fixes or remembers."""
    stated = sorted(
        filter(None, map(stated_size, [*models[1:], models[0]])),
        key=lambda each: (each[1] != "model", each[1] != "engine"),
    )
    wanted = request.input_shape or (
        None,
        None,
        *(stated[0][0] if stated else choose_shape(models[1], None).dims[2:]),
    )
    named = family_named(request.head)
    surveys = [survey(model, choose_shape(model, wanted), named) for model in models]
    # A head that is not recognised may still be the one that a candidate was exported as.
    contracts = filter(None, (read_contract(model.metadata, model.label) for model in models[1:]))
    declared = next((contract.head for contract in contracts), None)
    return [
        replace(each, reading=obey(declared, each.probed, each.shape.size, each.model.label), refusal=None)
        if declared and each.refusal and each.nms.status == "missing"
        else each
        for each in surveys
    ]


def _shared_preprocess(trials: Sequence[Trial]) -> Preprocess:
    settings = [trial.claims.settings for trial in trials]
    stated = {each.preprocess for each in settings if each.origins["preprocess"] in ("given", "contract")}
    if len(stated) > 1:
        raise InputError(
            "the candidates' contracts differ in their preprocessing, so they cannot share a tensor",
            hint="verify them one at a time",
        )
    return stated.pop() if stated else settings[0].preprocess


def _require_boxes(trials: Sequence[Trial], min_boxes: int, images: int) -> None:
    otherwise_passing = (trial for trial in trials if not trial.findings_without_matching())
    fewest = min((trial.tally.counts.reference for trial in otherwise_passing), default=min_boxes)
    if fewest < min_boxes:
        raise InputError(
            f"the reference found {fewest} boxes in {images} images, and --min-boxes is {min_boxes}",
            hint="images with objects that the model knows; also check --preprocess and --weights",
        )
