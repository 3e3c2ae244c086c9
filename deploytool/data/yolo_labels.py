"""YOLO's labels: a text file for each image, and a `data.yaml` that names the classes."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, Field, PositiveInt, ValidationError

from deploytool.data.documents import IMAGE_LIST, kind_of_text
from deploytool.data.images import ImageFile
from deploytool.data.labels import (
    Annotation,
    Category,
    CocoId,
    LabelledImage,
    PerImageLabels,
    default_image_ids,
)
from deploytool.data.name_files import LISTS, YAML, read_document, read_numbered_names
from deploytool.data.path_ends import shared_labels
from deploytool.data.yolo_rows import read_boxes
from deploytool.errors import InputError
from deploytool.files import LARGEST_FILE_BYTES, read_text
from deploytool.spec.frozen import complaint
from deploytool.spec.head import MOST_CLASSES, Head

DESCRIPTIONS = ("data.yaml", "data.yml", "classes.txt", "obj.names")
IMAGE_FOLDERS = ("images", "jpegimages")


class _Dataset(BaseModel):
    names: object = None
    nc: Annotated[int, Field(ge=1, le=MOST_CLASSES)] | None = None
    kpt_shape: tuple[PositiveInt, PositiveInt] | None = None


class YoloLabels(PerImageLabels):
    """Its boxes are in shares of their images."""

    def category_ids(self, names: Sequence[str] | None, head: Head | None) -> list[CocoId | None] | None:
        """YOLO's ids are class indices, so as many classes under wholly other names keep their order."""
        own = [category.name for category in self.categories]
        renamed = names and len(names) == len(own) and set(names).isdisjoint(own)
        return [category.id for category in self.categories] if renamed else super().category_ids(names, head)


class _AnyCase:
    """Finds paths as Windows and macOS do, on which many datasets are made."""

    def __init__(self) -> None:
        self._listings: dict[Path, dict[str, Path]] = {}

    def find(self, path: Path) -> Path | None:
        """Returns the absolute `path` as it is spelled on the disk, or None."""
        if path.exists() or path.is_symlink():
            return path
        if path.parent not in self._listings:
            listing = self._listings[path.parent] = {}
            if folder := self.find(path.parent):
                with suppress(OSError):  # a folder above the dataset need not be readable
                    listing.update((entry.name.casefold(), entry) for entry in sorted(folder.iterdir()))
        return self._listings[path.parent].get(path.name.casefold())


def is_yolo(path: Path) -> bool:
    return path.suffix.lower() in (*YAML, *LISTS, ".data") or path.is_dir()


def has_yolo_labels(folder: Path, files: Sequence[ImageFile]) -> bool:
    return bool(_are_on_disk(files) and _description_near(folder) and any(_text_files(folder, files)))


def read_yolo(path: Path, files: Sequence[ImageFile]) -> YoloLabels:
    """Reads from a `data.yaml` or a file of names, or from a folder that has one in or above it."""
    if not _are_on_disk(files):
        raise InputError("YOLO's labels are found by their images", hint="--images PATH")
    if _stands_for_its_folder(path):
        path = path.parent
    if not (description := _description_near(path) if path.is_dir() else path):
        raise InputError(
            f"there is no data.yaml, classes.txt or obj.names in or above '{path}', and no XML file in it",
            hint="--labels with the dataset's YAML file, or with a COCO JSON file",
        )
    names, keypoint_values = _classes(description)
    texts, ids = _text_files(path, files), default_image_ids(files)
    if not any(texts):
        raise InputError(
            f"none of the images has a label file, such as '{Path(files[0].name).stem}.txt'",
            hint="--labels with the folder of the text files",
        )
    owners: dict[Path, int] = {}
    for place, text in enumerate(texts):
        if text and owners.setdefault(text, place) != place:
            raise shared_labels(files[owners[text]].name, files[place].name, f"'{text}'")
    boxes = read_boxes(list(owners), names.keys(), keypoint_values)
    return YoloLabels(
        images=[LabelledImage(id=id_, file_name=file.name) for id_, file in zip(ids, files, strict=True)],
        categories=[Category(id=kind, name=name) for kind, name in names.items()],
        annotations=[
            Annotation(image_id=ids[place], category_id=kind, bbox=box)
            for place, own in zip(owners.values(), boxes, strict=True)
            for kind, box in own
        ],
        unlabelled=[file.name for file, text in zip(files, texts, strict=True) if not text],
    )


def _are_on_disk(files: Sequence[ImageFile]) -> bool:
    return bool(files and files[0].path.name)


def _stands_for_its_folder(path: Path) -> bool:
    """CVAT's `obj.data` and `train.txt` lie beside the names."""
    suffix = "" if path.is_dir() else path.suffix.lower()
    return suffix == ".data" or (
        suffix == ".txt" and kind_of_text(read_text(path, LARGEST_FILE_BYTES)) == IMAGE_LIST
    )


def _description_near(folder: Path) -> Path | None:
    disk, whole = _AnyCase(), _whole(folder)
    nearby = (disk.find(above / name) for above in (whole, *whole.parents[:2]) for name in DESCRIPTIONS)
    return next((path for path in nearby if path and path.is_file()), None)


def _classes(description: Path) -> tuple[Mapping[int, str], int]:
    """Returns their names, which are empty if only their number is given, and a row's keypoint values."""
    if description.suffix.lower() not in YAML:
        return read_numbered_names(description), 0
    try:
        dataset = _Dataset.model_validate(read_document(description))
    except ValidationError as error:
        raise InputError(
            f"'{description}' is not a YOLO dataset file",
            " ".join(complaint(error)).strip(),
            hint="a YAML file with the key `names`",
        ) from error
    points, values = dataset.kpt_shape or (0, 0)
    if dataset.nc and dataset.names is None:
        return dict.fromkeys(range(dataset.nc), ""), points * values
    return read_numbered_names(description), points * values


def _whole(path: Path) -> Path:
    """Links are not followed: a linked image has its labels beside the link."""
    return Path(os.path.abspath(path))  # noqa: PTH100


def _text_files(path: Path, files: Sequence[ImageFile]) -> list[Path | None]:
    """Returns each image's text file, from the one of the usual places that has most of them."""
    disk, is_folder = _AnyCase(), path.is_dir()
    root = _whole(path if is_folder else path.parent / "labels")
    within = os.path.join(root, "").casefold() if is_folder else ""  # noqa: PTH118

    def text_for(image: Path) -> Path | None:
        text = disk.find(image.with_suffix(".txt")) or disk.find(image.with_name(f"{image.name}.txt"))
        return text if text and str(text).casefold().startswith(within) else None

    found = []
    for place in _places(root, files):
        found.append(list(map(text_for, place)))
        if all(found[-1]):
            break
    return min(found, key=lambda texts: texts.count(None))


def _places(root: Path, files: Sequence[ImageFile]) -> Iterator[list[Path]]:
    """Yields, for each usual layout, where the images would be if they lay beside their text files."""
    images = [_whole(file.path) for file in files]
    yield list(map(_in_labels_folder, images))
    yield [root / file.name for file in files]
    yield images


def _in_labels_folder(image: Path) -> Path:
    folder = next((parent for parent in image.parents if parent.name.lower() in IMAGE_FOLDERS), None)
    return folder.with_name("labels") / image.relative_to(folder) if folder else image
