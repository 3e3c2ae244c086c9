"""Descriptions of a model's inputs and outputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

OUTPUT_NAMES = ("num_dets", "det_boxes", "det_scores", "det_classes")

PROTOTYPES = "mask_prototypes"
PACKED_NAMES = ("output0", "output1")
TO_CHANNELS_LAST, TO_CHANNELS_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)

OutputForm = Literal["tensors", "packed", "flat"]
Extra = Literal["mask_coefficients", "keypoints", "angles", "mask_samples"]
ExtraShapes = Mapping[Extra, tuple[int, ...]]  # of one box's
Precision = Literal["fp32", "fp16", "bf16", "int8"]  # finest first
WrittenPrecision = Literal["fp32", "fp16", "int8"]  # what `export` and `build` can be asked for
Shape = tuple[int | str, ...]  # a name stands for a size that is free to change


@dataclass(frozen=True)
class TensorInfo:
    name: str
    dtype: str
    shape: Shape

    def __str__(self) -> str:
        return f"{self.name} {self.dtype} {bracketed(self.shape)}"


def bracketed(shape: Shape) -> str:
    return f"[{','.join(map(str, shape))}]"


def channels_come_last(image: Sequence[object]) -> bool:
    """Of an input's shape."""
    return len(image) == 4 and image[3] == 3 and image[1] != 3
