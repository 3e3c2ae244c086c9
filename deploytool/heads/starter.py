"""A description to start from, for a head that was not recognised."""

import json
from itertools import groupby

import numpy as np

from deploytool.boxes.outputs import Outputs
from deploytool.heads.views import Series, View, series_in, views_of
from deploytool.spec.head import BOX_CHANNELS, Size
from deploytool.spec.tensors import bracketed

MOST_PARTS, MOST_RUNS = 6, 8
# Left for the user to fill in: a guess that runs would give wrong boxes.
REST = """\
# In pixels, from t (the two channels), cell, stride, anchor and image. Or give top_left and bottom_right.
centre = "?"  # such as "(t + cell) * stride"
size = "?"  # such as "exp(t) * stride"
# powers = [1, 1]  # score = objectness ^ first * class ^ second
# background = 0
preprocess = { resize = "letterbox", channels = "rgb", mean = 0, std = 255 }"""


def starting_description(outputs: Outputs, size: Size | None, batch: int) -> str | None:
    by_name: dict[str, View] = {}
    for view in sorted(views_of(outputs, size, batch), key=lambda view: view.width):
        by_name.setdefault(view.name, view)
    found = list(series_in([by_name[name] for name in outputs if name in by_name]))[:MOST_PARTS]
    if not found:
        return None
    names = [[view.name for view in series] for series in found]
    return "\n".join(
        [
            "[head]",
            *(line for series in found for line in _observed(series)),
            f"outputs = {json.dumps(names, ensure_ascii=False)}",
            f"parts = {json.dumps([_guess(series[0]) for series in found])}  # a guess: check the order",
            REST,
        ]
    )


def _runs(view: View) -> list[tuple[bool, list[int]]]:
    return [
        (bool(kind), list(run)) for kind, run in groupby(range(view.width), view.probabilities.__getitem__)
    ]


def _observed(series: Series) -> list[str]:
    view, values = series[0], np.nan_to_num(series[0].channels)
    ranges = (
        f"#   {f'channels {run[0]} to {run[-1]}' if run[1:] else f'channel {run[0]}'}: "
        f"{values[run].min():.3g} to {values[run].max():.3g}"
        for _, run in _runs(view)[:MOST_RUNS]
    )
    return [f"# {json.dumps(view.name)} {bracketed(view.tensor.shape)} on a probe image:", *ranges]


def _guess(view: View) -> str:
    runs = _runs(view)
    longest = max((run for kind, run in reversed(runs) if kind), key=len, default=None)
    roles = [
        "classes"
        if run is longest
        else "objectness"
        if kind and len(run) == 1
        else "box"
        if len(run) == BOX_CHANNELS
        else "?"
        for kind, run in runs[:MOST_RUNS]
    ]
    return " ".join(roles)
