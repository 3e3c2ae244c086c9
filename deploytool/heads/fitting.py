"""Which outputs could play which part of a family, and the counts that follow from their shapes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, product
from typing import Any

import numpy as np
from pydantic import ValidationError

from deploytool.boxes.arrays import NUMPY
from deploytool.boxes.decode import channels_first, decode_batch
from deploytool.boxes.detections import Anchors
from deploytool.boxes.geometry import Floats, Mask
from deploytool.boxes.outputs import Outputs
from deploytool.boxes.table import channels_come_first, joined
from deploytool.heads.evidence import are_probabilities
from deploytool.heads.views import Series, View, pyramid_of, series_in, views_of
from deploytool.spec.head import BOX_CHANNELS, SCORING, Family, Head, Role, Size
from deploytool.spec.tensors import bracketed

MOST_TRIES = 500  # of outputs as parts. A real model has a handful

Counts = dict[str, Any]


@dataclass(frozen=True, eq=False)
class Fit:
    head: Head
    outputs: Outputs
    size: Size | None

    @cached_property
    def table(self) -> Floats:
        """Of the first image, as a batch of one."""
        return np.asarray(joined(self.outputs, self.head, NUMPY)[:1])

    @cached_property
    def decoded(self) -> Anchors:
        return decode_batch(self.table, self.head, self.size)[0]

    @property
    def anchors(self) -> int:
        return int(self.table.shape[3 - self.head.channel_axis])

    def values(self, *roles: Role) -> Floats:
        """[channels,N]."""
        return channels_first(self.table, self.head)[0, self.head.span(*roles)]

    def __str__(self) -> str:
        shown = [f"'{names[0]}' {bracketed(self.outputs[names[0]].shape)}" for names in self.head.outputs]
        return (f"{shown[0]} with {', '.join(shown[1:])}" if shown[1:] else shown[0]) + (
            f" on {levels} levels" if (levels := len(self.head.outputs[0])) > 1 else ""
        )


class Fitter:
    def __init__(self, outputs: Outputs, size: Size | None, batch: int) -> None:
        self.outputs, self.size, self.views = outputs, size, views_of(outputs, size, batch)

    def fits(self, family: Family, labelled_classes: int | None = None) -> Iterator[Fit]:
        """A head that gives labels does not show how many classes there are."""
        if "label" in family.roles:
            family = family.changed(classes=family.classes or labelled_classes or 1)
        if family.needs_size and self.size is None:
            return
        lead = next(place for place, roles in enumerate(family.roles_by_part) if "box" in roles)
        for series in self._options(family, lead, None):
            pyramid = pyramid_of(series, family, self.size) if family.has_grid and self.size else {}
            if pyramid is not None:
                for prototypes in self._prototypes(family):
                    yield from self._completed(family, lead, series, pyramid | prototypes)

    def _options(self, family: Family, part: int, like: Series | None) -> Iterator[Series]:
        views = self.views
        if family.outputs:
            views = [view for view in views if view.name in family.outputs[part]]
        if like:
            alike = (view for view in views if view.axes == like[0].axes or not (view.cells or like[0].cells))
            return series_in(list(alike), [view.rows for view in like])
        return series_in(views) if family.has_grid else ((view,) for view in views if not view.cells)

    def _prototypes(self, family: Family) -> list[Counts]:
        if "mask" not in family.roles:
            return [{}]
        maps = {name: each for name, each in self.outputs.items() if each.ndim == 4 and each.size}
        largest = max((each[0, 0].size for each in maps.values()), default=0)
        return [
            {"prototypes": name, "mask_coefficients": each.shape[1]}
            for name, each in maps.items()
            if (name == family.prototypes if family.prototypes else each[0, 0].size == largest)
        ]

    def _completed(self, family: Family, lead: int, series: Series, known: Counts) -> Iterator[Fit]:
        per_cell = len(family.anchors[0]) if family.anchors else known.get("per_cell") or 1
        options = [
            [
                (each, counts)
                for each in ([series] if part == lead else self._options(family, part, series))
                if (counts := _counts(family, roles, each[0], per_cell, known)) is not None
            ]
            for part, roles in enumerate(family.roles_by_part)
        ]
        scoring = next(
            part for part, roles in enumerate(family.roles_by_part) if {"classes", "score"} & {*roles}
        )
        for choice in islice(product(*options), MOST_TRIES):
            chosen = [each for each, _ in choice]
            names = [*(view.name for each in chosen for view in each), known.get("prototypes")]
            layout = "channels-first" if channels_come_first(chosen[scoring][0].axes) else "channels-last"
            # Left open, the channels of a single list are on its shorter axis.
            sideways = (
                not (family.layout or family.has_grid or chosen[1:]) and series[0].width > series[0].rows
            )
            if len(set(names)) == len(names) and family.layout in (None, layout) and not sideways:
                values = {
                    **dict(family),
                    **known,
                    **{key: value for _, counts in choice for key, value in counts.items()},
                }
                values |= {"outputs": [[view.name for view in each] for each in chosen], "layout": layout}
                if fit := self._settled(values | {"axes": [each[0].axes for each in chosen]}):
                    yield fit

    def _settled(self, values: Counts) -> Fit | None:
        if values["background"] == -1:
            values["background"] = values["classes"] - 1
        try:
            fit = Fit(
                Head.model_validate(values | {"scores": values["scores"] or "probabilities"}),
                self.outputs,
                self.size,
            )
        except ValidationError:
            return None
        scores, competing = (
            fit.values(*SCORING),
            fit.head.background is not None and "classes" in fit.head.roles,
        )
        # An untrained layer's logits can be tiny, but some are then below 0.
        if values["scores"] or (are_probabilities(scores) and not (scores < -1e-6).any()):
            return fit
        return Fit(fit.head.changed(scores="softmax" if competing else "sigmoid"), self.outputs, self.size)


def _counts(family: Family, roles: Sequence[Role], view: View, per_cell: int, known: Counts) -> Counts | None:
    """The counts that the family leaves open, by the view's width. None if it cannot be that part."""
    width, rest = divmod(view.width, per_cell if view.axes in ("BCHW", "BHWC") else 1)
    if rest or (view.tensor.dtype.kind != "f" and roles != ["label"]):
        return None
    stated: dict[str, int | None] = {
        "box": family.bins and BOX_CHANNELS * family.bins,
        "classes": family.classes,
        "mask": known.get("mask_coefficients"),
        "keypoints": family.keypoints
        and family.keypoint_values
        and family.keypoints * family.keypoint_values,
    }
    widths = {role: stated.get(role, 1) or 0 for role in roles}
    if sum(not each for each in widths.values()) > 1 and widths.get("classes") == 0:
        widths["classes"] = _run_of_probabilities(widths, view.probabilities[:width])
    if open_roles := [role for role, each in widths.items() if not each]:
        widths[open_roles[0]] = width - sum(widths.values())
    if min(widths.values()) < 1 or sum(widths.values()) != width or widths.get("box", 0) % BOX_CHANNELS:
        return None
    counts: Counts = {"classes": widths["classes"]} if "classes" in widths else {}
    if "box" in widths:
        counts["bins"] = widths["box"] // BOX_CHANNELS
    if "keypoints" in widths:
        start = sum(widths[role] for role in roles[: roles.index("keypoints")])
        seen = (
            widths["keypoints"] % 3 == 0
            and view.probabilities[start + 2 : start + widths["keypoints"] : 3].all()
        )
        each = family.keypoint_values or (
            widths["keypoints"] // family.keypoints if family.keypoints else 2 + int(seen)
        )
        if each not in (2, 3) or widths["keypoints"] % each:
            return None
        counts |= {"keypoints": widths["keypoints"] // each, "keypoint_values": each}
    return None if family.bins is None and counts.get("bins") == 1 else counts


def _run_of_probabilities(widths: dict[Role, int], probabilities: Mask) -> int:
    """Where two counts are open, the classes are as many channels as stay in 0..1, from their known end."""
    place, sizes = list(widths).index("classes"), list(widths.values())
    run = (
        probabilities[sum(sizes[:place]) :]
        if all(sizes[:place])
        else probabilities[::-1][sum(sizes[place + 1 :]) :]
    )
    return int(np.append(run, False).argmin())
