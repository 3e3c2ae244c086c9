"""Pictures into input tensors, and boxes back into picture pixels."""

from dataclasses import dataclass, replace

import cv2
import numpy as np

from deploytool.boxes.detections import Detections
from deploytool.boxes.geometry import Floats
from deploytool.data.images import Pixels
from deploytool.spec.preprocess import Preprocess


@dataclass(frozen=True)
class Placement:
    """Where a picture lies in the network's input. Pairs are x, y."""

    picture: tuple[int, int]
    resized: tuple[int, int]
    offset: tuple[int, int]

    def restore(self, detections: Detections) -> Detections:
        """Undoes the resize and clips to the picture."""
        picture, resized, offset = (np.tile(pair, 2) for pair in (self.picture, self.resized, self.offset))
        boxes = np.clip((detections.boxes_xyxy - offset) * picture / resized, 0, picture)
        return replace(detections, boxes_xyxy=boxes.astype(np.float32))


def place(picture: tuple[int, int], canvas: tuple[int, int], preprocess: Preprocess) -> Placement:
    if preprocess.resize == "stretch":
        return Placement(picture, canvas, (0, 0))
    centred = preprocess.resize == "letterbox"
    scale = min(canvas[0] / picture[0], canvas[1] / picture[1])
    # The makers differ: Ultralytics rounds the resized sides and YOLOX truncates them.
    width, height = (max(1, round(side * scale) if centred else int(side * scale)) for side in picture)
    offset = ((canvas[0] - width) // 2, (canvas[1] - height) // 2) if centred else (0, 0)
    return Placement(picture, (width, height), offset)


def to_canvas(bgr: Pixels, size: tuple[int, int], preprocess: Preprocess) -> tuple[Pixels, Placement]:
    """Resized and padded to a size of (H, W)."""
    placement = place((bgr.shape[1], bgr.shape[0]), (size[1], size[0]), preprocess)
    (left, top), (width, height) = placement.offset, placement.resized
    canvas = np.full((*size, 3), preprocess.pad, np.uint8)
    canvas[top : top + height, left : left + width] = cv2.resize(bgr, (width, height))
    return canvas, placement


def write_tensor(canvas: Pixels, preprocess: Preprocess, tensor: Floats) -> None:
    """Into [3,H,W]."""
    planes = cv2.split(canvas)[:: -1 if preprocess.channels == "rgb" else 1]
    for plane, result, mean, std in zip(planes, tensor, preprocess.mean, preprocess.std, strict=True):
        np.divide(
            np.subtract(plane, np.float32(mean), dtype=np.float32) if mean else plane,
            np.float32(std),
            out=result,
            dtype=np.float32,
        )


def blank_tensor(size: tuple[int, int], preprocess: Preprocess) -> Floats:
    tensor = np.empty((3, *size), np.float32)
    write_tensor(np.full((*size, 3), preprocess.pad, np.uint8), preprocess, tensor)
    return tensor
