"""What suppression means. One value of this drives the NumPy reference and every graph."""

from typing import Literal

from pydantic import Field

from deploytool.spec.frozen import Frozen

Method = Literal["hard", "none"]
MOST_BOXES = 100_000


class Suppression(Frozen):
    nms: Method = "hard"
    conf: float = Field(default=0.25, ge=0, lt=1)
    iou: float = Field(default=0.45, ge=0, le=1)
    max_det: int = Field(default=300, ge=1, le=MOST_BOXES)
    max_candidates: int = Field(default=3840, ge=1, le=MOST_BOXES)  # TensorRT's TopK limit
    agnostic: bool = False
    multi_label: bool = False

    def idle_fields(self) -> set[str]:
        """The settings that have no effect with this method."""
        return {"iou", "agnostic"} if self.nms == "none" else set()
