"""Class names, as users have them."""

import difflib
import math
import os
from collections.abc import Sequence
from pathlib import Path

from deploytool.data.name_files import DOCUMENTS, LISTS, numbered_lines, read_numbered_names
from deploytool.errors import InputError

BACKGROUND = "background"


def names_files(given: tuple[str, ...] | str | Path | None) -> list[Path]:
    """The file that is meant, if it is one."""
    if isinstance(given, str):
        # os.path, because a long list of names is too long for a path, and that is no error here.
        meant = given.lower().endswith(LISTS + DOCUMENTS) or os.path.isfile(given)  # noqa: PTH113
        return [Path(given)] if meant else []
    return [given] if isinstance(given, Path) else []


def read_names(given: tuple[str, ...] | str | Path) -> tuple[str, ...]:
    """Returns the names in order, from a sequence, `cat,dog` or a file."""
    return tuple(numbered_names(given).values())


def numbered_names(given: tuple[str, ...] | str | Path) -> dict[int, str]:
    """Returns the names in order, by the numbers that they are given, or else from 0."""
    if isinstance(given, tuple):
        return dict(enumerate(given))
    if files := names_files(given):
        return read_numbered_names(files[0])
    return numbered_lines(str(given).split(","), "--names")


def require_numbers_from_zero(given: tuple[str, ...] | str | Path, model: str) -> None:
    """Refuses other numbers for final boxes, whose classes may be those numbers or places in the list."""
    numbers = list(numbered_names(given))
    if numbers != list(range(len(numbers))):
        raise InputError(
            f"--names numbers the classes from {numbers[0]} to {numbers[-1]}, "
            f"and '{model}' does not say whether it counts them so or from 0",
            hint="--names with a name for each class from 0 on, and any name for one that is unused",
        )


def class_indices(
    group: str | Sequence[str | int], names: Sequence[str] | None, classes: int | None
) -> list[int]:
    """The classes in `cat,dog` or `15,16`. A name wins over the index that it spells."""
    indices = []
    for member in group.split(",") if isinstance(group, str) else group:
        text = str(member).strip()
        named = [index for index, name in enumerate(names or ()) if name == text and isinstance(member, str)]
        if not named and not (text.isdecimal() and int(text) < (classes or math.inf)):
            nearest = difflib.get_close_matches(text, names or (), n=1)
            raise InputError(
                f"--class-group: the model has no class '{text}'",
                hint=nearest[0] if nearest else "the classes' indices, or their names with --names",
            )
        indices += named or [int(text)]
    return indices


def spelled(group: Sequence[int], names: Sequence[str] | None) -> list[str | int]:
    """What `class_indices` reads back: by name, where that means the one class."""
    known = names or ()
    clear = {kind for kind in group if kind < len(known) and known.count(known[kind]) == 1}
    return [
        known[kind]
        if kind in clear and "," not in known[kind] and known[kind] == known[kind].strip()
        else kind
        for kind in group
    ]


def class_name(names: Sequence[str] | None, index: int) -> str:
    return names[index] if names and 0 <= index < len(names) else f"#{index}"
