"""The boxes of one image."""

from dataclasses import dataclass

import numpy as np

from deploytool.boxes.geometry import Floats, Indices, Mask, well_formed


@dataclass(frozen=True, eq=False)
class Detections:
    boxes_xyxy: Floats  # [M,4]
    scores: Floats  # [M]
    classes: Indices  # [M]

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, rows: Indices | Mask | slice) -> "Detections":
        return Detections(self.boxes_xyxy[rows], self.scores[rows], self.classes[rows])

    def without(self, rows: Indices) -> "Detections":
        return self[np.setdiff1d(np.arange(len(self)), rows)]

    def ranked(self) -> "Detections":
        """By falling score. Equal scores keep their order."""
        return self[np.argsort(-self.scores, kind="stable")]

    def same_as(self, other: "Detections", score_gap: float = 0) -> bool:
        return (
            np.array_equal(self.boxes_xyxy, other.boxes_xyxy)
            and bool((np.abs(self.scores - other.scores) <= score_gap).all())
            and np.array_equal(self.classes, other.classes)
        )

    def defects(self) -> list[str]:
        """What no detector should ever return."""
        checks = {
            "scores that are NaN or outside 0..1": (self.scores >= 0) & (self.scores <= 1),
            "boxes that are inverted or not finite": well_formed(self.boxes_xyxy),
            "negative classes": self.classes >= 0,
        }
        return [defect for defect, sound in checks.items() if not sound.all()]


@dataclass(frozen=True, eq=False)
class Anchors:
    """A decoded head, before any threshold."""

    boxes_xyxy: Floats  # [N,4]
    scores: Floats  # [N,C]
