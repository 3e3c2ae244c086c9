"""The page of `diagnose`."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import cv2
import numpy as np

from deploytool.analysis.doubles.results import Box, Diagnosis
from deploytool.data.decoding import read_bgr
from deploytool.data.pixels import Pixels
from deploytool.reports import doubles
from deploytool.reports.html import data_url, render

CROP_SIDE, CROP_MARGIN = 320, 0.12


@dataclass(frozen=True)
class View:
    """A rectangle of a picture, in its pixels."""

    left: int
    top: int
    width: int
    height: int
    url: str | None  # None where only the boxes are known


def to_html(found: Diagnosis) -> str:
    read = partial(read_bgr, pixel_range=found.pixel_range)
    return render(
        "doubles.html", found=found, words=doubles, crop=partial(_crop, read), whole=partial(_whole, read)
    )


def _crop(read: Callable[[Path], Pixels], path: Path | None, boxes: Sequence[Box]) -> View:
    """A square around the boxes. It is grey beyond the picture."""
    corners = np.array([box.xyxy for box in boxes])
    low, high = corners[:, :2].min(0), corners[:, 2:].max(0)
    side = math.ceil((high - low).max() * (1 + 2 * CROP_MARGIN)) + 2
    left, top = np.floor((low + high - side) / 2).astype(int).tolist()
    return View(left, top, side, side, _square(read(path), left, top, side) if path else None)


def _square(pixels: Pixels, left: int, top: int, side: int) -> str:
    # OpenCV counts from the middle of a pixel, and boxes from its corner.
    zoom = 2 * CROP_SIDE / side
    moves = np.array([[zoom, 0, (0.5 - left) * zoom - 0.5], [0, zoom, (0.5 - top) * zoom - 0.5]])
    square = cv2.warpAffine(pixels, moves, (2 * CROP_SIDE, 2 * CROP_SIDE), borderValue=(114, 114, 114))
    return data_url(np.asarray(square, np.uint8), CROP_SIDE)


def _whole(read: Callable[[Path], Pixels], path: Path | None, boxes: Sequence[Box]) -> View:
    if path is None:
        right, bottom = (max(1, *(math.ceil(box.xyxy[axis]) for box in boxes)) for axis in (2, 3))
        return View(0, 0, right, bottom, None)
    pixels = read(path)
    return View(0, 0, pixels.shape[1], pixels.shape[0], data_url(pixels))
