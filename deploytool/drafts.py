"""Writing files so that a failure, or a kill, leaves each with its old content or all of the new."""

import hashlib
import os
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import TracebackType
from typing import BinaryIO

from deploytool.errors import InputError
from deploytool.files import real, require_writable
from deploytool.ownership import add_to_ledgers


class Drafts:
    """Files that belong together. None takes its place until all are on the disk."""

    def __init__(self) -> None:
        self._finished: dict[Path, Path] = {}

    def __enter__(self) -> "Drafts":
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        try:
            for draft, path in () if error else self._finished.items():
                with _naming(path):
                    draft.replace(real(path))
        finally:
            for draft in self._finished:
                draft.unlink(missing_ok=True)

    def write(self, path: Path, content: bytes) -> None:
        with self.open(path) as file:
            file.write(content)

    def write_listed(self, files: Iterable[tuple[Path, bytes]]) -> None:
        """Also enters them in their folders' ledgers, by which a later run knows them for its own."""
        digests = {}
        for path, content in files:
            self.write(path, content)
            digests[path] = hashlib.sha256(content).hexdigest()
        add_to_ledgers(digests)

    @contextmanager
    def open(self, path: Path) -> Iterator[BinaryIO]:
        with _naming(path):
            require_writable(path)
            draft = real(path).with_name(f".deploytool-{secrets.token_hex(8)}")
            draft.parent.mkdir(parents=True, exist_ok=True)
            self._finished[draft] = path
            with _nameless(draft.parent) or draft.open("xb") as file:
                if path.exists() and os.name == "posix":
                    os.fchmod(file.fileno(), path.stat().st_mode & 0o777)  # a private file stays so
                yield file
                file.flush()
                os.fsync(file.fileno())
                if not draft.exists():
                    # Python follows that link only if it is given a descriptor, which is not used.
                    os.link(f"/proc/self/fd/{file.fileno()}", draft, src_dir_fd=file.fileno())


def write_atomically(path: Path, content: bytes) -> None:
    with Drafts() as drafts:
        drafts.write(path, content)


def _nameless(folder: Path) -> BinaryIO | None:
    """Where the system has such files, they vanish with the process."""
    with suppress(AttributeError, OSError):
        if Path("/proc/self/fd").is_dir():
            return os.fdopen(os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o666), "wb")
    return None


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot write '{path}': {error.strerror}", hint="another path for -o") from error
