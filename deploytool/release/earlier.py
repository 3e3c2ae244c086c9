"""Whether the model or engine at an output path is one that `export` or `build` wrote."""

from contextlib import suppress
from pathlib import Path

from deploytool.errors import InputError
from deploytool.files import MODEL_SUFFIXES, holds, kind_of_file
from deploytool.kinds import TEXT
from deploytool.ownership import require_replaceable
from deploytool.runtimes.engines.plan import read_plan
from deploytool.spec.contract import METADATA_KEY

STRIPPED_KEY = "deploytool.stripped"  # in the metadata of a raw head, which has no contract


def require_replaceable_model(path: Path) -> None:
    def is_own(path: Path) -> bool:
        # As protobuf encodes the keys. Parsing would take the memory of a second model.
        marks = (b"\n%c%b\x12" % (len(key), key.encode()) for key in (METADATA_KEY, STRIPPED_KEY))
        return _is_placeholder(path) or any(holds(path, mark) for mark in marks)

    require_replaceable(path, "an earlier output of export", is_own)


def require_replaceable_engine(path: Path) -> None:
    def is_own(path: Path) -> bool:
        with suppress(InputError):
            return _is_placeholder(path) or read_plan(path).contract is not None
        return False

    require_replaceable(path, "an earlier output of build, with its contract beside it", is_own)


def _is_placeholder(path: Path) -> bool:
    """Text under a model's name, such as a Git LFS pointer."""
    return path.suffix.lower() in MODEL_SUFFIXES and kind_of_file(path) == TEXT
