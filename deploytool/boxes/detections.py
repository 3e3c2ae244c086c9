"""The boxes of one image."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate

import numpy as np

from deploytool.boxes.geometry import Floats, Indices, Mask, outlines, well_formed
from deploytool.spec.tensors import Extra, ExtraShapes

Extras = Mapping[Extra, Floats]  # each has a row per box
Rows = Indices | Mask | slice | list[int]


def named_extras(columns: Floats, shapes: ExtraShapes) -> dict[Extra, Floats]:
    """From [M,E], which has them side by side."""
    parts = np.split(columns, list(accumulate(map(math.prod, shapes.values()))), axis=1)
    return {
        name: part.reshape(len(columns), *shape)
        for (name, shape), part in zip(shapes.items(), parts, strict=False)
    }


def rows_of(extras: Extras, rows: Rows) -> Extras:
    return {name: values[rows] for name, values in extras.items()}


@dataclass(frozen=True, eq=False)
class Detections:
    boxes_xyxy: Floats  # [M,4]; of an oriented box, before it is turned about its centre
    scores: Floats  # [M]
    classes: Indices  # [M]
    extras: Extras = field(default_factory=dict)

    @classmethod
    def joined(cls, parts: Sequence["Detections"]) -> "Detections":
        """With the extras that all of them have alike."""
        shapes = [{(name, each.shape[1:]) for name, each in part.extras.items()} for part in parts]
        return cls(
            np.concatenate([part.boxes_xyxy for part in parts]),
            np.concatenate([part.scores for part in parts]),
            np.concatenate([part.classes for part in parts]),
            {
                name: np.concatenate([part.extras[name] for part in parts])
                for name, _ in set.intersection(*shapes)
            },
        )

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, rows: Rows) -> "Detections":
        return Detections(
            self.boxes_xyxy[rows], self.scores[rows], self.classes[rows], rows_of(self.extras, rows)
        )

    @property
    def shapes(self) -> Floats:
        """What overlaps are measured on: the boxes, followed by their angles if they have any."""
        angles = self.extras.get("angles")
        return self.boxes_xyxy if angles is None else np.column_stack([self.boxes_xyxy, angles])

    def upright(self) -> "Detections":
        """With the boxes that enclose oriented ones."""
        if "angles" not in self.extras:
            return self
        points = outlines(self.shapes)
        return replace(self, boxes_xyxy=np.hstack([points.min(1), points.max(1)]), extras={})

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
        finite = np.isfinite(self.scores) & np.isfinite(self.shapes).all(1)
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
    extras: Extras = field(default_factory=dict)

    def __getitem__(self, rows: Rows) -> "Anchors":
        return Anchors(self.boxes_xyxy[rows], self.scores[rows], rows_of(self.extras, rows))

    def offered(self, anchor: Indices, kind: Indices) -> Detections:
        """These anchors, each as that class."""
        return Detections(
            self.boxes_xyxy[anchor], self.scores[anchor, kind], kind, rows_of(self.extras, anchor)
        )
