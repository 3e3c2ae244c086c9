"""COCO's average precision, by faster-coco-eval."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from deploytool.boxes.detections import Detections
from deploytool.boxes.geometry import well_formed
from deploytool.data.images import ImageFile
from deploytool.data.labels import AnnotatedLabels, read_labels
from deploytool.errors import InputError
from deploytool.spec.head import Head


class GroundTruth:
    """The labels of these images. Ids may be text, so images and categories go by their places."""

    def __init__(self, path: Path, files: Sequence[ImageFile]) -> None:
        self._labels = labels = read_labels(path, AnnotatedLabels)
        images = {str(id_): place for place, id_ in enumerate(labels.image_ids(files), 1)}
        self._categories = {str(category.id): place for place, category in enumerate(labels.categories, 1)}
        self._images = len(images)
        self._annotations = [
            {
                "id": place,
                "image_id": images[str(each.image_id)],
                "category_id": self._categories[str(each.category_id)],
                "bbox": list(each.bbox),
                "area": each.bbox[2] * each.bbox[3],
                "iscrowd": int(bool(each.iscrowd)),
            }
            for place, each in enumerate(labels.annotations, 1)
            if str(each.image_id) in images and str(each.category_id) in self._categories
        ]
        if all(each["iscrowd"] for each in self._annotations):
            raise InputError(
                f"'{path}' has no boxes on these images", hint="--labels with their ground truth"
            )

    def categories(self, names: Sequence[str] | None, head: Head | None) -> list[int | None]:
        ids = self._labels.category_ids(names, head)
        return [None if id_ is None else self._categories[str(id_)] for id_ in ids]

    def average_precision(
        self, images: Sequence[Detections], categories: Sequence[int | None]
    ) -> tuple[float, float, float]:
        """AP, AP50 and AP75 of the model's categories, from boxes in the pixels of the pictures."""
        from faster_coco_eval import COCO, COCOeval_faster

        results = [
            {
                "image_id": image,
                "category_id": categories[kind],
                "bbox": [x1, y1, x2 - x1, y2 - y1],
                "score": score,
            }
            for image, found in enumerate(images, 1)
            for sound in [found[well_formed(found.boxes_xyxy) & np.isfinite(found.scores)]]
            for (x1, y1, x2, y2), score, kind in zip(
                sound.boxes_xyxy.tolist(), sound.scores.tolist(), sound.classes.tolist(), strict=True
            )
            if 0 <= kind < len(categories) and categories[kind] is not None
        ]
        if not results:
            return 0, 0, 0
        truth = COCO(
            {
                "images": [{"id": image} for image in range(1, self._images + 1)],
                "categories": [{"id": category} for category in sorted(set(filter(None, categories)))],
                "annotations": [each for each in self._annotations if each["category_id"] in categories],
            }
        )
        evaluation = COCOeval_faster(truth, truth.loadRes(results), "bbox")
        evaluation.run()
        ap, ap50, ap75 = (max(0.0, float(value)) for value in evaluation.stats[:3])
        return ap, ap50, ap75
