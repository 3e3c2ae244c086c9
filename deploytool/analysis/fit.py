"""Whether labels belong to a model and its images at all, going by the best box of each image."""

from dataclasses import dataclass, field

from deploytool.boxes.detections import Detections
from deploytool.boxes.geometry import Indices, iou
from deploytool.boxes.hits import NONE, THRESHOLDS, Objects
from deploytool.data.backgrounds import Backgrounds
from deploytool.errors import InputError

FEWEST_IMAGES, NEXT_TO_NONE = 8, 0.03
# Classes that were matched by their order alone get less benefit of the doubt.
RIGHT_BY_NAME, RIGHT_BY_ORDER = 0.1, 0.5


@dataclass
class LabelFit:
    boxes: int = 0
    placed: int = 0  # on an object
    named: int = 0  # on one of its own category
    backgrounds: Backgrounds = field(default_factory=Backgrounds)

    def add(self, best: Detections, objects: Objects, categories: Indices) -> None:
        """Of one box in the picture, or none."""
        self.backgrounds.add(best, objects, categories)
        category = categories[best.classes[0]] if len(best) else NONE
        if category != NONE and objects.are_complete(categories[best.classes])[0]:
            under = objects.categories[iou(best.boxes_xyxy, objects.boxes_xyxy) >= THRESHOLDS[0]]
            self.boxes += 1
            self.placed += bool(len(under))
            self.named += category in under

    def require(self, by_name: bool, recall: float) -> None:
        """`recall` is of the boxes that are meant to be shipped."""
        self.backgrounds.require_empty()
        if self.boxes >= FEWEST_IMAGES and max(recall, self.placed / self.boxes) < NEXT_TO_NONE:
            raise InputError(
                f"the best box lies on a labelled object in only {self.placed} of {self.boxes} images",
                hint="labels of these images as x, y, width and height in pixels; check --preprocess",
            )
        if self.placed >= FEWEST_IMAGES and self.named < self.placed * (
            RIGHT_BY_NAME if by_name else RIGHT_BY_ORDER
        ):
            raise InputError(
                "the classes of the boxes are not the labels' categories",
                f"the best box lies on an object in {self.placed} images, but has its class in {self.named}",
                hint="--names with the labels' name for each class, in the model's order",
            )
