"""`predict`: detections in the pixels of the original images."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from typing_extensions import Unpack

from deploytool.analysis.unsuppressed import settings_of_raw
from deploytool.boxes.caps import CapsReached, caps_in, rows_at_caps
from deploytool.boxes.detections import Detections
from deploytool.boxes.outputs import WRONG_COUNT, FinalBoxes
from deploytool.boxes.suppress import candidates, postprocess
from deploytool.data.images import ImageFile, find_images
from deploytool.data.labels import CocoId, Labels, default_image_ids
from deploytool.data.masks import InstanceMask, masks_of
from deploytool.data.names import class_name, names_files
from deploytool.data.truth import read_labels
from deploytool.errors import InputError
from deploytool.files import PathLike
from deploytool.heads.settings import Settings
from deploytool.progress import Progress
from deploytool.runs.built_in import settings_of_final
from deploytool.runs.opening import batches_for, open_subjects
from deploytool.runs.subject import Subject, sound
from deploytool.spec.head import Head
from deploytool.spec.options import Options, Request, parse_options

EMULATED = "EfficientNMS_TRT was emulated on ONNX Runtime, so these are not TensorRT's boxes"


@dataclass(frozen=True, eq=False)
class ImagePrediction:
    file: ImageFile
    image_id: CocoId
    width: int
    height: int
    detections: Detections  # clipped to the image
    before: Detections | None = None
    masks: tuple[InstanceMask, ...] = ()  # one for each detection, if the model gives any


@dataclass(frozen=True, eq=False)
class Predictions:
    model: str
    settings: Settings
    suppressed_on_host: bool  # the model is raw, and the NumPy reference did its post-processing
    warnings: tuple[str, ...]
    caps_reached: CapsReached
    category_ids: tuple[CocoId | None, ...] | None  # None for a class that the labels lack
    images: tuple[ImagePrediction, ...]
    inputs: tuple[Path, ...]  # every file that was read

    def class_name(self, index: int) -> str:
        return class_name(self.settings.names, index)


def predict(
    model: PathLike,
    images: PathLike,
    *,
    labels: PathLike | None = None,
    before: PathLike | None = None,
    allow_emulated: bool = False,
    progress: Progress | None = None,
    **options: Unpack[Options],
) -> Predictions:
    """A raw model is post-processed by the reference.

    `labels` supplies the COCO ids. `before` is a raw model whose candidates are wanted as well.
    """
    request = parse_options(options)
    files = find_images(images, request.pixel_range)
    coco = read_labels(Path(labels), Labels, files) if labels else None
    image_ids = coco.image_ids(files) if coco else default_image_ids(files)
    subjects = subject, *raw = open_subjects(
        [model, *([before] if before else [])], request, files, allow_emulated
    )
    if raw and raw[0].facts.head is None:
        raise InputError(f"--before needs a raw head, and '{before}' has none", hint="the model without NMS")
    head, settings = _settle(subject, request)
    spec = settings.suppression
    categories = coco.category_ids(settings.names, head) if coco else None
    for each in subjects:
        each.require_threshold(spec.conf)

    subject.count_rows_at_caps()
    facts = subject.facts
    caps = caps_in(dict(spec)) if facts.head else caps_in(facts.caps, facts.built_in(), request.suppression)
    reached = CapsReached()

    found: list[ImagePrediction] = []
    for batch in batches_for(subjects, files, settings.preprocess, progress):
        outputs = zip(*(map(sound, each.run(batch)) for each in subjects), strict=True)
        for file, placement, (result, *earlier) in zip(batch.files, batch.placements, outputs, strict=True):
            if isinstance(result, FinalBoxes):
                require_sound(result, f"'{subject.label}' on '{file.name}'", settings.names or categories)
                boxes = _narrowed(result.detections, request.suppression)
                reached.add(rows_at_caps(result, boxes, spec), caps)
            else:
                anchors = result.above(spec.conf)
                boxes = postprocess(anchors, spec)
                reached.add(rows_at_caps(anchors, boxes, spec), caps)
            image = ImagePrediction(file, image_ids[len(found)], *placement.picture, placement.restore(boxes))
            # A recording keeps too little of the prototypes to draw from.
            if result.prototypes is not None and not subject.probed_tensor:
                masks = masks_of(image.detections, result.prototypes, subject.facts.input_size, placement)
                image = replace(image, masks=masks)
            if earlier and not isinstance(earlier[0], FinalBoxes):
                image = replace(
                    image, before=placement.restore(candidates(earlier[0].above(spec.conf), spec))
                )
            found.append(image)
    read = [
        *(path for each in subjects for path in each.files),
        Path(images),
        *(file.path for file in files),
        *names_files(request.names),
    ]
    return Predictions(
        model=subject.label,
        settings=settings,
        suppressed_on_host=subject.facts.head is not None,
        warnings=(
            *subject.facts.objections,
            *([EMULATED] if subject.facts.emulated else []),
            *_unlabelled(found, categories),
            *reached.describe(caps, len(found)),
        ),
        caps_reached=reached,
        category_ids=None if categories is None else tuple(categories),
        images=tuple(found),
        inputs=(*read, *([Path(labels)] if labels else [])),
    )


def _unlabelled(images: Sequence[ImagePrediction], categories: Sequence[CocoId | None] | None) -> list[str]:
    lacking = [kind for kind, id_ in enumerate(categories or ()) if id_ is None]
    count = sum(np.isin(image.detections.classes, lacking).sum() for image in images) if lacking else 0
    return (
        [f"{count} boxes are of classes that the labels lack, and COCO results leave them out"]
        if count
        else []
    )


def _settle(subject: Subject, request: Request) -> tuple[Head | None, Settings]:
    model = subject.facts
    if model.head:
        return model.head, settings_of_raw(subject, model.head, request)
    contract = model.contract
    return contract.head if contract else None, settings_of_final(subject, request, may_narrow=True)


def require_sound(result: FinalBoxes, what: str, classes: Sequence[object] | None) -> None:
    # Rows out of order and dirty padding cost no box, but a wrong count does.
    defects = [WRONG_COUNT] * (WRONG_COUNT in result.layout_defects) + result.detections.defects()
    if classes and (result.detections.classes >= len(classes)).any():
        defects.append(f"a class beyond the {len(classes)} that are named")
    if defects:
        raise InputError(f"{what} returns {defects[0]}", hint="deploytool verify, to find the cause")


def _narrowed(detections: Detections, given: Mapping[str, Any]) -> Detections:
    ranked = detections.ranked()
    return ranked[ranked.scores > np.float32(given.get("conf", 0))][: given.get("max_det")]
