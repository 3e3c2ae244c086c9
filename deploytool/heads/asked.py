"""The head that the user named or described."""

import difflib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from deploytool.data.names import read_names
from deploytool.errors import InputError
from deploytool.heads.families import ALIASES, CODINGS, FAMILIES, recoded
from deploytool.spec.frozen import complaint
from deploytool.spec.head import Family, Head
from deploytool.spec.options import Request

ANCHORS = '--anchors "W,H W,H ...; ..." in input pixels, with the finest level first'
DESCRIBED = "a [head] table such as the one that deploytool inspect prints"
KEYS = (*(key for key in Family.model_fields if key != "objectness"), "base")


@dataclass(frozen=True)
class Asked:
    forms: tuple[Family, ...] = ()  # none where the head is to be recognised
    classes: int | None = None  # as many as the user named

    @property
    def name(self) -> str | None:
        return self.forms[0].name if self.forms else None

    def differs_from(self, head: Head) -> str | None:
        """What the user expects otherwise."""
        if not self.forms:
            return None
        if self.name != head.name:
            return self.name

        stated = ("scores", "classes", "bins", "strides", "order", "keypoint_values")
        others = [
            [
                *(key for key, value in form.decoding.items() if value != getattr(head, key)),
                *(key for key in stated if getattr(form, key) not in (None, (), getattr(head, key))),
            ]
            for form in self.forms
        ]
        return f"{self.name} with other {min(others, key=len)[0].replace('_', ' ')}" if all(others) else None


def asked_for(request: Request) -> Asked:
    classes = None if request.names is None else len(read_names(request.names))
    if request.head is None:
        if request.anchors:
            raise InputError(
                "--anchors does not say how boxes are decoded from them",
                hint="--head yolov5-levels or --head ssd-priors as well",
            )
        return Asked((), classes)
    try:
        forms = _named(request.head) if isinstance(request.head, str) else _described(request.head)
        return Asked(tuple(_with_anchors(form, request.anchors) for form in forms), classes)
    except ValidationError as error:
        raise InputError(f"[head] {' '.join(complaint(error)).strip()}", hint=DESCRIBED) from error


def _named(given: str) -> tuple[Family, ...]:
    name = given.strip().lower()
    coding = next((each for each in CODINGS if name.endswith(f"-{each}")), None)
    base = name.removesuffix(f"-{coding}")
    forms = FAMILIES.get(ALIASES.get(base, base), ())
    if not forms or (coding and forms[0].has_grid):
        nearest = difflib.get_close_matches(name, [*FAMILIES, *ALIASES], n=1)
        listed = dict.fromkeys([*nearest, "yolov5", "yolov8", "yolox", "detr"])
        raise InputError(
            f"this version has no head called '{given}'",
            hint=f"--head {', '.join(listed)} or another in the manual; or {DESCRIBED}",
        )
    return tuple(recoded(form, coding) for form in forms) if coding else forms


def _described(table: Mapping[str, Any]) -> tuple[Family, ...]:
    values = {key.replace("-", "_"): value for key, value in table.items()}
    if unknown := next((key for key in values if key not in KEYS), None):
        nearest = difflib.get_close_matches(unknown, KEYS, n=1, cutoff=0)
        raise InputError(f"[head] has an unknown key, '{unknown}'", hint=nearest[0])
    if isinstance(outputs := values.get("outputs"), list | tuple):
        values["outputs"] = [[each] if isinstance(each, str) else each for each in outputs]
    if "anchors" in values:
        values["anchors"] = _in_pairs(Request(anchors=values["anchors"]).anchors)
    if "base" not in values:
        return (Family(**values),)
    forms = _named(str(values.pop("base")))
    fitting = [form for form in forms if len(values.get("outputs", form.parts)) == len(form.parts)]
    return tuple(form.changed(**values) for form in (fitting or forms)[: 1 if "parts" in values else None])


def _in_pairs(levels: tuple[tuple[float, ...], ...]) -> list[list[tuple[float, float]]]:
    return [list(zip(level[::2], level[1::2], strict=True)) for level in levels]


def _with_anchors(family: Family, given: tuple[tuple[float, ...], ...]) -> Family:
    levels: Any = _in_pairs(given) or family.anchors
    if bool(levels) != ("anchor" in family.uses):
        raise InputError(
            f"--head {family.name} "
            + ("has no use for anchors" if levels else "needs its anchors, which no export holds"),
            hint="leave them out" if levels else ANCHORS,
        )
    if len(levels) == 1:
        (pairs,) = levels
        each = max(1, len(pairs) // len(family.strides)) if family.strides else family.per_cell or len(pairs)
        levels = [pairs[start : start + each] for start in range(0, len(pairs), each)]
    sides = [sum(map(sum, level)) / max(1, len(level)) for level in levels]
    if sides and sides[0] > sides[-1]:
        raise InputError(
            "the anchors shrink from level to level, and a coarser level finds larger objects", hint=ANCHORS
        )
    return family.changed(anchors=levels)
