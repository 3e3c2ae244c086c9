"""What suppression means. One value of this drives the NumPy reference and every graph."""

import math
from collections.abc import Container
from typing import Any, Literal

from pydantic import Field, NonNegativeInt, field_validator

from deploytool.errors import InputError
from deploytool.spec.frozen import Frozen, flag

Method = Literal["hard", "diou", "soft-linear", "soft-gaussian", "none"]
Cap = Literal["max_det", "max_candidates"]
MOST_BOXES = 100_000
TENSORRT_TOPK_LIMIT = 3840
RARE = ("class_group", "small_box", "small_box_iou", "pixel_offset", "min_area", "merge_iou")


class Suppression(Frozen):
    nms: Method = "hard"
    conf: float = Field(default=0.25, ge=0, lt=1)
    iou: float = Field(default=0.45, ge=0, le=1)
    max_det: int = Field(default=300, ge=1, le=MOST_BOXES)
    max_candidates: int | None = Field(default=None, ge=1, le=MOST_BOXES)  # None lets all of them in
    agnostic: bool = False
    multi_label: bool = False
    class_group: tuple[tuple[NonNegativeInt, ...], ...] = ()
    diou_beta: float = Field(default=1, gt=0, le=100)
    sigma: float = Field(default=0.5, ge=1e-6, le=1e6)
    small_box: float | None = Field(default=None, gt=0, le=1e6)
    small_box_iou: float | None = Field(default=None, ge=0, le=1)
    pixel_offset: bool = False
    min_area: float = Field(default=0, ge=0, le=1e12)
    merge_iou: float | None = Field(default=None, ge=0, lt=1)
    merge_ratio: float = Field(default=1.5, ge=1, le=1e6)

    @field_validator("class_group")
    @classmethod
    def _disjoint_and_in_order(cls, groups: tuple[tuple[int, ...], ...]) -> tuple[tuple[int, ...], ...]:
        members = [kind for group in groups for kind in group]
        if len(set(members)) < len(members):
            raise ValueError("should name each class once")
        if any(len(group) < 2 for group in groups):
            raise ValueError("should name two classes or more")
        return tuple(sorted(tuple(sorted(group)) for group in groups))

    @property
    def is_plain_hard(self) -> bool:
        """What the usual NMS operators do."""
        return self.nms == "hard" and self.small_box is None and not self.pixel_offset

    @property
    def most_boxes(self) -> int:
        """The most detections that an image can have under both caps."""
        return min(self.max_det, self.max_candidates or self.max_det)

    def idle_fields(self) -> dict[str, str]:
        """The settings that have no effect, and why."""
        unused = {
            "hard": ["diou_beta", "sigma"],
            "diou": ["sigma"],
            "soft-linear": ["diou_beta", "sigma"],
            "soft-gaussian": ["iou", "small_box", "small_box_iou", "diou_beta"],
            "none": ["iou", "small_box", "small_box_iou", "diou_beta", "sigma", "agnostic", "class_group"],
        }[self.nms]
        if self.nms == "none" and self.merge_iou is None:
            unused.append("pixel_offset")
        idle = dict.fromkeys(unused, f"with --nms {self.nms}")
        if self.agnostic:
            idle.setdefault("class_group", "with --agnostic")
        if self.merge_iou is None:
            idle["merge_ratio"] = "without --merge-iou"
        return idle

    def refuse_idle(self, given: Container[str]) -> None:
        for name, reason in self.idle_fields().items():
            # Stating that something is off asks for no effect.
            if name in given and getattr(self, name) is not False and getattr(self, name) != ():
                raise InputError(
                    f"{flag(name)} has no effect {reason}",
                    hint="leave it out of the flags and of any --config",
                )

    def in_effect(self) -> dict[str, Any]:
        """The settings worth showing: no idle ones, and no rare ones that are off."""
        optional = (*RARE, "max_candidates")
        off = {name for name in optional if getattr(self, name) == Suppression.model_fields[name].default}
        return self.model_dump(exclude=off | set(self.idle_fields()))

    def group_of_each_class(self, classes: int) -> list[int]:
        """Boxes compete when their classes have the same entry. Entries count up from 0."""
        leaders = {kind: group[0] for group in self.class_group for kind in group}
        numbers: dict[int, int] = {}
        return [
            numbers.setdefault(0 if self.agnostic else leaders.get(kind, kind), len(numbers))
            for kind in range(classes)
        ]

    def require_sense(self) -> None:
        if (self.small_box is None) != (self.small_box_iou is None):
            raise InputError("--small-box and --small-box-iou go together", hint="both, or neither")
        if self.without_idle_merge() is not self:
            raise InputError(
                f"--merge-iou {self.merge_iou} has no effect: --nms {self.nms} leaves no pair above it",
                hint="a lower --merge-iou, or settings that suppress less",
            )

    def at(self, conf: float) -> "Suppression":
        return self.model_copy(update={"conf": conf}).without_idle_merge()

    def without_idle_merge(self) -> "Suppression":
        idle = self.merge_iou is not None and not self._leaves_pairs_above(self.merge_iou)
        return self.model_copy(update={"merge_iou": None}) if idle else self

    def _leaves_pairs_above(self, overlap: float) -> bool:
        threshold = max(self.iou, self.small_box_iou or 0)
        match self.nms:
            case "hard":
                return overlap < threshold
            case "diou":  # at this IoU, centres are at most (1 - IoU) / 2 of the diagonal apart
                return bool(overlap - ((1 - overlap) / 2) ** (2 * self.diou_beta) < threshold)
            case "soft-linear":
                return overlap < threshold or 1 - overlap > self.conf
            case "soft-gaussian":
                return math.exp(-(overlap**2) / self.sigma) > self.conf
            case "none":
                return True
