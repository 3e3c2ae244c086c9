"""What `tune` finds."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from deploytool.heads.settings import Settings
from deploytool.spec.suppression import Suppression

SCORE_FLOOR = 0.001


@dataclass(frozen=True)
class Point:
    """The boxes above a score threshold, of all classes together, judged at IoU 0.5."""

    conf: float
    boxes: int
    precision: float
    recall: float
    f1: float
    duplicate_rate: float  # the share of the boxes that lie on an object that a better box has found


@dataclass(frozen=True)
class Curve:
    conf: tuple[float, ...]
    precision: tuple[float, ...]
    recall: tuple[float, ...]
    f1: tuple[float, ...]


@dataclass(frozen=True)
class Scored:
    flags: str  # those that the settings differ in
    suppression: Suppression  # as its AP was measured
    ap: float
    ap50: float
    ap75: float
    gain: float  # in AP, over the current setting
    gain_interval: tuple[float, float] | None  # None on too few images
    chosen: Point | None  # None if no threshold has a right box, or the required precision
    curve: Curve

    @property
    def is_better(self) -> bool:
        return self.gain_interval is not None and self.gain_interval[0] > 0

    @property
    def is_worse(self) -> bool:
        return self.gain_interval is not None and self.gain_interval[1] < 0


@dataclass(frozen=True)
class Tuning:
    model: str
    is_export: bool
    images: int
    objects: int
    most_objects: int  # in one image
    ap_max_dets: int  # the `maxDets` with which pycocotools gives the same AP
    settings: Settings  # the current ones
    min_precision: float | None
    current: Scored
    current_point: Point  # at the current score threshold and --max-det
    recommended: Scored  # the current one, unless another is better beyond noise
    cleaner: Scored | None  # one with far fewer duplicates, if that has many
    results: tuple[Scored, ...]  # by falling AP
    config: Mapping[str, Any]  # the options for `export`
    path: Path | None  # where they were written
    warnings: tuple[str, ...]
