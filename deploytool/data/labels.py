"""COCO labels, and the ids that they give to images and classes."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import TypeVar

from pydantic import BaseModel, FiniteFloat, ValidationError

from deploytool.data.images import ImageFile
from deploytool.errors import InputError
from deploytool.files import read_text
from deploytool.spec.frozen import complaint
from deploytool.spec.head import Head

CocoId = int | str


class _Image(BaseModel):
    id: CocoId
    file_name: str


class _Category(BaseModel):
    id: CocoId
    name: str


class _Annotation(BaseModel):
    image_id: CocoId
    category_id: CocoId
    bbox: tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat]
    iscrowd: bool | None = None


class Labels(BaseModel):
    images: list[_Image]
    categories: list[_Category]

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
        if len({category.id for category in self.categories}) < len(self.categories):
            raise InputError("the labels give two categories the same id", hint="an id of its own for each")
        if names:
            by_name = {category.name.strip(): category.id for category in self.categories}
            unknown = [name for kind, name in enumerate(names) if name not in by_name and kind != background]
            if unknown and not (by_name and by_name.keys() <= set(names)):
                raise InputError(
                    f"the labels have no category called {', '.join(map(repr, unknown[:5]))}",
                    hint="--names with the labels' spelling of each class",
                )
            return [by_name.get(name) for name in names]
        if classes != len(self.categories):
            raise InputError(
                f"the labels have {len(self.categories)} categories and the model "
                + (f"has {classes} classes" if classes else "does not say how many classes it has"),
                hint="--names, so that classes are matched by name",
            )
        # Padding sorts ids that were saved as text, such as "9" and "10", as numbers.
        ids: list[CocoId | None] = [
            *sorted((each.id for each in self.categories), key=lambda id_: str(id_).zfill(20))
        ]
        return ids if background is None else [*ids[:background], None, *ids[background:]]


class AnnotatedLabels(Labels):
    annotations: list[_Annotation]


SomeLabels = TypeVar("SomeLabels", bound=Labels)


def read_labels(path: Path, kind: type[SomeLabels]) -> SomeLabels:
    try:
        return kind.model_validate_json(read_text(path))
    except ValidationError as error:
        raise InputError(
            f"'{path}' is not a COCO labels file",
            " ".join(complaint(error)).strip(),
            hint="--labels with a JSON file that has `images`, `categories` and `annotations`",
        ) from error


def default_image_ids(files: Sequence[ImageFile]) -> list[CocoId]:
    """COCO's own files are named for their ids. Any others are identified by name."""
    stems = [PurePosixPath(file.name).stem for file in files]
    if all(stem.isdecimal() for stem in stems) and len(set(map(int, stems))) == len(stems):
        return [int(stem) for stem in stems]
    return [file.name for file in files]
