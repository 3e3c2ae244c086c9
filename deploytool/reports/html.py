"""Pages that need no other file. Whatever a file or a user supplied stays text."""

import base64

import cv2
import jinja2

from deploytool.data.pixels import Pixels
from deploytool.errors import printable
from deploytool.reports import plots

LONGEST_SIDE = 800


def render(template: str, **values: object) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("deploytool.reports"),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    return environment.get_template(template).render(plots=plots, **values)


def data_url(bgr: Pixels, longest_side: int = LONGEST_SIDE) -> str:
    height, width = bgr.shape[:2]
    shrink = min(1, longest_side / max(height, width))
    size = max(1, round(width * shrink)), max(1, round(height * shrink))
    small = cv2.resize(bgr, size, interpolation=cv2.INTER_AREA)
    content = cv2.imencode(".jpg", small, [cv2.IMWRITE_JPEG_QUALITY, 80])[1].tobytes()
    return "data:image/jpeg;base64," + base64.b64encode(content).decode()
