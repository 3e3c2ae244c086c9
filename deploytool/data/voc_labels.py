"""Pascal VOC's labels: an XML file for each image."""

import os
import posixpath
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

from pydantic import ValidationError

from deploytool.data.documents import kind_of_text, wrong_kind
from deploytool.data.images import SUFFIXES, ImageFile, entries_below
from deploytool.data.labels import (
    Annotation,
    Category,
    CocoId,
    LabelledImage,
    PerImageLabels,
    default_image_ids,
)
from deploytool.data.path_ends import match_ends, whole_path
from deploytool.errors import InputError, gist
from deploytool.files import read_text
from deploytool.spec.head import Head

CORNERS = ("xmin", "ymin", "xmax", "ymax")
LAYOUT_FOLDERS = ("annotations", "jpegimages", "images", "labels")  # these tell no two images apart
HINT = "an <annotation> with a <name> and a <bndbox> in each <object>"


class VocLabels(PerImageLabels):
    """VOC has no list of classes and no ids for them, so the categories are the names that occur."""

    def category_places(self, names: Sequence[str] | None, head: Head | None) -> list[int | None]:
        if not names and not (head and head.object_classes == 1):
            raise InputError(
                "Pascal VOC labels give classes by name, and the names of the model's classes are not known",
                hint="--names with the labels' name for each class, in the model's order",
            )
        return super().category_places(names, head)

    def category_ids(self, names: Sequence[str] | None, head: Head | None) -> list[CocoId | None] | None:
        """Returns None, so that results keep the model's class indices."""
        return None

    def numbered(self, names: Sequence[str]) -> "VocLabels":
        """Returns the labels with the ids of results, which are indices into `names`."""
        places = self.category_places(names, None)
        ids = {self.categories[place].id: index for index, place in enumerate(places) if place is not None}
        others = [category for category in self.categories if category.id not in ids]
        categories = [*(Category(id=index, name=name) for index, name in enumerate(names)), *others]
        annotations = [
            annotation.model_copy(
                update={"category_id": ids.get(annotation.category_id, annotation.category_id)}
            )
            for annotation in self.annotations
        ]
        return self.model_copy(update={"categories": categories, "annotations": annotations})


@dataclass(frozen=True)
class _Object:
    name: str
    corners: tuple[float, ...]
    difficult: bool


@dataclass(frozen=True)
class _Document:
    path: Path
    image: str
    size: tuple[float, ...]  # width and height, or 0 where it does not say
    objects: list[_Object]


def xml_files(path: Path) -> list[Path]:
    """Returns the XML files in a folder and below it, or the one that is given."""
    return sorted(
        file for file in (entries_below(path) if path.is_dir() else [path]) if file.suffix.lower() == ".xml"
    )


def read_voc(paths: Sequence[Path], files: Sequence[ImageFile]) -> VocLabels:
    """Reads the labels of `files`, or without any of every image."""
    documents = [document for path in paths if (document := _read(path))]
    if not documents:
        raise wrong_kind(paths[0], kind_of_text(read_text(paths[0])) or "XML", "a Pascal VOC file", HINT)
    folder = Path(os.path.commonpath([document.path.parent for document in documents]))
    files = files or [_image_of(document, folder) for document in documents]
    own, ids = _documents_of(files, documents), default_image_ids(files)
    objects = [object_ for document in documents for object_ in document.objects]
    # VOC counts pixels from 1. Tools that count from 0 show it with a box at the edge.
    origin = int(all(min(object_.corners[:2]) > 0 for object_ in objects))
    return VocLabels(
        images=[
            LabelledImage(id=id_, file_name=file.name, width=width, height=height)
            for id_, file, document in zip(ids, files, own, strict=True)
            for width, height in [document.size if document else (0, 0)]
        ],
        categories=[
            Category(id=_id_of(name), name=name) for name in sorted({object_.name for object_ in objects})
        ],
        annotations=[
            annotation
            for id_, document in zip(ids, own, strict=True)
            if document
            for annotation in _annotations(document, id_, origin)
        ],
        unlabelled=[file.name for file, document in zip(files, own, strict=True) if not document],
    )


