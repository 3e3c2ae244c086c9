"""Opening models and recordings together, at one input size, and feeding them the same images."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Literal

import numpy as np

from deploytool.audit.defects import blaming_the_network, defects, refuse_defects
from deploytool.data.batches import Batch, stream
from deploytool.data.images import ImageFile
from deploytool.errors import CannotRunError, InputError
from deploytool.files import PathLike, sha256
from deploytool.heads.asked import Asked, asked_for
from deploytool.heads.detector import FREE_BATCH, not_for_images
from deploytool.heads.probe import InputShape, choose_shape, probe_tensor, stated_size
from deploytool.heads.survey import Survey, nms_in_graph, survey
from deploytool.progress import Progress
from deploytool.runs.live import Live
from deploytool.runs.recording import RECORD_AGAIN, Recording, is_recording
from deploytool.runs.subject import Facts, Subject
from deploytool.runtimes.model import Model
from deploytool.runtimes.ort import OnnxModel
from deploytool.runtimes.sources import open_models
from deploytool.spec.head import Head
from deploytool.spec.options import Request
from deploytool.spec.preprocess import PRESETS, Preprocess

IMAGES_TRIED = 8
Purpose = Literal["detect", "record", "verify"]


def open_subjects(
    sources: Sequence[PathLike],
    request: Request,
    files: Sequence[ImageFile] | None,
    allow_emulated: bool,
    purpose: Purpose = "detect",
) -> list[Subject]:
    """The first is the one that the others are compared with. `files` is None when none were given.

    A raw first one is a source, whose shape annotations are mended unless it is to be recorded.
    A model with a defect is refused, except for a candidate of `verify`, whose verdict reports it.
    """
    recorded = {
        place: Recording(Path(each)) for place, each in enumerate(sources) if is_recording(Path(each))
    }
    places = [place for place in range(len(sources)) if place not in recorded]
    opened = open_models([sources[place] for place in places], request, allow_emulated)
    if opened and files is None:
        raise InputError(f"'{opened[0].label}' needs images to run on", hint="--images PATH")
    models = dict(zip(places, opened, strict=True))
    if (
        isinstance(first := models.get(0), OnnxModel)
        and purpose != "record"
        and nms_in_graph(first).status != "present"
    ):
        first.drop_stale_shapes()
    _require_fresh(list(recorded.values()), files)
    for recording in recorded.values():
        if recording.facts.emulated and not allow_emulated:
            raise CannotRunError(
                f"'{recording.label}' was recorded with standard operators in place of a TensorRT plugin",
                hint="record it on a GPU, or --allow-emulated",
            )

    later_first = sorted(models, key=lambda place: place == 0)
    wanted = request.input_shape or (
        None,
        None,
        *_size([models[place] for place in later_first], list(recorded.values())),
    )
    for recording in recorded.values():
        if recording.facts.input_size != wanted[2:]:
            raise InputError(
                "'{}' was recorded at {}x{}, not {}x{}".format(
                    recording.label, *recording.facts.input_size, *wanted[2:]
                ),
                hint=f"{RECORD_AGAIN}, with --input-shape {wanted[2]},{wanted[3]}",
            )
    # A head that is not recognised may still be the one that another model was exported as.
    others: list[Facts | Model] = [
        *(each.facts for place, each in recorded.items() if place),
        *(each for place, each in models.items() if place),
    ]
    declared = next((contract.head for each in others if (contract := each.contract)), None)
    subjects: dict[int, Subject] = {**recorded}
    asked = asked_for(request)
    asked = Asked(asked.forms, asked.classes or (declared.classes if declared else None))
    for place, model in models.items():
        with blaming_the_network(*opened):
            shape = choose_shape(model, wanted)
            if not (place and purpose == "verify"):
                shape = _without_defects(
                    model, _one_at_a_time(model, shape) if purpose == "detect" else shape
                )
            found = _survey(model, shape, asked, files or ())
            if declared and not asked.forms:
                found = _as_declared(found, declared)
            subjects[place] = Live(found)
    return [subjects[place] for place in range(len(sources))]


def batches_for(
    subjects: Sequence[Subject],
    files: Sequence[ImageFile] | None,
    preprocess: Preprocess,
    progress: Progress | None,
) -> Iterator[Batch]:
    recordings = [each for each in subjects if isinstance(each, Recording)]
    for recording in recordings:
        if not (
            recording.manifest.preprocess.agrees_with(preprocess)
            and recording.preprocess == recordings[0].preprocess
        ):
            raise InputError(
                f"'{recording.label}' was recorded with {recording.preprocess}, not {preprocess}",
                hint=f"{RECORD_AGAIN}, with {preprocess.flags}",
            )
    preprocess = recordings[0].manifest.preprocess if recordings else preprocess
    if files is None:
        return recordings[0].batches()
    batch_size = max((each.facts.batch_size for each in subjects if each not in recordings), default=1)
    return stream(
        files, subjects[0].facts.input_size, preprocess, batch_size, progress, hashed=bool(recordings)
    )


def images_of(subject: Subject) -> list[ImageFile]:
    """Those of a recording, by name alone."""
    assert isinstance(subject, Recording)
    return [batch.files[0] for batch in subject.batches()]


def _require_fresh(recordings: Sequence[Recording], files: Sequence[ImageFile] | None) -> None:
    if not recordings:
        return
    images = [(each.name, each.file_sha256) for each in recordings[0].manifest.images]
    if files is not None:
        images = [(file.name, sha256([file.path])) for file in files]
    for recording in recordings:
        recording.require_current_model()
        recording.require_images(images)


def _size(models: Sequence[Model], recordings: Sequence[Recording]) -> Sequence[int]:
    """One that is fixed, or else the first that a model remembers."""
    stated = [
        *filter(None, map(stated_size, models)),
        *((each.facts.input_size, "recording") for each in recordings),
    ]
    firmest = sorted(
        stated, key=lambda each: [each[1] != origin for origin in ("model", "recording", "engine")]
    )
    return firmest[0][0] if firmest else _image_size(choose_shape(models[0], None), models[0])


def _image_size(shape: InputShape, model: Model) -> Sequence[int]:
    if shape.size is None:
        raise not_for_images(model)
    return shape.size


def _one_at_a_time(model: Model, shape: InputShape) -> InputShape:
    """Many files declare a free batch and are right only for its first image, which only `verify` checks."""
    must_batch = model.fixed_batch or shape.given_batch or (model.profile and model.profile.min[0] > 1)
    return shape if must_batch else replace(shape, given_batch=1)


def _without_defects(model: Model, shape: InputShape) -> InputShape:
    """Refuses a model that has any, unless it is right when it is given one image at a time."""
    batch = model.fixed_batch or shape.given_batch
    if not defects(model, batch or FREE_BATCH):
        return shape
    refuse_defects(model, batch or 1)
    return replace(shape, given_batch=1)


def _as_declared(found: Survey, head: Head) -> Survey:
    """By the head that another model was exported as, if its own outputs left that open."""
    model = found.model
    if found.refusal and found.nms.status != "present":
        return survey(model, found.shape, Asked((head,)), found.probed)
    # PyTorch does not show whether an NMS made the ranked rows that it returns.
    if "label" in head.roles and not (found.reading or model.flow or model.engine):
        with suppress(InputError):
            return survey(model, found.shape, Asked((head,)), found.probed)
    return found


def _survey(model: Model, shape: InputShape, asked: Asked, files: Sequence[ImageFile]) -> Survey:
    """Some models crash when they find nothing, as on the probe. That is for the gate to report."""
    try:
        outputs = model.run(probe_tensor(shape.dims))
    except InputError:
        contract = model.contract
        preprocess = contract.preprocess if contract else PRESETS["yolo"]
        for image in stream(files[:IMAGES_TRIED], shape.size, preprocess, 1, None) if shape.size else ():
            with suppress(InputError):
                outputs = model.run(np.repeat(image.tensor, shape.dims[0], axis=0))
                break
        else:
            raise
    return survey(model, shape, asked, outputs)
