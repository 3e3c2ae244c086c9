"""The verdict as one HTML page that needs no other file."""

import base64
import math
from collections.abc import Iterator, Sequence
from importlib import resources

import cv2
import jinja2

from deploytool.data.images import read_bgr
from deploytool.data.preprocess import to_canvas
from deploytool.errors import printable
from deploytool.parity.results import Box, Comparison, ImageDifference, Verdict
from deploytool.reports import plots, summary

IMAGES_SHOWN = 8
LONGEST_SIDE = 800


def to_html(verdict: Verdict) -> str:
    environment = jinja2.Environment(
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    template = environment.from_string(resources.files(__package__).joinpath("page.html").read_text("utf-8"))
    pictures: dict[str, tuple[int, str]] = {}  # each is embedded once, however many panels show it
    for comparison in verdict.comparisons:
        for image in _shown(comparison):
            if image.path and image.image not in pictures:
                pictures[image.image] = len(pictures), _data_url(image, comparison, verdict.input_size)
    return template.render(
        verdict=verdict, summary=summary, plots=plots, pictures=pictures, shown=_shown, drawable=_drawable
    )


def _shown(comparison: Comparison) -> Sequence[ImageDifference]:
    return (*comparison.worst_images, *comparison.excused_images)[:IMAGES_SHOWN]


def _drawable(boxes: Sequence[Box]) -> Iterator[tuple[Box, list[float]]]:
    """With left, top, width and height. The worst come last, to lie on top."""
    for box in reversed(boxes):
        if all(map(math.isfinite, box.xyxy)):
            x1, y1, x2, y2 = box.xyxy
            yield box, [round(each, 1) for each in (min(x1, x2), min(y1, y2), abs(x2 - x1), abs(y2 - y1))]


def _data_url(image: ImageDifference, comparison: Comparison, size: tuple[int, int]) -> str:
    """The picture as the network saw it."""
    assert image.path
    canvas, _ = to_canvas(read_bgr(image.path), size, comparison.settings.preprocess)
    if (shrink := LONGEST_SIDE / max(size)) < 1:
        canvas = cv2.resize(canvas, None, fx=shrink, fy=shrink, interpolation=cv2.INTER_AREA)  # type: ignore[assignment]
    content = cv2.imencode(".jpg", canvas, [cv2.IMWRITE_JPEG_QUALITY, 80])[1].tobytes()
    return "data:image/jpeg;base64," + base64.b64encode(content).decode()
