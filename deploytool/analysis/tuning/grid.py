"""The settings to try."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from typing import Any, get_args

from deploytool.errors import InputError
from deploytool.spec.head import Head
from deploytool.spec.options import parse_options, require_choice
from deploytool.spec.suppression import Method, Suppression
from deploytool.spec.targets import Target, require_expressible, require_fit_for_head

FEWEST_BY_DEFAULT, MOST_SETTINGS = 40, 1000


@dataclass(frozen=True)
class _Values:
    hard: Sequence[float]
    diou: Sequence[float]
    linear: Sequence[float]
    sigmas: Sequence[float]


def _even(steps: int) -> _Values:
    ious = [round(0.3 + 0.5 * step / steps, 3) for step in range(steps + 1)]
    return _Values(ious, ious, ious, (0.1, 0.2, 0.3, 0.5, 0.8, 1))


# Hard NMS is cheap to try and the most used. A head with fewer class modes gets finer steps.
FINER_AND_FINER = (
    _Values(
        (0.3, 0.4, 0.45, 0.5, 0.55, 0.6, 0.65, 0.7, 0.8),
        (0.4, 0.5, 0.6, 0.7),
        (0.3, 0.4, 0.5, 0.6),
        (0.1, 0.3, 0.5, 0.8),
    ),
    _even(10),
    _even(20),
)


@dataclass(frozen=True)
class Grid:
    """What is empty is left to the defaults."""

    methods: Sequence[Method]
    ious: Sequence[float]
    sigmas: Sequence[float]

    def __post_init__(self) -> None:
        for method in self.methods:
            require_choice("methods", method, get_args(Method))
        for name, values in (("iou", self.ious), ("sigma", self.sigmas)):
            for value in values:
                parse_options({name: value})
        if 10 * (len(self.ious) + len(self.sigmas)) > MOST_SETTINGS:
            raise InputError(f"--ious and --sigmas take up to {MOST_SETTINGS // 10} values", hint="fewer")

    def settings(self, current: Suppression, head: Head, target: Target | None) -> list[Suppression]:
        """The current one comes first, and lends the others whatever they do not vary.

        An export has a `target`, and gets only what `export --replace` could make of it.
        """
        for values in FINER_AND_FINER:
            tried = [current, *_possible(current, self._changes(values, current, head), head, target)]
            distinct = list({repr(each.in_effect()): each for each in reversed(tried)}.values())[::-1]
            if len(distinct) >= FEWEST_BY_DEFAULT or self.ious or self.sigmas:
                break
        return sorted(distinct, key=lambda each: each is not current)

    def _changes(self, values: _Values, current: Suppression, head: Head) -> Iterator[dict[str, Any]]:
        by_method: dict[Method, list[dict[str, Any]]] = {
            "hard": [
                {"iou": iou, **mode} for mode, iou in product(_modes(current, head), self.ious or values.hard)
            ],
            "diou": [{"iou": iou} for iou in self.ious or values.diou],
            "soft-linear": [{"iou": iou} for iou in self.ious or values.linear],
            "soft-gaussian": [{"sigma": sigma} for sigma in self.sigmas or values.sigmas],
            "none": [{}],
        }
        for method in self.methods or by_method:
            yield from ({"nms": method, **change} for change in by_method[method])


def _modes(current: Suppression, head: Head) -> list[dict[str, Any]]:
    """The current way for classes to compete, and each that is one step from it."""
    if head.object_classes == 1:
        return [{}]
    labels = [] if "label" in head.roles else [{"multi_label": not current.multi_label}]
    return [{}, {"agnostic": not current.agnostic}, {"class_group": ()}, *labels]


def _possible(
    current: Suppression, changes: Iterator[dict[str, Any]], head: Head, target: Target | None
) -> Iterator[Suppression]:
    for change in changes:
        spec = Suppression(**Suppression(**{**dict(current), **change}).without_idle_merge().in_effect())
        with suppress(InputError):
            require_fit_for_head(spec, head)
            require_expressible(target or "onnxruntime", spec)
            if target is None or spec.merge_iou == current.merge_iou:
                yield spec
