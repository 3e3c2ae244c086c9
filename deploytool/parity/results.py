"""What `verify` found."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from deploytool.boxes.caps import CapsReached
from deploytool.compare.reasons import Reason
from deploytool.heads.settings import Settings
from deploytool.runtimes.catalogue import Runtime
from deploytool.spec.options import PixelRange
from deploytool.spec.tensors import Precision
from deploytool.spec.tolerances import Tolerances

SCORE_BINS = 50
Stage = Literal["network", "post-processing"]


@dataclass(frozen=True)
class Finding:
    """A reason to fail."""

    code: str
    message: str
    hint: str


@dataclass(frozen=True)
class Cause:
    """What most likely went wrong."""

    code: str
    message: str
    hint: str
    value: float | None = None  # the threshold, cap, shift or scale that the candidate seems to have


@dataclass(frozen=True)
class Box:
    xyxy: tuple[float, ...]  # network-input pixels; it encloses an oriented box
    score: float
    class_index: int
    nearest_iou: float  # with any box on the other side
    reason: Reason | None = None  # None if it was matched
    change: str | None = None  # how it differs from the other side's box of the same object, if there is one


@dataclass(frozen=True)
class ImageDifference:
    image: str
    path: Path | None  # None when recordings were compared without their images
    reference_boxes: int
    candidate_boxes: int
    missing: int
    extra: int
    excused: int
    best_missing: Box | None
    best_extra: Box | None
    in_reference: tuple[Box, ...]  # up to 300, unmatched ones first
    in_candidate: tuple[Box, ...]
    changed: int
    tail: int
    best_changed: Box | None  # as the reference has it


@dataclass
class Counts:
    reference: int = 0
    candidate: int = 0
    matched: int = 0
    missing: int = 0
    extra: int = 0
    changed: int = 0  # one object on both sides, with another score or other corners
    tail: int = 0  # differences beyond the tolerances but within the ceiling
    excused: int = 0
    excused_missing: int = 0  # the part of `excused` that only the reference has
    differing_images: int = 0


@dataclass
class Drift:
    """The worst over all matched and changed boxes."""

    lowest_iou: float | None = None
    score: float | None = None
    box_px: float | None = None


@dataclass
class Observed:
    """What the outputs show of the thresholds."""

    lowest_score: float | None = None
    highest_iou: float | None = None
    most_boxes: int = 0


@dataclass(frozen=True)
class Distributions:
    reference_scores: tuple[int, ...]  # boxes in each of 50 equal steps from 0 to 1
    candidate_scores: tuple[int, ...]
    box_counts: tuple[tuple[int, int, int], ...]  # the reference's, the candidate's, and on how many images

    @property
    def images(self) -> int:
        return sum(images for *_, images in self.box_counts)


@dataclass(frozen=True)
class Probe:
    name: Literal["blank", "batch", "paths", "sizes", "crowd", "heads"]
    status: Literal["passed", "failed", "skipped", "inconclusive"]
    detail: str


@dataclass(frozen=True)
class Unexercised:
    """What neither the sample's boxes nor the raw heads showed."""

    classes: tuple[int, ...]
    sizes: tuple[str, ...]  # ranges of the square root of a box's area


@dataclass(frozen=True)
class Precisions:
    """COCO's average precision, over IoUs from 0.5 to 0.95 and at two of them."""

    ap: float
    ap50: float
    ap75: float


@dataclass(frozen=True)
class Accuracy:
    reference: Precisions
    candidate: Precisions
    max_drop: float
    ap_max_dets: int  # the `maxDets` with which pycocotools gives these figures
    warnings: tuple[str, ...]  # what they leave out


@dataclass(frozen=True)
class Run:
    model: str
    runtime: Runtime
    runtime_version: str
    emulated: bool  # standard operators stood in for a TensorRT plugin
    recorded_from: str | None  # if `model` is a recording
    known_current: bool  # False for a recording whose model is not there to be checked


@dataclass(frozen=True)
class Comparison:
    candidate: Run
    passed: bool
    findings: tuple[Finding, ...]
    diagnosis: tuple[Cause, ...]
    fault_in: tuple[Stage, ...]  # empty unless raw outputs tell
    judged_by: Literal["raw head", "final boxes"]  # of the reference
    precision: Precision  # the coarser of the two sides', unless it was given
    tolerances: Tolerances
    tolerances_overridden: bool
    settings: Settings
    declared: Mapping[str, object]  # by the contract
    in_graph: Mapping[str, bool | float | str]
    caps: Mapping[str, int]  # `max_per_class` and `max_candidates`, where the graph shows them
    caps_reached: CapsReached
    caps_in_force: Mapping[str, int]  # the expected ones, its target's limit, and any cap per class
    observed_in_reference: Observed
    observed_in_candidate: Observed
    counts: Counts
    reasons: Mapping[Reason, int]  # of the unmatched boxes
    drift: Drift
    distributions: Distributions
    probes: tuple[Probe, ...]
    accuracy: Accuracy | None
    worst_images: tuple[ImageDifference, ...]
    excused_images: tuple[ImageDifference, ...]  # those whose every difference was excused
    not_verified: tuple[str, ...]
    unexercised: Unexercised


@dataclass(frozen=True)
class Verdict:
    passed: bool
    runtimes: tuple[Runtime, ...]  # those that really executed, now or when they were recorded
    images: int
    input_size: tuple[int, int]
    reference: Run
    comparisons: tuple[Comparison, ...]
    pixel_range: PixelRange | None = None
