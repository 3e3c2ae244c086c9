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


def _from_document(path: Path) -> tuple[str, ...]:
    hint = "a list of names, alone or under the key `names`"
    try:
        text = read_text(path)
        # The base loader keeps a class called "no" or "007" as text.
        document = json.loads(text) if path.suffix.lower() == ".json" else yaml.load(text, yaml.BaseLoader)
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"cannot parse '{path}'", gist(error), hint=hint) from error
    names = names_in_order(document.get("names", document) if isinstance(document, dict) else document)
    if names is None:
        raise InputError(f"'{path}' holds no class names", hint=hint)
    return names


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
