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


def to_tensor(bgr: Pixels, size: tuple[int, int], preprocess: Preprocess) -> tuple[Floats, Placement]:
    """[3,H,W] for a size of (H, W)."""
    placement = place((bgr.shape[1], bgr.shape[0]), (size[1], size[0]), preprocess)
    (left, top), (width, height) = placement.offset, placement.resized
    canvas = np.full((*size, 3), preprocess.pad, np.uint8)
    canvas[top : top + height, left : left + width] = cv2.resize(bgr, (width, height))
    planes = cv2.split(canvas)
    tensor = np.array(planes[::-1] if preprocess.channels == "rgb" else planes, np.float32)
    tensor -= np.array(preprocess.mean, np.float32)[:, None, None]
    tensor /= np.array(preprocess.std, np.float32)[:, None, None]
    return tensor, placement
