"""Settling each setting, and remembering where its value came from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from pydantic import ValidationError

from deploytool.data.names import BACKGROUND, class_indices, read_names, require_numbers_from_zero
from deploytool.errors import InputError
from deploytool.spec.contract import Contract
from deploytool.spec.frozen import complaint, flag
from deploytool.spec.head import Head
from deploytool.spec.metadata import read_notes
from deploytool.spec.options import Request
from deploytool.spec.preprocess import PRESETS, Preprocess
from deploytool.spec.suppression import Suppression

Layer = tuple[str, Mapping[str, Any]]  # an origin and its values


class Described(Protocol):
    @property
    def label(self) -> str: ...
    @property
    def metadata(self) -> Mapping[str, str]: ...


@dataclass(frozen=True)
class Settings:
    suppression: Suppression
    preprocess: Preprocess
    names: tuple[str, ...] | None
    origins: Mapping[str, str]

    def is_stated(self, name: str) -> bool:
        """Whether the user or the model vouches for it, as nobody does for a default."""
        return self.origins.get(name) in ("given", "contract", "graph")

    def given(self) -> dict[str, Any]:
        """The values that the user stated."""
        values = {**self.suppression.model_dump(), "preprocess": self.preprocess, "names": self.names}
        return {name: value for name, value in values.items() if self.origins.get(name) == "given"}


def settle(
    request: Request,
    model: Described,
    head: Head | None,
    contract: Contract | None = None,
    found: Sequence[Layer] = (),
) -> Settings:
    """The user's values win, then the contract's, those `found` in the model, its maker's, the defaults."""
    notes, given = read_notes(model.metadata), _given(request)
    if request.names and not (head or contract or dict(found).get("contract")):
        require_numbers_from_zero(request.names, model.label)
    usual = head.usual_preprocess if head else PRESETS["yolo"]
    layers: list[Layer] = [
        ("given", given),
        ("contract", contract_settings(contract)),
        *found,
        ("metadata", {"names": notes.names}),
        ("Ultralytics' default", {"iou": 0.7, "preprocess": usual} if notes.ultralytics else {}),
        (f"assumed for {head.name}" if head else "assumed", {"preprocess": usual}),
        (f"usual for {head.name}" if head else "", _habits(head)),
        ("default", Suppression().model_dump()),
    ]
    values: dict[str, Any] = {}
    origins: dict[str, str] = {}
    for origin, layer in reversed(layers):
        for name, value in layer.items():
            if value is not None:
                values[name], origins[name] = value, origin
    names, preprocess = values.pop("names", None), values.pop("preprocess")
    if request.preprocessing:
        preprocess, origins["preprocess"] = (
            Preprocess(**{**dict(preprocess), **request.preprocessing}),
            "given",
        )
    if head and head.background is not None and names is not None and len(names) == head.classes - 1:
        names = (*names[: head.background], BACKGROUND, *names[head.background :])
    if head and names is not None and len(names) != head.classes:
        raise InputError(
            f"there are {len(names)} class names ({origins['names']}), "
            f"but as {head.name} the output of '{model.label}' has {head.classes} classes",
            hint="--names with one name per class, or another --head",
        )
    if request.class_group is not None:
        values["class_group"] = [
            class_indices(group, names, head.classes if head else None) for group in request.class_group
        ]
        origins["class_group"] = "given"
    return Settings(_validated(values, origins), preprocess, names, origins)


def _habits(head: Head | None) -> dict[str, Any]:
    if head is None:
        return {}
    return {"nms": "none" if head.one_to_one else None, "multi_label": head.multi_label or None}


def _given(request: Request) -> dict[str, Any]:
    return {
        **request.suppression,
        "preprocess": PRESETS[request.preprocess] if request.preprocess else None,
        "names": None if request.names is None else read_names(request.names),
    }


def contract_settings(contract: Contract | None) -> dict[str, Any]:
    if contract is None:
        return {}
    return {**contract.suppression.model_dump(), "preprocess": contract.preprocess, "names": contract.names}


def _validated(values: Mapping[str, Any], origins: Mapping[str, str]) -> Suppression:
    try:
        suppression = Suppression(**values)
    except ValidationError as error:
        field, message = complaint(error)
        raise InputError(
            f"{flag(field)} ({origins[field]}) {message}", hint=f"another {flag(field)}"
        ) from error
    suppression.refuse_idle([name for name, origin in origins.items() if origin == "given"])
    return suppression
