"""`predict`: detections in the pixels of the original images."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from typing_extensions import Unpack

from deploytool.boxes.detections import Detections
from deploytool.boxes.outputs import FinalBoxes
from deploytool.boxes.suppress import postprocess
from deploytool.data.batches import Progress, stream
from deploytool.data.images import ImageFile, find_images
from deploytool.data.labels import CocoId, default_image_ids, read_labels
from deploytool.errors import InputError
from deploytool.files import PathLike
from deploytool.heads.detector import Detector, RawHead
from deploytool.heads.families import family_named
from deploytool.heads.probe import choose_shape
from deploytool.heads.settings import Settings, settle
from deploytool.heads.survey import survey
from deploytool.runtimes.sources import open_models
from deploytool.spec.contract import read_contract
from deploytool.spec.frozen import flag
from deploytool.spec.options import Options, parse_options


@dataclass(frozen=True, eq=False)
class ImagePrediction:
    file: ImageFile
    image_id: CocoId
    width: int
    height: int
    detections: Detections  # clipped to the image


@dataclass(frozen=True, eq=False)
class Predictions:
    model: str
    settings: Settings
    input_size: tuple[int, int]
    suppressed_on_host: bool  # the model is raw, and the NumPy reference did its post-processing
    warnings: tuple[str, ...]
    category_ids: tuple[CocoId, ...] | None
    images: tuple[ImagePrediction, ...]
    inputs: tuple[Path, ...]  # every file that was read

    def class_name(self, index: int) -> str:
        names = self.settings.names
        return names[index] if names else str(index)

    def without_nms(self) -> Options:
        """The options that make a raw model show the candidates behind these predictions."""
        spec = self.settings.suppression
        return Options(
            nms="none",
            conf=spec.conf,
            multi_label=spec.multi_label,
            max_det=spec.max_candidates,
            max_candidates=spec.max_candidates,
            names=self.settings.names,
            input_shape=self.input_size,
        )


def predict(
    model: PathLike,
    images: PathLike,
    *,
    labels: PathLike | None = None,
    progress: Progress | None = None,
    **options: Unpack[Options],
) -> Predictions:
    """A raw model is post-processed by the reference. `labels` is a COCO file to take ids from."""
    request = parse_options(options)
    files = find_images(images)
    coco = read_labels(Path(labels)) if labels else None
    image_ids = coco.image_ids(files) if coco else default_image_ids(files)
    (source,) = open_models([model], request.weights)
    surveyed = survey(
        source,
        choose_shape(source, request.input_shape),
        family_named(request.head) if request.head else None,
    )
    detector, reading = Detector(surveyed), surveyed.reading

    contract = None if reading else read_contract(source.metadata, source.label)
    in_graph = {"conf": surveyed.nms.conf, "iou": surveyed.nms.iou}
    if not reading:
        built_in = {
            **(contract.suppression.model_dump() if contract else {}),
            **{k: v for k, v in in_graph.items() if v is not None},
        }
        _refuse_baked_settings(source.label, request.suppression, built_in)
    head = reading.head if reading else contract.head if contract else None
    settings = settle(request, source, head, contract, [("graph", in_graph)])
    categories = coco.category_ids(settings.names, head.classes if head else None) if coco else None

    found: list[ImagePrediction] = []
    for batch in stream(files, detector.size, settings.preprocess, detector.batch_size, progress):
        for file, placement, result in zip(
            batch.files, batch.placements, detector.run(batch.tensor), strict=True
        ):
            if isinstance(result, RawHead):
                boxes = postprocess(result.anchors, settings.suppression)
            else:
                boxes = _narrowed(_sound(result, source.label, file, settings), request.suppression)
            boxes = replace(boxes, boxes_xyxy=placement.to_picture(boxes.boxes_xyxy))
            found.append(ImagePrediction(file, image_ids[len(found)], *placement.picture, boxes))
    return Predictions(
        model=source.label,
        settings=settings,
        input_size=detector.size,
        suppressed_on_host=reading is not None,
        warnings=reading.objections if reading else (),
        category_ids=None if categories is None else tuple(categories),
        images=tuple(found),
        inputs=(*source.files, *(file.path for file in files), *([Path(labels)] if labels else [])),
    )


def _refuse_baked_settings(label: str, given: Mapping[str, Any], built_in: Mapping[str, Any]) -> None:
    """Dropping more boxes afterwards gives the same result. Any other change needs the raw head."""
    for name, value in given.items():
        own = built_in.get(name)
        narrows = (name == "conf" and value >= (own or 0)) or (name == "max_det" and value <= (own or value))
        if value != own and not narrows:
            raise InputError(
                f"{flag(name)} is built into '{label}'" + ("" if own is None else f" as {own}"),
                hint="predict with the model that it was exported from, or export that again",
            )


def _sound(result: FinalBoxes, label: str, file: ImageFile, settings: Settings) -> Detections:
    defects = result.detections.defects()
    if settings.names and (result.detections.classes >= len(settings.names)).any():
        defects.append(f"a class beyond its {len(settings.names)} names")
    if defects:
        raise InputError(
            f"'{label}' returns {defects[0]} on '{file.name}'", hint="deploytool verify, to find the cause"
        )
    return result.detections


def _narrowed(detections: Detections, given: Mapping[str, Any]) -> Detections:
    ranked = detections[np.argsort(-detections.scores, kind="stable")]
    return ranked[ranked.scores > np.float32(given.get("conf", 0))][: given.get("max_det")]
