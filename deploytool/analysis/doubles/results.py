"""What `diagnose` finds. Boxes are in the pixels of their pictures."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

import numpy as np

from deploytool.boxes.caps import CapsReached
from deploytool.boxes.geometry import Floats, Indices
from deploytool.boxes.pairs import Cause
from deploytool.spec.options import PixelRange
from deploytool.spec.suppression import Suppression

# What is examined: a raw head's candidates, those inside an export, or boxes that are already final.
Kind = Literal["raw", "export", "final"]
# A suppressed box lies on an object that has a box left, on one that has none, or on none of its class.
Fate = Literal["kept", "duplicate", "real", "background"]
FATES: tuple[Fate, ...] = get_args(Fate)
BINS = 20  # of equal width, from 0 to 1


@dataclass(frozen=True)
class Box:
    xyxy: tuple[float, ...]
    name: str
    score: float | None  # None for a label
    fate: Fate | None = None  # in a scene, with labels


@dataclass(frozen=True)
class Example:
    image: str
    path: Path | None
    boxes: tuple[Box, ...]
    iou: float  # of the first two
    survives: bool


@dataclass(frozen=True)
class Explained:
    cause: Cause
    meaning: str
    pairs: int
    images: int
    surviving_pairs: int
    on_two_objects: int | None  # pairs whose boxes lie on two labelled objects
    advice: str
    in_training: str | None
    examples: tuple[Example, ...]


@dataclass(frozen=True)
class Confusion:
    names: tuple[str, str]
    classes: tuple[int, int]
    pairs: int
    images: int
    images_with_rarer: int  # those in which the rarer of the two classes has any box
    labelled_together: int | None  # images in which they are two objects, one on the other


@dataclass(frozen=True)
class StridePair:
    strides: tuple[int, int]
    pairs: int


@dataclass(frozen=True)
class Spread:
    """Histograms of BINS, before and after suppression."""

    before: tuple[int, ...]
    after: tuple[int, ...]


@dataclass(frozen=True)
class Ceiling:
    """The share of the objects that hard NMS loses, even if every box is perfect."""

    iou: float
    per_class: float
    agnostic: float


@dataclass(frozen=True)
class Suppressed:
    duplicate: int
    real: int
    background: int


@dataclass(frozen=True)
class LabelEvidence:
    objects: int
    overlaps: tuple[int, ...]  # BINS, of pairs of one category
    labelled_twice: int  # pairs of one category with all but the same box
    ceilings: tuple[Ceiling, ...]
    suppressed: Suppressed
    lost: Mapping[str, tuple[Box, ...]]  # by image, the objects whose every box was suppressed


@dataclass(frozen=True)
class Scene:
    image: str
    path: Path | None
    pairs: int
    surviving_pairs: int
    boxes_before: int
    boxes_after: int
    before: tuple[Box, ...]  # the best of them
    after: tuple[Box, ...]
    doubled: tuple[int, ...]  # the places in `after` of the boxes that are still in a pair
    lost: tuple[Box, ...]


@dataclass(frozen=True)
class Diagnosis:
    source: str
    kind: Kind
    images: int
    overlap: float
    suppression: Suppression
    origins: Mapping[str, str]
    boxes_before: int
    boxes_after: int
    causes: tuple[Explained, ...]  # every one, the most frequent first
    strides: tuple[StridePair, ...] | None  # of the strong duplicates; None if the head does not show them
    confusions: tuple[Confusion, ...]
    class_groups: tuple[str, ...]  # values for --class-group
    overlaps: Spread  # of pairs of one class
    overlaps_reading: str
    scores: Spread
    labels: LabelEvidence | None
    worst_images: tuple[Scene, ...]
    warnings: tuple[str, ...]
    caps_reached: CapsReached
    pixel_range: PixelRange | None = None


def histogram(values: Floats) -> Indices:
    """A bin holds its upper edge, as a threshold there lets that value pass."""
    edges = (np.arange(1, BINS) / BINS).astype(np.float32)
    return np.bincount(np.searchsorted(edges, values), minlength=BINS)
