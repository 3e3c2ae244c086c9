"""Class names, as users have them."""

import difflib
import json
import math
import os
from collections.abc import Sequence
from pathlib import Path

import yaml

from deploytool.errors import InputError, gist
from deploytool.files import read_text
from deploytool.spec.metadata import names_in_order

BACKGROUND = "background"
LISTS = (".txt", ".names")
DOCUMENTS = (".yaml", ".yml", ".json")
AS_DOCUMENT = "a list of names, alone or under the key `names`"


def names_files(given: tuple[str, ...] | str | Path | None) -> list[Path]:
    """The file that is meant, if it is one."""
    if isinstance(given, str):
        # os.path, because a long list of names is too long for a path, and that is no error here.
        meant = given.lower().endswith(LISTS + DOCUMENTS) or os.path.isfile(given)  # noqa: PTH113
        return [Path(given)] if meant else []
    return [given] if isinstance(given, Path) else []


def read_names(given: tuple[str, ...] | str | Path) -> tuple[str, ...]:
    """From a sequence, `cat,dog`, a file with a name on each line, or a YAML or JSON file."""
    if isinstance(given, tuple):
        return given
    match names_files(given):
        case [path] if path.suffix.lower() in DOCUMENTS:
            return _from_document(path)
        case [path]:
            names = read_text(path).splitlines()
        case _:
            names = str(given).split(",")
    return tuple(name.strip() for name in names if name.strip())


def read_document(path: Path) -> object:
    try:
        text = read_text(path)
        # The base loader keeps a class called "no" or "007" as text.
        return json.loads(text) if path.suffix.lower() == ".json" else yaml.load(text, yaml.BaseLoader)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InputError(f"cannot parse '{path}'", gist(error), hint=AS_DOCUMENT) from error


def _from_document(path: Path) -> tuple[str, ...]:
    document = read_document(path)
    names = names_in_order(document.get("names", document) if isinstance(document, dict) else document)
    if names is None:
        raise InputError(f"'{path}' holds no class names", hint=AS_DOCUMENT)
    return tuple(name.strip() for name in names)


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
