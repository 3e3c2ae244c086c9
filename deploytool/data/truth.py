"""The labelled objects of a run's images."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from deploytool.boxes.geometry import Indices
from deploytool.boxes.hits import NONE, Objects
from deploytool.data.images import ImageFile
from deploytool.data.labels import (
    AnnotatedLabels,
    Annotation,
    LabelledImage,
    PerImageLabels,
    SomeLabels,
    id_order,
    read_coco,
)
from deploytool.data.voc_labels import VocLabels, read_voc, xml_files
from deploytool.data.yolo_labels import YoloLabels, has_yolo_labels, is_yolo, read_yolo
from deploytool.errors import InputError
from deploytool.spec.head import Head


def read_labels(
    path: Path, kind: type[SomeLabels], files: Sequence[ImageFile]
) -> SomeLabels | AnnotatedLabels:
    """Reads Pascal VOC, YOLO or COCO labels. A folder that holds both of the first two is read as YOLO's."""
    if (documents := xml_files(path)) and not (path.is_dir() and has_yolo_labels(path, files)):
        return read_voc(documents, files)
    return read_yolo(path, files) if is_yolo(path) else read_coco(path, kind)


class GroundTruth:
    """Ids may be text, so images go by their places in `files`, and categories by theirs in the labels."""

    def __init__(
        self, path: Path, files: Sequence[ImageFile] | None, result_names: Sequence[str] | None = None
    ) -> None:
        """Without `files`, it is of every image in the labels.

        `result_names` is for judging a results file, whose ids VOC's labels must take from those names.
        """
        self.path, self.labels = path, read_labels(path, AnnotatedLabels, files or ())
        if isinstance(self.labels, VocLabels) and result_names is not None:
            self.labels = self.labels.numbered(result_names)
        labels = self.labels
        self.image_ids = labels.image_ids(files) if files else [image.id for image in labels.images]
        self._places = {str(category.id): place for place, category in enumerate(labels.categories)}
        self._images = {str(image.id): image for image in labels.images}
        self._unlabelled = dict.fromkeys(labels.unlabelled if isinstance(labels, PerImageLabels) else ())
        self._refuse_orphans()
        self._annotations: dict[str, list[Annotation]] = {str(id_): [] for id_ in self.image_ids}
        for each in labels.annotations:
            if str(each.category_id) not in self._places:
                raise InputError(
                    f"'{path}' has a box of category {each.category_id!r}, which it does not list",
                    hint="an entry for it in `categories`",
                )
            self._annotations.get(str(each.image_id), []).append(each)
        if all(each.iscrowd for own in self._annotations.values() for each in own):
            raise InputError(
                f"'{path}' has no boxes on these images", hint="--labels with their ground truth"
            )
        self._refuse_corners()
        # Of two equal scores, COCO takes that on the image with the lower id first.
        by_id = sorted(range(len(self.image_ids)), key=lambda place: id_order(self.image_ids[place]))
        self.numbers: Indices = np.argsort(by_id)

    def _refuse_orphans(self) -> None:
        """A box that belongs to no image is missing from one, where the model's box then counts as wrong."""
        ids = [annotation.image_id for annotation in self.labels.annotations]
        if orphans := [id_ for id_ in ids if str(id_) not in self._images]:
            raise InputError(
                f"{len(orphans)} of the {len(ids)} boxes in '{self.path}' have an image_id that is in none "
                f"of its `images`, such as {orphans[0]!r}",
                *(f"the first image has the id {image.id!r}" for image in self.labels.images[:1]),
                hint="correct their image_id, or remove the boxes of images that were taken out",
            )

    def _refuse_corners(self) -> None:
        """Taken for sizes, the far corners are always beyond the near ones, and often beyond the image."""
        boxes = [(each.bbox, self._images[id_]) for id_, own in self._annotations.items() for each in own]
        outside = sum(x + width > 1.1 * (image.width or math.inf) for (x, _, width, _), image in boxes)
        if outside > max(2, len(boxes) / 10) and all(w >= x and h >= y for (x, y, w, h), _ in boxes):
            raise InputError(
                f"the boxes in '{self.path}' look like corners: {outside} reach far out of their image",
                hint="a bbox of left, top, width and height",
            )

    def categories(self, names: Sequence[str] | None, head: Head | None) -> Indices:
        """Each class's, or NONE."""
        places = self.labels.category_places(names, head)
        return np.array([NONE if place is None else place for place in places], np.intp)

    def objects(self, place: int, picture: tuple[int, int] | None) -> Objects:
        """`picture` is the image's width and height, if it was read."""
        image = self._images[str(self.image_ids[place])]
        if picture and image.width and image.height and (image.width, image.height) != picture:
            raise InputError(
                "'{}' is {}x{}, but it was labelled at {:g}x{:g}".format(
                    image.file_name, *picture, image.width, image.height
                ),
                "it was resized since, or its EXIF rotation was not obeyed when it was labelled",
                hint="the images that the labels were drawn on",
            )
        own = self._annotations[str(image.id)]
        boxes = np.array([each.bbox for each in own], np.float64).reshape(-1, 4)
        if isinstance(self.labels, YoloLabels) and picture:
            boxes *= [*picture, *picture]
        boxes[:, 2:] += boxes[:, :2]
        return Objects(
            boxes,
            np.array([self._places[str(each.category_id)] for each in own], np.intp),
            np.array([bool(each.iscrowd) for each in own], np.bool_),
            self._complete(image),
            image.file_name if image.file_name in self._unlabelled else None,
        )

    def _complete(self, image: LabelledImage) -> Indices | None:
        """Returns the categories that LVIS labels in full on the image, or None if all of them are."""
        if image.neg_category_ids is None and not image.not_exhaustive_category_ids:
            return None
        present = [annotation.category_id for annotation in self._annotations[str(image.id)]]
        checked = self._places if image.neg_category_ids is None else [*present, *image.neg_category_ids]
        ids = set(map(str, checked)) - set(map(str, image.not_exhaustive_category_ids or ()))
        return np.array([self._places[id_] for id_ in ids if id_ in self._places], np.intp)

    def warnings(self, categories: Indices) -> Iterator[str]:
        """What the figures leave out."""
        if lacking := list(self._unlabelled):
            yield f"{len(lacking)} images, such as '{lacking[0]}', have no label file and count as empty"
        used = {self._places[str(each.category_id)] for own in self._annotations.values() for each in own}
        if names := [self.labels.categories[place].name for place in sorted(used - {*categories.tolist()})]:
            yield f"{len(names)} categories, such as '{names[0]}', are no class of the model and are left out"
