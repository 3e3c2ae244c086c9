"""The boxes to examine, image by image, from a model or from a COCO results file."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from deploytool.analysis.doubles.results import Kind
from deploytool.analysis.prediction import EMULATED, require_sound
from deploytool.analysis.unsuppressed import unsuppressed
from deploytool.boxes.detections import Detections
from deploytool.boxes.geometry import Indices
from deploytool.boxes.hits import NONE
from deploytool.boxes.outputs import FinalBoxes
from deploytool.boxes.suppress import ranked_offers
from deploytool.data.decoding import read_bgr
from deploytool.data.images import ImageFile, find_images
from deploytool.data.labels import CocoId, default_image_ids
from deploytool.data.names import read_names
from deploytool.data.preprocess import Placement
from deploytool.data.results import Results, distinct, places, read_results
from deploytool.data.truth import GroundTruth
from deploytool.data.yolo_labels import YoloLabels
from deploytool.errors import InputError
from deploytool.files import PathLike
from deploytool.heads.detector import RawHead
from deploytool.heads.settings import Layer, Settings, settle
from deploytool.progress import Progress
from deploytool.runs.opening import batches_for, open_subjects
from deploytool.runs.subject import Output, Subject, sound
from deploytool.spec.options import Request
from deploytool.spec.suppression import Suppression

# Final boxes are examined as they are, and the default suppression shows what it would do to them.
AS_THEY_ARE: Layer = ("default for final boxes", {"conf": 0, "nms": "hard", "multi_label": False})


@dataclass(frozen=True, eq=False)
class Seen:
    """One image's boxes, ranked, in the pixels that suppression sees."""

    file: ImageFile
    placement: Placement | None  # None where those are the picture's
    boxes: Detections
    output: RawHead | None = None
    anchors: Indices | None = None  # each box's row in that output

    def in_picture(self, boxes: Detections) -> Detections:
        return self.placement.restore(boxes).upright() if self.placement else boxes


@dataclass(frozen=True, eq=False)
class Source:
    label: str
    kind: Kind
    settings: Settings
    truth: GroundTruth | None
    categories: Indices | None
    images: Iterator[Seen]
    warnings: Sequence[str]

    @property
    def names(self) -> Sequence[str] | None:
        """To show. A model that has none borrows those of the labels."""
        if self.settings.names or not self.truth or self.categories is None:
            return self.settings.names
        own = self.truth.labels.categories
        return [
            (place != NONE and own[place].name) or f"#{kind}" for kind, place in enumerate(self.categories)
        ]


def from_model(
    model: PathLike,
    images: PathLike | None,
    labels: PathLike | None,
    request: Request,
    allow_emulated: bool,
    progress: Progress | None,
) -> Source:
    if images is None:
        raise InputError(f"'{model}' needs images to run on", hint="--images PATH")
    files = find_images(images, request.pixel_range)
    truth = GroundTruth(Path(labels), files) if labels else None
    (given,) = open_subjects([model], request, files, allow_emulated)
    raw = unsuppressed(given, request)
    contract = given.facts.contract
    if raw:
        subject, _, settings = raw
    else:
        own = {"names": contract.names, "preprocess": contract.preprocess} if contract else {}
        layers: list[Layer] = [
            AS_THEY_ARE,
            ("contract", own),
            ("recording", {"preprocess": given.preprocess}),
        ]
        subject, settings = given, settle(request, given.facts, None, None, layers)
    settings.suppression.require_sense()
    subject.require_threshold(settings.suppression.conf)
    known = contract.head if contract else subject.facts.head
    categories = truth.categories(settings.names, known) if truth else None
    return Source(
        given.label,
        "final" if not raw else "raw" if subject is given else "export",
        settings,
        truth,
        categories,
        _run(subject, files, settings, progress),
        [*subject.facts.objections, *[EMULATED] * subject.facts.emulated],
    )


def _run(
    subject: Subject, files: Sequence[ImageFile], settings: Settings, progress: Progress | None
) -> Iterator[Seen]:
    for batch in batches_for([subject], files, settings.preprocess, progress):
        for file, placement, output in zip(batch.files, batch.placements, subject.run(batch), strict=True):
            yield _seen(file, placement, output, settings, subject.label)


