"""COCO labels, and the ids that they give to images and classes."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, TypeVar
from urllib.parse import unquote

from pydantic import BaseModel, BeforeValidator, Field, TypeAdapter, field_validator, model_validator

from deploytool.data.documents import COCO_LABELS, read_validated
from deploytool.data.images import ImageFile
from deploytool.data.path_ends import match_ends, whole_path
from deploytool.errors import InputError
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
    # LVIS lists the categories that were looked for and are absent, and those that are labelled in part.
    neg_category_ids: list[CocoId] | None = None
    not_exhaustive_category_ids: list[CocoId] | None = None

    @model_validator(mode="before")
    @classmethod
    def _named_by_url(cls, entry: Any) -> Any:
        """LVIS has no `file_name`."""
        if isinstance(entry, dict) and not entry.get("file_name") and isinstance(entry.get("coco_url"), str):
            return entry | {"file_name": unquote(entry["coco_url"].partition("?")[0])}
        return entry


class Category(BaseModel):
    id: CocoId
    name: Annotated[str, BeforeValidator(lambda name: str(name) if isinstance(name, int) else name)]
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
        """Returns the id of the entry whose `file_name` shares the longest end with each image's path."""
        found = match_ends(
            [whole_path(file) for file in files],
            [image.file_name for image in self.images],
            [f"'{image.file_name}' (id {image.id})" for image in self.images],
        )
        if lacking := [file.name for file, index in zip(files, found, strict=True) if index is None]:
            raise InputError(
                f"the labels have no entry for the image '{lacking[0]}'",
                *([f"nor for {len(lacking) - 1} more of the {len(files)} images"] if lacking[1:] else []),
                hint="--labels with the file that belongs to these images, or --images with those it lists",
            )
        return [self.images[index].id for index in found if index is not None]

    def category_ids(self, names: Sequence[str] | None, head: Head | None) -> list[CocoId | None] | None:
        """Returns the id that each class has in COCO results."""
        places = self.category_places(names, head)
        return [None if place is None else self.categories[place].id for place in places]

    def category_places(self, names: Sequence[str] | None, head: Head | None) -> list[int | None]:
        """Returns each class's place in `categories`: by name, or else class i is the i-th category by id.

        None is for a background, and for the classes of a model that has every category and more.
        """
        background = head.background if head else None
        classes = head.classes - (background is not None) if head else None
        ordered = sorted(range(len(self.categories)), key=lambda place: id_order(self.categories[place].id))
        count = classes or len(names or ())
        if count != len(ordered) and starts_with_parent([self.categories[place] for place in ordered]):
            ordered = ordered[1:]
        own = [self.categories[place].name.strip() for place in ordered]
        if names and own == list(names):
            return list(ordered)
        if names and any(own):
            return _by_name(names, background, own, ordered)
        if count != len(ordered):
            raise InputError(
                f"the labels have {len(ordered)} categories and the model "
                + (f"has {count} classes" if count else "does not say how many classes it has"),
                hint="--names, so that classes are matched by name",
            )
        return list(ordered) if background is None else [*ordered[:background], None, *ordered[background:]]


class AnnotatedLabels(Labels):
    annotations: Annotated[list[Annotation], Field(fail_fast=True)]


class PerImageLabels(AnnotatedLabels):
    """Labels from a file for each image. Its `images` are those that it was read for, in their order."""

    unlabelled: list[str]  # the images that have no file

    def image_ids(self, files: Sequence[ImageFile]) -> list[CocoId]:
        return [image.id for image in self.images]


SomeLabels = TypeVar("SomeLabels", bound=Labels)


def starts_with_parent(categories: Sequence[Category]) -> bool:
    """Roboflow lists the dataset itself as category 0, which has no boxes."""
    return (
        len(categories) > 1
        and (str(categories[0].id), categories[0].supercategory) == ("0", "none")
        and all(each.supercategory == categories[0].name for each in categories[1:])
    )


def _by_name(
    names: Sequence[str], background: int | None, own: Sequence[str], places: Sequence[int]
) -> list[int | None]:
    by_name = dict(zip(own, places, strict=True))
    unknown = [name for kind, name in enumerate(names) if name not in by_name and kind != background]
    if unknown and (others := sorted(by_name.keys() - set(names))):
        raise InputError(
            f"the labels have no category called {', '.join(map(repr, unknown[:5]))}",
            f"and the model has no class called {', '.join(map(repr, others[:5]))}",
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
    hint = "--labels with a JSON file of `images`, `categories` and `annotations`, a data.yaml or a folder"
    return read_validated(path, TypeAdapter(kind), COCO_LABELS, hint)


def default_image_ids(files: Sequence[ImageFile]) -> list[CocoId]:
    """COCO's own files are named for their ids. Any others are identified by name."""
    stems = [PurePosixPath(file.name).stem for file in files]
    if all(stem.isdecimal() for stem in stems) and len(set(map(int, stems))) == len(stems):
        return [int(stem) for stem in stems]
    return [file.name for file in files]
