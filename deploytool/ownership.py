"""Telling deploytool's earlier output, which it may replace, from a user's files, which it may not."""

import hashlib
import json
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from deploytool.errors import InputError
from deploytool.files import LARGEST_FILE_BYTES, kind_of_file, read_bytes, require_writable, sha256

LEDGER = ".deploytool-written"
SEAL = b"# deploytool replaces this file only while it is unedited: "
AS_WHITESPACE = str.maketrans("01", " \t")
JSON_SEAL_BYTES = 33


def require_replaceable(path: Path, what: str, is_own: Callable[[Path], bool]) -> None:
    """Before the work. An empty file, as `mktemp` leaves one, is nobody's."""
    require_writable(path)
    if path.exists() and path.stat().st_size and not is_own(path):
        raise InputError(
            f"writing '{path}' would overwrite {kind_of_file(path) or 'a file'} that is not {what}",
            hint="another path, or delete that file first",
        )


def sealed(text: bytes) -> bytes:
    """With a last line that holds its checksum, for a format in which `#` starts a comment."""
    return text + SEAL + hashlib.sha256(text).hexdigest()[:16].encode() + b"\n"


def is_sealed(path: Path) -> bool:
    content = _content(path).replace(b"\r\n", b"\n")  # as Git checks it out on Windows
    return content == sealed(content.rpartition(SEAL)[0])


def sealed_json(document: bytes) -> bytes:
    """COCO results have no room for a comment or a key, so the checksum follows as spaces and tabs."""
    checksum = int.from_bytes(hashlib.sha256(document).digest()[:4], "big")
    return document + f"\n{checksum:032b}".translate(AS_WHITESPACE).encode()


def require_replaceable_results(path: Path) -> None:
    def is_own(path: Path) -> bool:
        content = _content(path).replace(b"\r\n", b"\n")
        return content == sealed_json(content[:-JSON_SEAL_BYTES])

    require_replaceable(path, "the unedited results of predict or fuse", is_own)


def _content(path: Path) -> bytes:
    return read_bytes(path, LARGEST_FILE_BYTES, may_be_empty=True)


def add_to_ledgers(digests: Mapping[Path, str]) -> None:
    """For files with no room for a checksum, their folder keeps a list of names and hashes.

    It is only appended to, so it holds after an interrupted run, and for runs that share the folder.
    """
    for folder, paths in _by_folder(digests).items():
        new = sorted({(path.name, digests[path]) for path in paths} - _ledger(folder))
        if new:
            with (folder / LEDGER).open("ab") as file:
                file.write("".join(f"\n{json.dumps(entry)}" for entry in new).encode())


def in_ledgers(paths: Iterable[Path]) -> set[Path]:
    """Those of the files that are as deploytool wrote them."""
    own: set[Path] = set()
    for folder, files in _by_folder(paths).items():
        entries = _ledger(folder)
        names = {name for name, _ in entries}
        listed = (path for path in files if path.name in names and path.is_file())
        own.update(path for path in listed if (path.name, sha256([path])) in entries)
    return own


def _by_folder(paths: Iterable[Path]) -> dict[Path, list[Path]]:
    folders: dict[Path, list[Path]] = {}
    for path in paths:
        folders.setdefault(path.parent, []).append(path)
    return folders


def _ledger(folder: Path) -> set[tuple[str, str]]:
    entries = set()
    for line in _content(folder / LEDGER).splitlines() if (folder / LEDGER).is_file() else ():
        with suppress(ValueError, TypeError):  # a line that a full disk cut short
            name, digest = json.loads(line)
            entries.add((name, digest))
    return entries
