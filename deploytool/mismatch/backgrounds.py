"""Whether the images that have no label file are backgrounds, going by the model's best box on each image."""

from dataclasses import dataclass, field

import numpy as np

from deploytool.boxes.detections import Detections
from deploytool.boxes.geometry import Indices, iou
from deploytool.boxes.hits import NONE, THRESHOLDS, Objects
from deploytool.errors import InputError

# Three quarters of the images whose labels were lost reach this quantile, and next to no background does.
USUAL_QUANTILE = 0.25
FEWEST_SCORES, SURE_SCORE = 8, 0.5  # the quantile of fewer may be far too high
FEWEST_IMAGES, LEAST_SHARE = 3, 1 / 3


@dataclass
class Backgrounds:
    on_objects: list[float] = field(default_factory=list)  # the scores of best boxes that lie on one
    presumed: dict[str, float] = field(default_factory=dict)  # the best score of each image without a file

    def add(self, best: Detections, objects: Objects, categories: Indices) -> None:
        """Notes one image's best box, in the picture's pixels, if it has one."""
        judged = len(best) and np.isin(best.classes, np.flatnonzero(categories != NONE))[0]
        if objects.presumed_empty:
            self.presumed[objects.presumed_empty] = float(best.scores[0]) if judged else 0
        elif judged and (iou(best.boxes_xyxy, objects.boxes_xyxy) >= THRESHOLDS[0]).any():
            self.on_objects.append(float(best.scores[0]))

    def require_empty(self) -> None:
        """Refuses them if the model is as sure of many as it is of a labelled object."""
        usual = np.quantile(self.on_objects, USUAL_QUANTILE) if self.on_objects else SURE_SCORE
        if len(self.on_objects) < FEWEST_SCORES:
            usual = min(usual, SURE_SCORE)
        sure = [name for name, score in self.presumed.items() if score >= usual]
        if len(sure) >= max(FEWEST_IMAGES, LEAST_SHARE * len(self.presumed)):
            raise InputError(
                f"{len(self.presumed)} images have no label file, and they do not look like backgrounds",
                f"the model finds objects in {len(sure)} of them, such as '{sure[0]}'",
                hint="--images with the labelled ones, or a label file without objects for each background",
            )
