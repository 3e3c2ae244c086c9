"""Pictures into input tensors, and boxes back into picture pixels."""

from dataclasses import dataclass, replace

import cv2
import numpy as np

from deploytool.boxes.detections import Detections
from deploytool.boxes.geometry import Floats, outlines
from deploytool.data.pixels import Pixels
from deploytool.spec.preprocess import Preprocess

FILTERS = {"linear": cv2.INTER_LINEAR, "cubic": cv2.INTER_CUBIC, "area": cv2.INTER_AREA}


@dataclass(frozen=True)
class Placement:
    """Where a picture lies in the network's input. Pairs are x, y."""

    picture: tuple[int, int]
    resized: tuple[int, int]
    offset: tuple[int, int]

    def restore(self, detections: Detections) -> Detections:
        """Undoes the resize, and clips upright boxes to the picture."""
        extras = dict(detections.extras)
        if "keypoints" in extras:
            points = extras["keypoints"]
            extras["keypoints"] = np.concatenate([self._in_picture(points[..., :2]), points[..., 2:]], -1)
        if "angles" in extras:
            # A stretch shears a box that is turned. It keeps its centre, and the direction of its width.
            corners = self._in_picture(outlines(detections.shapes))
            along, across = corners[:, 1] - corners[:, 0], corners[:, 3] - corners[:, 0]
            half = np.column_stack([np.hypot(*along.T), np.hypot(*across.T)]) / 2
            turn = np.arctan2(along[:, 1], along[:, 0]) - extras["angles"]
            extras["angles"] = extras["angles"] + np.arctan(np.tan(turn)) * along.any(1)
            boxes = np.hstack([corners.mean(1) - half, corners.mean(1) + half])
        else:
            boxes = np.clip(self._in_picture(detections.boxes_xyxy.reshape(-1, 2, 2)), 0, self.picture)
        return replace(detections, boxes_xyxy=boxes.reshape(-1, 4).astype(np.float32), extras=extras)

    def _in_picture(self, points: Floats) -> Floats:
        return np.asarray((points - self.offset) * self.picture / self.resized, np.float32)


def place(picture: tuple[int, int], canvas: tuple[int, int], preprocess: Preprocess) -> Placement:
    if preprocess.resize == "stretch":
        return Placement(picture, canvas, (0, 0))
    centred = preprocess.resize == "letterbox"
    scale = min((room - preprocess.margin) / side for room, side in zip(canvas, picture, strict=True))

    width, height = (
        max(1, int(side * scale) if preprocess.truncate else round(side * scale)) for side in picture
    )
    offset = ((canvas[0] - width) // 2, (canvas[1] - height) // 2) if centred else (0, 0)
    return Placement(picture, (width, height), offset)


def to_canvas(bgr: Pixels, size: tuple[int, int], preprocess: Preprocess) -> tuple[Pixels, Placement]:
    """Resized and padded to a size of (H, W)."""
    placement = place((bgr.shape[1], bgr.shape[0]), (size[1], size[0]), preprocess)
    (left, top), (width, height) = placement.offset, placement.resized
    canvas = np.full((*size, 3), preprocess.pad, np.uint8)
    resized = cv2.resize(bgr, (width, height), interpolation=FILTERS[preprocess.interpolation])
    canvas[top : top + height, left : left + width] = resized
    return canvas, placement
