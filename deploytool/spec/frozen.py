"""The base of every specification, and its errors in the user's terms."""

import reprlib
from collections.abc import Mapping

from pydantic import BaseModel, ConfigDict, ValidationError

# A few lines of YAML can describe a list of billions.
_SHORT = reprlib.Repr()
_SHORT.maxlevel, _SHORT.maxstring = 2, 80


class Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


def flag(field: str) -> str:
    return "--" + field.replace("_", "-")


def stated_value(value: object) -> str:
    """Returns a setting's value for a message, where None stands for a setting that is off."""
    return "none" if value is None else f"{value!s:.100}"


def as_flags(settings: Mapping[str, object]) -> str:
    """As typed on the command line. A tuple is a repeated flag, and each of its items a list."""
    words = []
    for name, value in settings.items():
        if isinstance(value, tuple):
            words += [f"{flag(name)} {','.join(map(str, items))}" for items in value]
        elif value is not False and value is not None:
            words.append(flag(name) if value is True else f"{flag(name)} {value}")
    return " ".join(words)


def complaint(error: ValidationError) -> tuple[str, str]:
    """The first bad field, and what is wrong with it."""
    first = error.errors()[0]
    message = first["msg"].removeprefix("Input ").removeprefix("Value error, ")
    if not first["loc"]:
        return "", message
    return str(first["loc"][0]), f"{message}, got {_SHORT.repr(first['input']):.80}"


def complaint_with_place(error: ValidationError) -> str:
    """For a document, in which a field's name alone is not enough to find it."""
    steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in error.errors()[0]["loc"])
    return ": ".join(filter(None, ["".join(steps).lstrip("."), complaint(error)[1]]))
