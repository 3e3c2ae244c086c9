"""The base of every specification, and its errors in the user's terms."""

from pydantic import BaseModel, ConfigDict, ValidationError


class Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


def flag(field: str) -> str:
    return "--" + field.replace("_", "-")


def complaint(error: ValidationError) -> tuple[str, str]:
    """The first bad field, and what is wrong with it."""
    first = error.errors()[0]
    message = first["msg"].removeprefix("Input ").removeprefix("Value error, ")
    if not first["loc"]:
        return "", message
    return str(first["loc"][0]), f"{message}, got {first['input']!r:.80}"
