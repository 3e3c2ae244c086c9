"""The verdict as one HTML page that needs no other file."""

import math
from collections.abc import Iterator, Sequence

from deploytool.data.decoding import read_bgr
from deploytool.data.preprocess import to_canvas
from deploytool.parity.results import Box, Comparison, ImageDifference, Verdict
from deploytool.reports import summary
from deploytool.reports.html import data_url, render

IMAGES_SHOWN = 8


def to_html(verdict: Verdict) -> str:
    pictures: dict[str, tuple[int, str]] = {}  # each is embedded once, however many panels show it
    for comparison in verdict.comparisons:
        for image in _shown(comparison):
            if image.path and image.image not in pictures:
                pictures[image.image] = len(pictures), _data_url(image, comparison, verdict)
    return render(
        "verdict.html", verdict=verdict, summary=summary, pictures=pictures, shown=_shown, drawable=_drawable
    )


def _shown(comparison: Comparison) -> Sequence[ImageDifference]:
    return (*comparison.worst_images, *comparison.excused_images)[:IMAGES_SHOWN]


def _drawable(boxes: Sequence[Box]) -> Iterator[tuple[Box, list[float]]]:
    """With left, top, width and height. The worst come last, to lie on top."""
    for box in reversed(boxes):
        if all(map(math.isfinite, box.xyxy)):
            x1, y1, x2, y2 = box.xyxy
            yield box, [round(each, 1) for each in (min(x1, x2), min(y1, y2), abs(x2 - x1), abs(y2 - y1))]


def _data_url(image: ImageDifference, comparison: Comparison, verdict: Verdict) -> str:
    """The picture as the network saw it."""
    assert image.path
    canvas, _ = to_canvas(
        read_bgr(image.path, verdict.pixel_range), verdict.input_size, comparison.settings.preprocess
    )
    return data_url(canvas)
