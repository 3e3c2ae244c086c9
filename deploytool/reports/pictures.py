"""Detections drawn on their images."""

import colorsys
from collections.abc import Callable

import cv2
import numpy as np

from deploytool.analysis.prediction import ImagePrediction
from deploytool.boxes.detections import Detections
from deploytool.boxes.geometry import iou, outlines
from deploytool.data.decoding import read_bgr
from deploytool.data.pixels import Pixels
from deploytool.reports.text import counted

FONT, FONT_SCALE = cv2.FONT_HERSHEY_SIMPLEX, 0.42
SMALLEST_SIDE = 500  # smaller images are enlarged, so that labels do not bury their objects
GOLDEN_RATIO = 0.618  # steps of this keep neighbouring classes far apart in hue
STACKED_IOU = 0.8
BAR = 30
FAR = 100_000  # pixels; OpenCV takes coordinates as 32-bit integers


def picture(image: ImagePrediction, class_name: Callable[[int], str]) -> bytes:
    """A PNG. With the boxes from before suppression, two captioned panels side by side."""
    pixels = read_bgr(image.file.path, image.file.pixel_range)
    canvas = _drawn(_tinted(pixels, image), image.detections, class_name)
    if image.before is not None:
        left = captioned(_drawn(pixels, image.before, class_name), "before NMS", len(image.before))
        right = captioned(canvas, "after NMS", len(image.detections))
        canvas = np.hstack([left, np.full((len(left), 8, 3), 255, np.uint8), right])
    return cv2.imencode(".png", canvas)[1].tobytes()


def _tinted(pixels: Pixels, image: ImagePrediction) -> Pixels:
    canvas = pixels.copy()
    for mask, kind in reversed(list(zip(image.masks, image.detections.classes.tolist(), strict=False))):
        inside = mask.pixels()
        canvas[inside] = (pixels[inside] + np.array(_colour(kind))) / 2
    return canvas


def _draw_shape(canvas: Pixels, one: Detections, zoom: int, weight: int) -> None:
    colour, angles = _colour(int(one.classes[0])), one.extras.get("angles", np.zeros(1, np.float32))
    outline = np.clip(outlines(np.column_stack([one.boxes_xyxy, angles])) * zoom, -FAR, FAR)
    cv2.polylines(canvas, [outline[0].round().astype(np.int32)], True, colour, weight)
    for x, y, *seen in one.extras["keypoints"][0].tolist() if "keypoints" in one.extras else ():
        if min(seen, default=1) > 0.5 and abs(x) + abs(y) < FAR:
            for radius, shade in ((2 * weight + 1, (0.0, 0.0, 0.0)), (2 * weight, colour)):
                cv2.circle(canvas, (round(x * zoom), round(y * zoom)), radius, shade, cv2.FILLED)


def _drawn(pixels: Pixels, detections: Detections, class_name: Callable[[int], str]) -> Pixels:
    zoom = -(-SMALLEST_SIDE // max(pixels.shape[:2]))
    canvas = np.ascontiguousarray(pixels.repeat(zoom, 0).repeat(zoom, 1))
    weight = max(1, round(max(canvas.shape[:2]) / 900))
    corners = np.clip(detections.upright().boxes_xyxy * zoom, 0, FAR).round().astype(int).tolist()
    classes, scores = detections.classes.tolist(), detections.scores.tolist()
    for row in reversed(range(len(detections))):  # the best go on top
        _draw_shape(canvas, detections[[row]], zoom, weight)
    for row, copies in reversed(_stacks(detections)):
        left, top, right, bottom = corners[row]
        text = f"{class_name(classes[row])} {scores[row]:.2f}" + (f" x{copies}" if copies > 1 else "")
        (width, height), descent = cv2.getTextSize(text, FONT, FONT_SCALE * weight, weight)
        if width <= 4 * (right - left):
            left = max(0, min(left, canvas.shape[1] - width))
            if top < height + descent:  # no room above: below a small box, inside a large one
                top = height + descent + (bottom if bottom - top < 4 * height else top)
            cv2.rectangle(
                canvas, (left, top - height - descent), (left + width, top), _colour(classes[row]), cv2.FILLED
            )
            cv2.putText(
                canvas, text, (left, top - descent), FONT, FONT_SCALE * weight, (0, 0, 0), weight, cv2.LINE_AA
            )
    return canvas


def _stacks(ranked: Detections) -> list[tuple[int, int]]:
    """Boxes that all but coincide share one label: the best row of each stack, and its size."""
    stacks, rest = [], np.arange(len(ranked))
    while len(rest):
        top, others = rest[0], rest[1:]
        same = (ranked.classes[others] == ranked.classes[top]) & (
            iou(ranked.shapes[top], ranked.shapes[others]) > STACKED_IOU
        )
        stacks.append((int(top), 1 + int(same.sum())))
        rest = others[~same]
    return stacks


def captioned(panel: Pixels, title: str, boxes: int) -> Pixels:
    bar = np.full((BAR, panel.shape[1], 3), 255, np.uint8)
    text = f"{title}: {counted(boxes, 'box')}"
    cv2.putText(bar, text, (6, BAR - 9), FONT, 0.6, (0, 0, 0), 1, cv2.LINE_AA)
    return np.vstack([bar, panel])


def _colour(kind: int) -> tuple[float, ...]:
    return tuple(255 * part for part in colorsys.hsv_to_rgb((0.3 + kind * GOLDEN_RATIO) % 1, 0.55, 1))
