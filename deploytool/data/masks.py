"""Instance masks in the pixels of a picture, from coefficients and prototypes."""

from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

from deploytool.boxes.detections import Detections
from deploytool.boxes.geometry import Floats, Mask
from deploytool.data.preprocess import Placement
from deploytool.spec.head import Size


@dataclass(frozen=True, eq=False)
class InstanceMask:
    """Only the part within its box is kept, at a bit per pixel."""

    picture: Size
    rows: slice
    columns: slice
    bits: NDArray[np.uint8]

    def pixels(self) -> Mask:
        """[H,W] of the whole picture."""
        whole = np.zeros(self.picture, np.bool_)
        part = whole[self.rows, self.columns]
        part[:] = np.unpackbits(self.bits, count=part.size).reshape(part.shape)
        return whole

    def run_lengths(self) -> list[int]:
        """As COCO counts them: down the columns, starting with background."""
        flat = self.pixels().ravel("F")
        changes = np.flatnonzero(np.diff(flat, prepend=False))
        return list(np.diff([0, *changes, len(flat)]).tolist())

    def outline(self) -> Floats:
        """[n,2] around its largest piece."""
        pieces, _ = cv2.findContours(self.pixels().view(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
        return np.asarray(max(pieces, key=cv2.contourArea) if pieces else [], np.float32).reshape(-1, 2)


def masks_of(
    restored: Detections, prototypes: Floats, size: Size, placement: Placement
) -> tuple[InstanceMask, ...]:
    """Where a box's weighted sum of the prototypes, enlarged bilinearly, is positive."""
    per_input = np.divide(prototypes.shape[:0:-1], size[::-1])
    scale = per_input * placement.resized / placement.picture
    masks = []
    for box, weights in zip(restored.upright().boxes_xyxy, restored.extras["mask_coefficients"], strict=True):
        left, top, right, bottom = np.clip(np.ceil(box - 0.5), 0, placement.picture * 2).astype(int).tolist()
        inside = np.zeros(0, np.bool_)
        if right > left and bottom > top:
            start = (np.array([left, top]) + 0.5) * scale + per_input * placement.offset - 0.5
            inside = (
                cv2.warpAffine(
                    np.tensordot(weights, prototypes, 1),
                    np.column_stack([np.diag(scale), start]),
                    (right - left, bottom - top),
                    flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP,
                    borderMode=cv2.BORDER_REPLICATE,
                )
                > 0
            )
        masks.append(
            InstanceMask(placement.picture[::-1], slice(top, bottom), slice(left, right), np.packbits(inside))
        )
    return tuple(masks)
