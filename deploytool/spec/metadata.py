"""What a model's maker wrote about it. Values are parsed as literals and never evaluated."""

import ast
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from deploytool.spec.contract import LARGEST_SIDE, METADATA_KEY, Contract
from deploytool.spec.tensors import ExtraShapes, Shape


@dataclass(frozen=True)
class MakerNotes:
    ultralytics: bool
    task: str | None
    names: tuple[str, ...] | None
    input_size: tuple[int, int] | None
    end_to_end: bool
    embedded_nms: bool
    packed_extras: ExtraShapes  # what follows the six columns of a final table


def read_notes(metadata: Mapping[str, str]) -> MakerNotes:
    arguments = _literal(metadata.get("args", ""))
    return MakerNotes(
        ultralytics=metadata.get("author") == "Ultralytics",
        task=metadata.get("task") if metadata.get("author") == "Ultralytics" else None,
        names=names_in_order(_literal(metadata.get("names", ""))),
        input_size=_size(_literal(metadata.get("imgsz", ""))),
        end_to_end=_literal(metadata.get("end2end", "")) is True,
        embedded_nms=isinstance(arguments, dict) and arguments.get("nms") is True,
        packed_extras=_packed_extras(metadata),
    )


def _packed_extras(metadata: Mapping[str, str]) -> ExtraShapes:
    match metadata.get("task"), _literal(metadata.get("kpt_shape", "")):
        case "obb", _:
            return {"angles": ()}
        case "pose", [int(count), 2 | 3 as values] if count > 0:
            return {"keypoints": (count, values)}
    return {}


def for_packed_outputs(metadata: Mapping[str, str], contract: Contract, image: Shape) -> dict[str, str]:
    """With the entries by which Ultralytics reads a table as final boxes. `image` is the input's shape."""
    batch = image[0] if image and isinstance(image[0], int) else None
    extras, arguments = contract.head.extras, _literal(metadata.get("args", ""))
    arguments = arguments if isinstance(arguments, dict) else {"dynamic": batch is None}
    usual = {"stride": "32", "batch": str(batch or 1)}
    tasks = {"mask_coefficients": "segment", "keypoints": "pose", "angles": "obb"}
    return {
        **usual,
        **metadata,
        **as_notes(contract.names, contract.input_size),
        **({"kpt_shape": repr(list(extras["keypoints"]))} if "keypoints" in extras else {}),
        "task": next((tasks[name] for name in extras), "detect"),
        "args": repr(arguments | {"nms": True}),
    }


def without_nms_claims(metadata: Mapping[str, str]) -> dict[str, str]:
    """For a model whose NMS is gone. With nms=True, Ultralytics would read its output as final boxes."""
    kept = {key: value for key, value in metadata.items() if key != METADATA_KEY}
    arguments = _literal(kept.get("args", ""))
    if isinstance(arguments, dict) and arguments.get("nms") is True:
        write = json.dumps if '"nms"' in kept["args"] else repr
        kept["args"] = write(arguments | {"nms": False})
    return kept


def as_notes(names: Sequence[str] | None, input_size: tuple[int, int] | None) -> dict[str, str]:
    """The entries that `read_notes` reads these from, as Ultralytics writes them."""
    values = {"names": names and dict(enumerate(names)), "imgsz": input_size and list(input_size)}
    return {key: repr(value) for key, value in values.items() if value}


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
