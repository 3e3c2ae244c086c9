"""What a model's maker wrote about it. Values are parsed as literals and never evaluated."""

import ast
import json
from collections.abc import Mapping
from dataclasses import dataclass

from deploytool.spec.contract import LARGEST_SIDE


@dataclass(frozen=True)
class MakerNotes:
    ultralytics: bool
    task: str | None
    names: tuple[str, ...] | None
    input_size: tuple[int, int] | None
    end_to_end: bool
    embedded_nms: bool


def read_notes(metadata: Mapping[str, str]) -> MakerNotes:
    arguments = _literal(metadata.get("args", ""))
    return MakerNotes(
        ultralytics=metadata.get("author") == "Ultralytics",
        task=metadata.get("task") if metadata.get("author") == "Ultralytics" else None,
        names=names_in_order(_literal(metadata.get("names", ""))),
        input_size=_size(_literal(metadata.get("imgsz", ""))),
        end_to_end=_literal(metadata.get("end2end", "")) is True,
        embedded_nms=isinstance(arguments, dict) and arguments.get("nms") is True,
    )


def names_in_order(names: object) -> tuple[str, ...] | None:
    """Class names from a list, or from a mapping whose keys are 0, 1, 2 and so on."""
    if isinstance(names, dict):
        by_index = {str(index): name for index, name in names.items()}
        names = [by_index.get(str(index)) for index in range(len(names))]
    if isinstance(names, list | tuple) and names and all(isinstance(name, str | int) for name in names):
        return tuple(map(str, names))
    return None


def _size(value: object) -> tuple[int, int] | None:
    match value:
        case [int(height), int(width)] if 0 < height <= LARGEST_SIDE and 0 < width <= LARGEST_SIDE:
            return height, width
    return None


def _literal(text: str) -> object:
    """Ultralytics writes Python reprs; other makers write JSON."""
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(text)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return None
