"""COCO labels, and the ids that they give to images and classes."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, Field, ValidationError, field_validator

from deploytool.data.images import ImageFile
from deploytool.errors import InputError
from deploytool.files import LARGEST_FILE_BYTES, read_text
from deploytool.spec.frozen import complaint_with_place
from deploytool.spec.head import Head

CocoId = int | str
FARTHEST = 1e9  # pixels
Place = Annotated[float, Field(ge=-FARTHEST, le=FARTHEST)]
Side = Annotated[float, Field(ge=0, le=FARTHEST)]
Box = tuple[Place, Place, Side, Side]  # left, top, width, height


class LabelledImage(BaseModel):
    id: CocoId
    file_name: str
    width: float | None = None
    height: float | None = None


class Category(BaseModel):
    id: CocoId
    name: str
    supercategory: object = None


class Annotation(BaseModel):
    image_id: CocoId
    category_id: CocoId
    bbox: Box
    iscrowd: bool | None = None


class Labels(BaseModel):
    images: list[LabelledImage]
    categories: list[Category]

    @field_validator("images", "categories")
    @classmethod
    def _distinct(cls, entries: list[Any]) -> list[Any]:
        for id_, count in Counter(str(each.id) for each in entries).most_common(1):
            if count > 1:
                raise ValueError(f"should not give {count} entries the same id, {id_}")
        return entries

    def image_ids(self, files: Sequence[ImageFile]) -> list[CocoId]:
        """By the path below the image folder, or else by the bare file name if that is unambiguous."""
        by_path: dict[str, list[CocoId]] = defaultdict(list)
        by_name: dict[str, list[CocoId]] = defaultdict(list)
        for image in self.images:
            path = PurePosixPath(image.file_name.replace("\\", "/"))
            by_path[str(path)].append(image.id)
            by_name[path.name].append(image.id)
        ids: dict[CocoId, str] = {}
        for file in files:
            found = by_path[file.name] or by_name[PurePosixPath(file.name).name]
            if len(found) != 1 or found[0] in ids:
                raise InputError(
                    f"the labels have no entry of its own for the image '{file.name}'",
                    hint="--labels with the file that belongs to these images",
                )
            ids[found[0]] = file.name
        return list(ids)

    def category_ids(self, names: Sequence[str] | None, head: Head | None) -> list[CocoId | None]:
        """By name where the model has names. Otherwise class i is the i-th category by id.

        None is for a background, and for the classes of a model that has every category and more.
        """
        background = head.background if head else None
        classes = head.classes - (background is not None) if head else None
        ordered = sorted(self.categories, key=lambda category: id_order(category.id))
        count = classes or len(names or ())
        if count != len(ordered) and _starts_with_parent(ordered):
            ordered = ordered[1:]
        own = [category.name.strip() for category in ordered]
        if names and own == list(names):
            return [category.id for category in ordered]
        if names and any(own):
            return _by_name(names, background, own, ordered)
        if count != len(ordered):
            raise InputError(
                f"the labels have {len(ordered)} categories and the model "
                + (f"has {count} classes" if count else "does not say how many classes it has"),
                hint="--names, so that classes are matched by name",
            )
        ids: list[CocoId | None] = [category.id for category in ordered]
        return ids if background is None else [*ids[:background], None, *ids[background:]]


class AnnotatedLabels(Labels):
    annotations: Annotated[list[Annotation], Field(fail_fast=True)]


SomeLabels = TypeVar("SomeLabels", bound=Labels)


def _starts_with_parent(categories: Sequence[Category]) -> bool:
    """Roboflow lists the dataset itself as category 0, which has no boxes."""
    return (
        len(categories) > 1
        and (str(categories[0].id), categories[0].supercategory) == ("0", "none")
        and all(each.supercategory == categories[0].name for each in categories[1:])
    )


def _by_name(
    names: Sequence[str], background: int | None, own: Sequence[str], categories: Sequence[Category]
) -> list[CocoId | None]:
    by_name = {name: category.id for name, category in zip(own, categories, strict=True)}
    unknown = [name for kind, name in enumerate(names) if name not in by_name and kind != background]
    if unknown and not by_name.keys() <= set(names):
        raise InputError(
            f"the labels have no category called {', '.join(map(repr, unknown[:5]))}",
            hint="--names with the labels' spelling of each class",
        )
    if twice := next((name for name, count in Counter(own).items() if count > 1 and name in names), None):
        raise InputError(
            f"the labels have two categories called {twice!r}", hint="a name of its own for each"
        )
    return [by_name.get(name) for name in names]


def id_order(id_: CocoId) -> tuple[int, str]:
    """Numbers sort as numbers, also where they were saved as text."""
    text = str(id_)
    return (int(text), "") if re.fullmatch(r"-?\d{1,30}", text) else (10**30, text)


def read_coco(path: Path, kind: type[SomeLabels]) -> SomeLabels:
    try:
        return kind.model_validate_json(read_text(path, LARGEST_FILE_BYTES))
    except ValidationError as error:
        raise InputError(
            f"'{path}' is not a COCO labels file",
            complaint_with_place(error),
            hint="--labels with a data.yaml, or a JSON file with `images`, `categories` and `annotations`",
        ) from error


def default_image_ids(files: Sequence[ImageFile]) -> list[CocoId]:
    """COCO's own files are named for their ids. Any others are identified by name."""
    stems = [PurePosixPath(file.name).stem for file in files]
    if all(stem.isdecimal() for stem in stems) and len(set(map(int, stems))) == len(stems):
        return [int(stem) for stem in stems]
    return [file.name for file in files]