def _id_of(name: str) -> str:
    """A bare name such as "1" could be taken for a class index."""
    return f"<{name}>"


def _image_of(document: _Document, folder: Path) -> ImageFile:
    """Names the image as `--images` would, if it is called as its XML file is."""
    suffix = posixpath.splitext(document.image)[1]
    return ImageFile(
        Path(),
        document.path.relative_to(folder).with_suffix("").as_posix() + suffix * (suffix.lower() in SUFFIXES),
    )


def _documents_of(files: Sequence[ImageFile], documents: Sequence[_Document]) -> list[_Document | None]:
    """Matches by the XML files' own names. `<filename>` is often stale, so it is the second choice."""
    images, shown = [whole_path(file) for file in files], [f"'{document.path}'" for document in documents]
    by_own_name = [document.path.absolute().with_suffix("").as_posix() for document in documents]
    for entries in (by_own_name, [document.image for document in documents]):
        found = match_ends(images, entries, shown, _telling_part)
        if found.count(None) < len(found):
            return [None if index is None else documents[index] for index in found]
    raise InputError(
        f"none of the images, such as '{files[0].name}', has an XML file of its name, such as {shown[0]}",
        hint="--labels with the folder of these images' XML files",
    )


def _telling_part(path: str) -> str:
    """Returns the path without an image's suffix, and without the folders that every dataset has."""
    *folders, name = path.replace("\\", "/").split("/")
    stem, suffix = posixpath.splitext(name)
    kept = [folder for folder in folders if folder.lower() not in LAYOUT_FOLDERS]
    return "/".join([*kept, stem if suffix.lower() in SUFFIXES else name])


def _annotations(document: _Document, image_id: CocoId, origin: int) -> Iterator[Annotation]:
    """Yields each object. A difficult one becomes a crowd, which need not be found but may be."""
    for object_ in document.objects:
        left, top, right, bottom = object_.corners
        box = (left - origin, top - origin, right - left + origin, bottom - top + origin)
        try:
            yield Annotation(
                image_id=image_id, category_id=_id_of(object_.name), bbox=box, iscrowd=object_.difficult
            )
        except ValidationError as error:
            raise InputError(
                f"'{document.path}' has a {object_.name!r} whose corners {object_.corners} are no box",
                hint="xmin, ymin, xmax and ymax in pixels, with each minimum below its maximum",
            ) from error


def _read(path: Path) -> _Document | None:
    """Parses the file, or returns None for XML of another kind."""
    text = read_text(path).lstrip()
    # An entity can expand to gigabytes, or name another file.
    if "<!ENTITY" in text:
        raise InputError(f"'{path}' declares XML entities, which are not read", hint="remove its DOCTYPE")
    try:
        root = ElementTree.fromstring(text)
        for element in root.iter():
            element.tag = element.tag.rpartition("}")[2].lower()  # without its namespace
        if root.tag != "annotation":
            return None
        size = tuple(float(root.findtext(f"size/{side}", "").strip() or 0) for side in ("width", "height"))
        # Only its own children: an object's parts, such as a head or a hand, have names and boxes too.
        objects = [_object(element) for element in root.findall("object")]
    except (ElementTree.ParseError, ValueError) as error:
        raise InputError(f"'{path}' is not a valid Pascal VOC file", gist(error), hint=HINT) from error
    return _Document(path, root.findtext("filename", "").strip() or path.stem, size, objects)


def _object(element: ElementTree.Element) -> _Object:
    def required(tag: str) -> str:
        if text := element.findtext(tag, "").strip():
            return text
        raise ValueError(f"an object has no {tag}")

    difficult = element.findtext("difficult", "").strip().lower() in ("1", "true")
    return _Object(required("name"), tuple(float(required(f"bndbox/{tag}")) for tag in CORNERS), difficult)
