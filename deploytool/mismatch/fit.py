"""Whether labels belong to a model and its images at all."""

from dataclasses import replace

import numpy as np

from deploytool.boxes.detections import Detections
from deploytool.boxes.geometry import Indices, iou
from deploytool.boxes.hits import NONE, THRESHOLDS, Objects
from deploytool.data.truth import GroundTruth
from deploytool.mismatch.backgrounds import Backgrounds
from deploytool.mismatch.check import among
from deploytool.mismatch.sets import MOST_IMAGES, Mismatch, of_labels

FEWEST_IMAGES, NEXT_TO_NONE = 8, 0.03
# Classes that were matched by their order alone get less benefit of the doubt.
RIGHT_BY_NAME, RIGHT_BY_ORDER = 0.1, 0.5
AS_LABELLED = "labels of these images, with boxes as their format has them; check --preprocess"
NAMED_ALIKE = "--names with the labels' name for each class, in the model's order"


class LabelFit:
    def __init__(self, source: str, truth: GroundTruth, categories: Indices) -> None:
        self._source, self._truth, self._categories = source, truth, categories
        # Of the images' best boxes: all, those on an object, and those on one of their own category.
        self._boxes = self._placed = self._named = 0
        self._backgrounds = Backgrounds()
        self._found: list[Detections] = []
        self._objects: list[Objects] = []

    def add(self, found: Detections, objects: Objects) -> None:
        """For each image in its turn, with its suppressed boxes, ranked and in the picture."""
        self._backgrounds.add(found[:1], objects, self._categories)
        category = self._categories[found.classes[0]] if len(found) else NONE
        if category != NONE and objects.are_complete(np.array([category]))[0]:
            under = objects.categories[iou(found.boxes_xyxy[:1], objects.boxes_xyxy) >= THRESHOLDS[0]]
            self._boxes += 1
            self._placed += bool(len(under))
            self._named += category in under
        if len(self._found) < MOST_IMAGES:
            self._found.append(found[self._categories[found.classes] != NONE])
            self._objects.append(objects)

    def misplaced(self, by_name: bool, recall: float) -> Mismatch | None:
        """Judges each image's best box. `recall` is of the boxes that are meant to be shipped.

        Raises if the images without a label file are no backgrounds.
        """
        self._backgrounds.require_empty()
        boxes, placed, named = self._boxes, self._placed, self._named
        if boxes >= FEWEST_IMAGES and max(recall, placed / boxes) < NEXT_TO_NONE:
            return Mismatch(
                f"the labels in '{self._truth.path}' do not fit the boxes",
                f"the best box lies on a labelled object in only {placed} of {boxes} images",
                AS_LABELLED,
            )
        if placed >= FEWEST_IMAGES and named < placed * (RIGHT_BY_NAME if by_name else RIGHT_BY_ORDER):
            return Mismatch(
                "the classes of the boxes are not the labels' categories",
                f"the best box lies on an object in {placed} images, but has its class in {named}",
                NAMED_ALIKE,
            )
        return None

    def in_other_terms(self) -> Mismatch | None:
        """Labels in another form may still lie on some objects, and would give wrong figures."""
        labels, found = of_labels(self._truth, self._objects), Detections.joined(self._found)
        model = replace(
            labels,
            name=f"the output of '{self._source}'",
            images=np.repeat(np.arange(len(self._found)), list(map(len, self._found))),
            categories=self._categories[found.classes],
            boxes_xyxy=found.boxes_xyxy.astype(np.float64),
            scores=found.scores,
        )
        mismatch = among([labels, model])
        return mismatch and replace(mismatch, hint=f"{AS_LABELLED}, and {NAMED_ALIKE}")
