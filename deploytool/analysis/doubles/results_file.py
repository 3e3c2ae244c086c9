"""The boxes to examine, from a COCO results file."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import starmap
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from deploytool.analysis.doubles.class_ids import classes_of
from deploytool.analysis.doubles.sources import AS_THEY_ARE, Seen, Source, examined
from deploytool.boxes.caps import caps_in
from deploytool.boxes.detections import Detections
from deploytool.boxes.geometry import Indices
from deploytool.boxes.hits import NONE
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
from deploytool.heads.settings import settle
from deploytool.mismatch import forms
from deploytool.mismatch.check import among, refuse
from deploytool.mismatch.sets import BoxSet, of_labels, of_results, ranked
from deploytool.spec.options import Request

PICTURES_MEASURED = 30
MANY_EMPTY = 0.25


def from_results(
    path: Path,
    images: PathLike | None,
    labels: PathLike | None,
    request: Request,
    first_category: int | None,
    check: bool,
) -> Source:
    results = read_results(path)
    files = None if images is None else find_images(images, request.pixel_range)
    truth = GroundTruth(Path(labels), files, read_names(request.names or ())) if labels else None
    ids = truth.image_ids if truth else default_image_ids(files) if files else distinct(results.image_ids)
    image = _images_of(results, ids, files, path)
    (found,) = of_results([(f"'{path}'", results)])
    if check:
        refuse(forms.percent(found) or forms.normalised(ranked(found)))
    found = replace(found, image_ids=ids, images=image)

    # Only YOLO's labels cannot be placed without the picture's size.
    sized = truth is not None and isinstance(truth.labels, YoloLabels)
    sizes = [_size_of(file) for file in files] if files and sized else [None] * len(ids)
    labelled = of_labels(truth, list(starmap(truth.objects, enumerate(sizes)))) if truth else None
    names, kind = classes_of(found, labelled, truth, request, first_category)
    if check:
        _require_coco_form(replace(found, categories=kind)[image != NONE], labelled, files)

    settings = settle(
        request.model_copy(update={"names": tuple(names)}),
        SimpleNamespace(label=str(path), metadata={}),
        None,
        None,
        [AS_THEY_ARE],
    )
    settings.suppression.require_sense()
    boxes = Detections(results.boxes_xyxy.astype(np.float32), results.scores.astype(np.float32), kind)
    order = np.argsort(image, kind="stable")
    rows = np.split(order, np.searchsorted(image[order], np.arange(len(ids))))[1:]
    named = files or [ImageFile(Path(), f"image {id_}") for id_ in ids]
    seen = (
        Seen(file, size and Placement(size, size, (0, 0)), examined(boxes[own], settings.suppression))
        for file, size, own in zip(named, sizes, rows, strict=True)
    )
    categories = np.arange(len(names)) if truth else None
    warnings = list(_doubts(image, len(ids)))
    caps = caps_in({"max_candidates": settings.suppression.max_candidates})  # the file does not show its own
    return Source(str(path), "final", settings, truth, categories, seen, warnings, caps)


def _images_of(
    results: Results, ids: Sequence[CocoId], files: Sequence[ImageFile] | None, path: Path
) -> Indices:
    """Each box's place among the images, or NONE."""
    image = places(results.image_ids, ids)
    if files and (image == NONE).all() and len({file.path.stem for file in files}) == len(files):
        image = places(results.image_ids, [file.path.stem for file in files])  # as Ultralytics names them
    if len(image) and (image == NONE).all():
        raise InputError(
            f"no image_id in '{path}', such as {results.image_ids[0]!r}, is one of these images",
            hint="--labels with the COCO file that the ids come from",
        )
    return image


def _require_coco_form(found: BoxSet, labelled: BoxSet | None, files: Sequence[ImageFile] | None) -> None:
    """Labels tell the most. Without them there are the pictures' sizes, and the values alone."""
    if labelled is not None:
        refuse(among([replace(found, category_ids=labelled.category_ids), labelled]))
        return
    found = ranked(found)
    refuse(forms.not_sized(found))
    if files and len(found):
        measured = found.confident.with_boxes[:PICTURES_MEASURED]
        sample = found.confident.on(measured)
        sizes = np.array([_size_of(files[place]) for place in measured])
        refuse(forms.outside(sample, sizes[np.searchsorted(measured, sample.images)]))


def _doubts(image: Indices, images: int) -> Iterator[str]:
    if elsewhere := int((image == NONE).sum()):
        yield f"{elsewhere} boxes are on other images, and are left out"
    if len(image) and (empty := images - len(np.unique(image[image != NONE]))) > MANY_EMPTY * images:
        yield f"{empty} of the {images} images have no box, and count as ones in which nothing was found"


def _size_of(file: ImageFile) -> tuple[int, int]:
    height, width = read_bgr(file.path, file.pixel_range).shape[:2]
    return width, height
