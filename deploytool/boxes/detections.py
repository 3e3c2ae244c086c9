"""The boxes of one image."""

from collections.abc import Sequence
from dataclasses import dataclass, fields

import numpy as np

from deploytool.boxes.geometry import Floats, Indices, Mask, well_formed


@dataclass(frozen=True, eq=False)
class Detections:
    boxes_xyxy: Floats  # [M,4]
    scores: Floats  # [M]
    classes: Indices  # [M]

    @classmethod
    def joined(cls, parts: Sequence["Detections"]) -> "Detections":
        return cls(*(np.concatenate([getattr(part, field.name) for part in parts]) for field in fields(cls)))

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, rows: Indices | Mask | slice | list[int]) -> "Detections":
        return Detections(self.boxes_xyxy[rows], self.scores[rows], self.classes[rows])

    def without(self, rows: Indices) -> "Detections":
        kept = np.ones(len(self), np.bool_)
        kept[rows] = False
        return self[kept]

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
        finite = np.isfinite(self.scores) & np.isfinite(self.boxes_xyxy).all(1)
        checks = {
            "scores or boxes that are NaN or infinite": finite,
            "scores outside 0..1": ((self.scores >= 0) & (self.scores <= 1)) | ~finite,
            "boxes that are inverted": well_formed(self.boxes_xyxy) | ~finite,
            "negative classes": self.classes >= 0,
        }
        return [defect for defect, sound in checks.items() if not sound.all()]


@dataclass(frozen=True, eq=False)
class Anchors:
    """A decoded head, before any threshold."""

    boxes_xyxy: Floats  # [N,4]
    scores: Floats  # [N,C]
