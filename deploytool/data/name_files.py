"""Files of class names: a name on each line, YAML or JSON."""

import re
from collections.abc import Sequence
from pathlib import Path

import yaml
from pydantic import TypeAdapter, ValidationError

from deploytool.data.documents import kind_of_document, kind_of_text, read_json, wrong_kind
from deploytool.data.labels import Category, id_order, starts_with_parent
from deploytool.errors import InputError, gist
from deploytool.files import read_text
from deploytool.spec.frozen import complaint_with_place

LISTS, YAML = (".txt", ".names"), (".yaml", ".yml")
DOCUMENTS = (*YAML, ".json")
KEYS = ("names", "id2label", "categories")
WANTED = "a file of class names"
HINT = "a name on each line, or a list or mapping of them, alone or under `names`, `id2label` or `categories`"
INDEX = r"\d{1,9}"
# "16:9" is a name.
AFTER_COLON = re.compile(rf"({INDEX})\s*[:=](?!\d)\s*(.+)")
AFTER_GAP = re.compile(rf"({INDEX})(?:\s*[,;]\s*|[.)]\s+|\s+(?:-\s+)?)(.+)")
HEADING = re.compile(r"(?i)(class.?)?(id|index)\W+(class.?)?(name|label|class)")
PRINTED = re.compile(r"""\s*(\[\s*['"]|\{\s*\d+:)""")  # a list or a dict, as Python prints it


def read_numbered_names(path: Path) -> dict[int, str]:
    """Returns the names in order, by the numbers that the file gives them, or else from 0."""
    if path.suffix.lower() in DOCUMENTS:
        names = _from_document(read_document(path), path)
    elif kind := kind_of_text(text := read_text(path)):
        raise wrong_kind(path, kind, WANTED, f"{HINT} in a .json or .yaml file")
    elif PRINTED.match(text):
        names = _from_document(read_document(path), path)
    else:
        names = numbered_lines(text.splitlines(), f"'{path}'")
    if not names:
        raise InputError(f"'{path}' holds no class names", hint=HINT)
    return names


def read_document(path: Path) -> object:
    if path.suffix.lower() == ".json":
        return read_json(path, WANTED, HINT)
    try:
        # The base loader keeps a class called "no" or "007" as text.
        return yaml.load(read_text(path), yaml.BaseLoader)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InputError(f"'{path}' is not valid YAML", gist(error), hint=HINT) from error


def numbered_lines(lines: Sequence[str], source: str) -> dict[int, str]:
    """Reads `circle`, `0: circle` or `0 circle` from each line that is not empty."""
    lines = [line.strip() for line in lines if line.strip()]
    if lines and HEADING.fullmatch(lines[0]):
        lines = lines[1:]
    if any(map(AFTER_COLON.fullmatch, lines)):
        pairs = []
        for line in lines:
            if match := AFTER_COLON.fullmatch(line):
                pairs.append((int(match[1]), _unquoted(match[2])))
            elif line != "names:" and not line.startswith("#"):
                raise InputError(
                    f"{source} numbers some class names, but not {line[:80]!r}",
                    hint="a number for all or none",
                )
        return _consecutive(pairs, source)
    # A name may start with a number, as in "1 euro" and "2 euro", but then the rest or the numbers show it.
    pairs = [(int(match[1]), _unquoted(match[2])) for match in map(AFTER_GAP.fullmatch, lines) if match]
    numbers = [number for number, _ in pairs]
    if len({name for _, name in pairs}) == len(lines) > 1 and (numbers[0] == 0 or _count_up(numbers)):
        return _consecutive(pairs, source)
    return dict(enumerate(lines))


def _unquoted(name: str) -> str:
    match = re.fullmatch(r"""(['"])(.*)\1,?""", name)
    return match[2] if match else name


def _from_document(document: object, path: Path) -> dict[int, str]:
    names = document
    if isinstance(document, dict):
        names = next((document[key] for key in KEYS if isinstance(document.get(key), dict | list)), document)
    if isinstance(names, list) and all(isinstance(name, str | int) for name in names):
        return {index: str(name).strip() for index, name in enumerate(names)}
    if isinstance(names, list) and isinstance(names[0], dict) and "name" in names[0]:
        return _from_categories(names, path)
    if isinstance(names, dict) and all(isinstance(name, str | int) for name in names.values()):
        pairs = [(str(key).strip(), str(value).strip()) for key, value in names.items()]
        if all(re.fullmatch(INDEX, key) for key, _ in pairs):
            return _consecutive([(int(key), name) for key, name in pairs], f"'{path}'")
    if path.suffix.lower() in YAML:
        raise InputError(f"'{path}' holds no class names", hint=HINT)
    raise wrong_kind(path, kind_of_document(document), WANTED, HINT)


def _from_categories(entries: object, path: Path) -> dict[int, str]:
    """COCO's ids may have gaps. Class i is the i-th category by id, as trainers take it."""
    try:
        categories = TypeAdapter(list[Category]).validate_python(entries)
    except ValidationError as error:
        raise InputError(
            f"'{path}' has a bad category", complaint_with_place(error), hint="an id and a name for each"
        ) from error
    ordered = sorted(categories, key=lambda category: id_order(category.id))
    ordered = ordered[starts_with_parent(ordered) :]
    names = {id_order(category.id)[0]: category.name.strip() for category in ordered}
    if len(names) < len(ordered):
        raise InputError(f"the ids in '{path}' do not put the categories in order", hint="a number for each")
    return names


def _consecutive(pairs: Sequence[tuple[int, str]], source: str) -> dict[int, str]:
    """With a gap, the numbers may be the model's classes or a dataset's ids, which name them differently."""
    numbers = sorted(number for number, _ in pairs)
    if numbers and not _count_up(numbers):
        raise InputError(
            f"{source} numbers {len(numbers)} class names from {numbers[0]} to {numbers[-1]}",
            hint="numbers that start at 0 or 1, with none left out or repeated",
        )
    return dict(sorted(pairs))


def _count_up(numbers: list[int]) -> bool:
    return numbers[0] in (0, 1) and numbers == list(range(numbers[0], numbers[0] + len(numbers)))
