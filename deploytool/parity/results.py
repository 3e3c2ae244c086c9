"""What `verify` found."""

from collections.abc import Mapping
from dataclasses import dataclass

from deploytool.heads.settings import Settings
from deploytool.runtimes.model import Runtime
from deploytool.spec.tensors import Precision
from deploytool.spec.tolerances import Tolerances


@dataclass(frozen=True)
class Finding:
    """A reason to fail."""

    code: str
    message: str
    hint: str


@dataclass(frozen=True)
class Box:
    xyxy: tuple[float, ...]  # network-input pixels
    score: float
    class_index: int
    nearest_iou: float  # with any box on the other side


@dataclass(frozen=True)
class ImageDifference:
    image: str
    reference_boxes: int
    candidate_boxes: int
    missing: int
    extra: int
    best_missing: Box | None
    best_extra: Box | None


@dataclass
class Counts:
    reference: int = 0
    candidate: int = 0
    matched: int = 0
    missing: int = 0
    extra: int = 0
    excused: int = 0
    excused_missing: int = 0  # the part of `excused` that only the reference has
    differing_images: int = 0


@dataclass
class Drift:
    """The worst over all matched pairs."""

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
class Run:
    model: str
    runtime: Runtime
    runtime_version: str
    emulated: bool  # standard operators stood in for a TensorRT plugin


@dataclass(frozen=True)
class Comparison:
    candidate: Run
    passed: bool
    findings: tuple[Finding, ...]
    precision: Precision
    tolerances: Tolerances
    settings: Settings
    declared: Mapping[str, object]  # by the contract
    in_graph: Mapping[str, float | str]
    observed_in_reference: Observed
    observed_in_candidate: Observed
    counts: Counts
    drift: Drift
    worst_images: tuple[ImageDifference, ...]
    not_verified: tuple[str, ...]


@dataclass(frozen=True)
class Verdict:
    passed: bool
    runtimes: tuple[Runtime, ...]  # those that really executed
    images: int
    input_size: tuple[int, int]
    reference: Run
    comparisons: tuple[Comparison, ...]
