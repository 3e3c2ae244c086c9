"""What the user asked for. The keyword arguments of the API are the flags of the CLI."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import Field, PositiveFloat, ValidationError, field_validator
from typing_extensions import TypedDict

from deploytool.errors import InputError, storable
from deploytool.files import PathLike
from deploytool.spec.contract import Side
from deploytool.spec.frozen import Frozen, complaint, flag
from deploytool.spec.preprocess import Preprocess, PresetName
from deploytool.spec.suppression import Method, Suppression

WantedShape = tuple[Side | None, Side | None, Side, Side]  # B and C may be left to the model
PixelRange = tuple[float, float]  # black and white, in an image of more than 8 bits


class ModelOptions(TypedDict, total=False):
    """What a source does not say about itself. None is the same as leaving an option out."""

    head: str | Mapping[str, Any] | None
    anchors: str | Sequence[Any] | None
    names: Sequence[str] | PathLike | None
    preprocess: str | None
    resize: str | None
    pad: int | None
    channels: str | None
    mean: float | Sequence[float] | None
    std: float | Sequence[float] | None
    interpolation: str | None
    margin: int | None
    truncate: bool | None
    pixel_range: Sequence[float] | None
    input_shape: Sequence[int] | None
    weights: PathLike | None


class Options(ModelOptions, total=False):
    nms: Method | None
    conf: float | None
    iou: float | None
    max_det: int | None
    max_candidates: int | None
    agnostic: bool | None
    multi_label: bool | None
    class_group: Sequence[str | Sequence[str | int]] | None
    diou_beta: float | None
    sigma: float | None
    small_box: float | None
    small_box_iou: float | None
    pixel_offset: bool | None
    min_area: float | None
    merge_iou: float | None
    merge_ratio: float | None


class Request(Frozen):
    """Validated options. `suppression` and `preprocessing` hold only the settings that were given."""

    head: str | dict[str, Any] | None = None
    anchors: tuple[tuple[PositiveFloat, ...], ...] = ()  # by level, or all in one
    names: tuple[str, ...] | str | Path | None = None
    preprocess: PresetName | None = None
    preprocessing: Mapping[str, Any] = Field(default_factory=dict)
    pixel_range: PixelRange | None = None
    input_shape: WantedShape | None = None
    weights: Path | None = None
    class_group: tuple[str | tuple[str | int, ...], ...] | None = None  # as written: names or indices
    suppression: Mapping[str, Any] = Field(default_factory=dict)

    @field_validator("anchors", mode="before")
    @classmethod
    def _widths_and_heights(cls, given: Any) -> Any:
        if isinstance(given, str):
            given = [level.replace(",", " ").split() for level in given.split(";") if level.strip()]
        if not isinstance(given, list | tuple):
            return given
        nested = all(isinstance(level, list | tuple) for level in given)
        levels = [_numbers(level) for level in (given if nested else [given])]
        if not all(levels) or any(len(level) % 2 for level in levels):
            raise ValueError("should be pairs of width and height")
        return levels

    @field_validator("names")
    @classmethod
    def _text_or_a_file(cls, names: Any) -> Any:
        text = "".join(names) if isinstance(names, tuple) else names
        if isinstance(text, str) and storable(text) != text and not os.path.isfile(text):  # noqa: PTH113
            raise ValueError("should be UTF-8 text, or a file")
        return names

    @field_validator("pixel_range", mode="wrap")
    @classmethod
    def _black_and_white(cls, given: Any, validate: Callable[[Any], PixelRange]) -> PixelRange:
        with suppress(ValidationError):
            low, high = validate(given.replace(",", " ").split() if isinstance(given, str) else given)
            if 0 < high - low < math.inf:
                return low, high
        raise ValueError("should be LOW,HIGH, two numbers of which the second is the larger")

    @field_validator("input_shape", mode="before")
    @classmethod
    def _whole_shape(cls, shape: Any) -> Any:
        match shape:
            case [side]:
                return None, None, side, side
            case [height, width]:
                return None, None, height, width
            case [_, _, _, _]:
                return shape
        raise ValueError("should be B,C,H,W, or H,W, or one side")


def _numbers(nest: Any) -> list[Any]:
    return (
        [number for each in nest for number in _numbers(each)] if isinstance(nest, list | tuple) else [nest]
    )


def parse_options(options: Mapping[str, Any]) -> Request:
    given = {name: value for name, value in options.items() if value is not None}
    settings = {
        name: given.pop(name) for name in Suppression.model_fields if name in given and name != "class_group"
    }
    steps = {name: given.pop(name) for name in Preprocess.model_fields if name in given}
    try:
        return Request(
            **given,
            suppression=Suppression(**settings).model_dump(include=set(settings)),
            preprocessing=Preprocess(**steps).model_dump(include=set(steps)),
        )
    except ValidationError as error:
        field, message = complaint(error)
        raise InputError(
            f"{flag(field)}: {message}" if field else message, hint="another value; --help lists the options"
        ) from error


def parse_shape(name: str, shape: Sequence[int] | None) -> WantedShape | None:
    try:
        return None if shape is None else Request.model_validate({"input_shape": shape}).input_shape
    except ValidationError as error:
        raise InputError(
            f"{flag(name)}: {complaint(error)[1]}", hint="a shape such as 1,3,640,640"
        ) from error


def require_choice(name: str, value: object, choices: Sequence[str]) -> None:
    if value is not None and value not in choices:
        raise InputError(f"{flag(name)} cannot be {value!r}", hint=", ".join(choices))
