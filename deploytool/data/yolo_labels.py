"""YOLO's labels: a text file for each image, and a `data.yaml` that names the classes."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, Field, PositiveInt, ValidationError

from deploytool.data.images import ImageFile
from deploytool.data.labels import (
    AnnotatedLabels,
    Annotation,
    Box,
    Category,
    LabelledImage,
    default_image_ids,
)
from deploytool.data.names import LISTS, read_document, read_names
from deploytool.errors import InputError
from deploytool.files import read_text
from deploytool.spec.frozen import complaint
from deploytool.spec.head import MOST_CLASSES

SUFFIXES = (".yaml", ".yml")
LOWEST, HIGHEST = -0.5, 1.5  # a box may stick out of its image, but pixels are far beyond this


class _Dataset(BaseModel):
    names: object = None
    nc: Annotated[int, Field(ge=1, le=MOST_CLASSES)] | None = None
    kpt_shape: tuple[PositiveInt, PositiveInt] | None = None


class YoloLabels(AnnotatedLabels):
    """Its boxes are in shares of their images."""

    unlabelled: list[str]  # the images that have no text file


def is_yolo(path: Path) -> bool:
    return path.suffix.lower() in (*SUFFIXES, *LISTS) or path.is_dir()


def read_yolo(path: Path, files: Sequence[ImageFile]) -> YoloLabels:
    """From a `data.yaml`, or a folder of text files that has one in or above it."""
    if not (files and files[0].path.name):
        raise InputError("YOLO's labels are found by their images", hint="--images PATH")
    description = _description_near(path) if path.is_dir() else path
    names, keypoint_values = _classes(description)
    texts, ids = _text_files(path, files), default_image_ids(files)
    annotations = [
        Annotation(image_id=id_, category_id=kind, bbox=box)
        for id_, text in zip(ids, texts, strict=True)
        if text
        for kind, box in _boxes(text, len(names), keypoint_values)
    ]
    return YoloLabels(
        images=[LabelledImage(id=id_, file_name=file.name) for id_, file in zip(ids, files, strict=True)],
        categories=[Category(id=kind, name=name) for kind, name in enumerate(names)],
        annotations=annotations,
        unlabelled=[file.name for file, text in zip(files, texts, strict=True) if not text],
    )


def _description_near(folder: Path) -> Path:
    folders = [folder, *_whole(folder).parents[:2]]
    nearby = (
        each / name for each in folders for name in ("data.yaml", "data.yml", "classes.txt", "obj.names")
    )
    if found := next((path for path in nearby if path.is_file()), None):
        return found
    raise InputError(
        f"there is no data.yaml, classes.txt or obj.names in or above '{folder}'",
        hint="--labels with the dataset's YAML file, or with a COCO JSON file",
    )


def _classes(description: Path) -> tuple[Sequence[str], int]:
    """Their names, which are empty if only their number is given, and the values of a row's keypoints."""
    if description.suffix.lower() not in SUFFIXES:
        return read_names(description), 0
    try:
        dataset = _Dataset.model_validate(read_document(description))
    except ValidationError as error:
        raise InputError(
            f"'{description}' is not a YOLO dataset file",
            " ".join(complaint(error)).strip(),
            hint="a YAML file with the key `names`",
        ) from error
    names = [""] * dataset.nc if dataset.nc and dataset.names is None else read_names(description)
    points, values = dataset.kpt_shape or (0, 0)
    return names, points * values


def _whole(path: Path) -> Path:
    """Links are not followed: a linked image has its labels beside the link."""
    return Path(os.path.abspath(path))  # noqa: PTH100


def _text_files(path: Path, files: Sequence[ImageFile]) -> list[Path | None]:
    """From the one of the usual places that has labels for most of the images."""
    images = [_whole(file.path) for file in files]
    root = _whole(path if path.is_dir() else path.parent / "labels")
    places = [list(map(_in_labels_folder, images)), [root / file.name for file in files], images]
    found = [
        [
            text if text.is_file() and (not path.is_dir() or text.is_relative_to(root)) else None
            for text in (each.with_suffix(".txt") for each in place)
        ]
        for place in places
    ]
    texts = min(found, key=lambda each: each.count(None))
    if not any(texts):
        raise InputError(
            f"none of the images has a label file, such as '{places[path.is_dir()][0].with_suffix('.txt')}'",
            hint="--labels with the folder of the text files",
        )
    return texts


def _in_labels_folder(image: Path) -> Path:
    folder = next((parent for parent in image.parents if parent.name == "images"), None)
    return folder.with_name("labels") / image.relative_to(folder) if folder else image


def _boxes(text: Path, classes: int, keypoint_values: int) -> list[tuple[int, Box]]:
    rows = []
    for number, line in enumerate(read_text(text, may_be_empty=True).splitlines(), 1):
        try:
            rows += [_row(list(map(float, line.split())), classes, keypoint_values)] if line.strip() else []
        except ValueError as error:
            raise InputError(
                f"line {number} of '{text}' is not a YOLO label",
                str(error)[:200],
                hint="a class, then centre x, centre y, width and height as shares of the image",
            ) from error
    # Trainers drop a row that is there twice, too.
    return list(dict.fromkeys(rows))


def _row(values: Sequence[float], classes: int, keypoint_values: int) -> tuple[int, Box]:
    """The class, and left, top, width and height. An outline gives the box around it."""
    kind, *numbers = values
    if not (kind.is_integer() and 0 <= kind < classes):
        raise ValueError(f"it has class {kind:g}, and there are {classes} classes")
    if len(numbers) == 4 + keypoint_values:
        numbers = numbers[:4]
    elif keypoint_values or len(numbers) < 6 or len(numbers) % 2:
        raise ValueError(f"it has {len(values)} values, not {5 + keypoint_values}")
    if not all(LOWEST <= each <= HIGHEST for each in numbers):
        raise ValueError("its coordinates are not between 0 and 1")
    if len(numbers) > 4:
        xs, ys = numbers[::2], numbers[1::2]
        return int(kind), (min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys))
    x, y, width, height = numbers
    if min(width, height) < 0:
        raise ValueError("its size is negative")
    return int(kind), (x - width / 2, y - height / 2, width, height)