def _seen(file: ImageFile, placement: Placement, given: Output, settings: Settings, label: str) -> Seen:
    output, spec = sound(given), settings.suppression
    if isinstance(output, FinalBoxes):
        require_sound(output, f"'{label}' on '{file.name}'", settings.names)
        return Seen(file, placement, _above(output.detections, spec))
    anchors = output.above(spec.conf)
    anchor, kind = ranked_offers(anchors, spec)
    seen = Seen(file, placement, anchors.offered(anchor, kind))
    return (
        replace(seen, output=output, anchors=output.rows_above(spec.conf)[anchor])
        if isinstance(output, RawHead)
        else seen
    )


def _above(boxes: Detections, spec: Suppression) -> Detections:
    return boxes[boxes.scores > np.float32(spec.conf)].ranked()[: spec.max_candidates]


def from_results(path: Path, images: PathLike | None, labels: PathLike | None, request: Request) -> Source:
    results = read_results(path)
    files = None if images is None else find_images(images, request.pixel_range)
    truth = GroundTruth(Path(labels), files, read_names(request.names or ())) if labels else None
    ids = truth.image_ids if truth else default_image_ids(files) if files else distinct(results.image_ids)
    image = places(results.image_ids, ids)
    if files and (image == NONE).all() and len({file.path.stem for file in files}) == len(files):
        image = places(results.image_ids, [file.path.stem for file in files])  # as Ultralytics names them
    if len(image) and (image == NONE).all():
        raise InputError(
            f"no image_id in '{path}', such as {results.image_ids[0]!r}, is one of these images",
            hint="--labels with the COCO file that the ids come from",
        )
    names, kind = _classes(results, truth, request, path)
    settings = settle(
        _with_names(request, names), SimpleNamespace(label=str(path), metadata={}), None, None, [AS_THEY_ARE]
    )
    settings.suppression.require_sense()
    boxes = Detections(results.boxes_xyxy.astype(np.float32), results.scores.astype(np.float32), kind)
    order = np.argsort(image, kind="stable")
    rows = np.split(order, np.searchsorted(image[order], np.arange(len(ids))))[1:]
    named = files or [ImageFile(Path(), f"image {id_}") for id_ in ids]
    # Only YOLO's labels cannot be placed without the picture's size.
    sized = truth is not None and isinstance(truth.labels, YoloLabels)
    seen = (
        Seen(file, _unmoved(file) if sized else None, _above(boxes[own], settings.suppression))
        for file, own in zip(named, rows, strict=True)
    )
    elsewhere = int((image == NONE).sum())
    warnings = [f"{elsewhere} boxes are on other images, and are left out"] if elsewhere else []
    return Source(
        str(path), "final", settings, truth, np.arange(len(names)) if truth else None, seen, warnings
    )


def _with_names(request: Request, names: Sequence[str]) -> Request:
    return request.model_copy(update={"names": tuple(names)})


def _classes(
    results: Results, truth: GroundTruth | None, request: Request, path: Path
) -> tuple[Sequence[str], Indices]:
    """The names of the classes, and each box's class."""
    known: Mapping[CocoId, str]
    if truth:
        known = {each.id: each.name.strip() or str(each.id) for each in truth.labels.categories}
    elif request.names is not None:
        known = dict(enumerate(read_names(request.names)))
    else:
        known = {id_: str(id_) for id_ in distinct(results.category_ids)}
    kind = places(results.category_ids, list(known))
    if truth and isinstance(truth.labels, YoloLabels) and (kind == NONE).any():
        kind = places(results.category_ids, range(1, len(known) + 1))  # Ultralytics counts them from 1
    if (kind == NONE).any():
        raise InputError(
            f"'{path}' has the category_id {results.category_ids[int(kind.argmin())]!r}, "
            + ("which the labels lack" if truth else "which is no index into --names"),
            hint="--labels with the file that the ids come from",
        )
    return list(known.values()), kind


def _unmoved(file: ImageFile) -> Placement:
    height, width = read_bgr(file.path, file.pixel_range).shape[:2]
    return Placement((width, height), (width, height), (0, 0))
