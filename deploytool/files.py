"""Reading files and checking paths, with errors that name them."""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from deploytool.errors import InputError
from deploytool.kinds import TELLING_BYTES, TEXTS, kind_of

PathLike = str | os.PathLike[str]
LARGEST_TEXT_BYTES = 2**23  # of a config file, class names, a contract or one image's labels
LARGEST_FILE_BYTES = 2**31  # of an image, a list of them, a dataset's labels, results or an ONNX file
LARGEST_PIPE_BYTES = 2**28
MODEL_SUFFIXES = (".onnx", ".engine", ".plan", ".trt", ".pt", ".pt2", ".pth", ".torchscript", ".safetensors")


@contextmanager
def _reading(path: Path) -> Iterator[BinaryIO]:
    try:
        with path.open("rb") as file:
            yield file
    except OSError as error:
        raise InputError(f"cannot read '{path}': {error.strerror}", hint="check the path") from error


def read_start(path: Path) -> bytes:
    """Enough to tell what kind of file it is."""
    with _reading(path) as file:
        return _as_saved(file.read(TELLING_BYTES), path)


def kind_of_file(path: Path) -> str | None:
    with _reading(path) as file:
        return kind_of(file.read(TELLING_BYTES))


def read_bytes(path: Path, most: int, may_be_empty: bool = False) -> bytes:
    with _reading(path) as file:
        size = os.fstat(file.fileno()).st_size  # 0 for a pipe
        content = b"" if size > most else file.read(size or min(most, LARGEST_PIPE_BYTES) + 1)
    if size > most or (not size and len(content) > min(most, LARGEST_PIPE_BYTES)):
        raise InputError(
            f"'{path}' is over {most if size else len(content) - 1:,} bytes, the limit for its kind",
            hint="check the path; split a dataset, or save a model with external data",
        )
    return content if may_be_empty and not content else _as_saved(content, path)


def read_text(path: Path, most: int = LARGEST_TEXT_BYTES, may_be_empty: bool = False) -> str:
    """Decodes UTF-8 or, as PowerShell saves it, UTF-16. Every text of the user's is read here."""
    content = read_bytes(path, most, may_be_empty)
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        if (kind := kind_of(content)) and kind not in TEXTS.values():
            raise InputError(
                f"'{path}' is {kind}, not text", hint="check the path, or unpack an archive"
            ) from error
        raise InputError(f"'{path}' is not UTF-8 or UTF-16 text", hint="save it as UTF-8") from error


def _as_saved(content: bytes, path: Path) -> bytes:
    if not content:
        raise InputError(f"'{path}' is empty", hint="save or download it again")
    if content.startswith(b"version https://git-lfs"):
        raise InputError(f"'{path}' is a Git LFS pointer, not the file itself", hint="git lfs pull")
    return content


def sha256(paths: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for path in paths:
        with _reading(path) as file:
            while block := file.read(1 << 20):
                digest.update(block)
    return digest.hexdigest()


def holds(path: Path, part: bytes) -> bool:
    with _reading(path) as file:
        window = b""
        while part not in window and (block := file.read(1 << 20)):
            window = window[-len(part) :] + block
    return part in window


def require_valid_path(name: str, path: PathLike) -> None:
    """That the system can be asked for it at all."""
    with suppress(UnicodeEncodeError):
        if b"\0" not in os.fsencode(path):
            return
    raise InputError(
        f"{name} has a NUL or another character that no path can have: {os.fspath(path)!a:.300}",
        hint="check the path, and its backslashes if it is in quotes",
    )


def refuse_to_overwrite(outputs: Iterable[Path], inputs: Iterable[Path]) -> None:
    def identity(path: Path) -> tuple[int, int]:
        status = path.stat()
        return status.st_dev, status.st_ino

    protected = {identity(path) for path in inputs if path.exists()}
    for output in outputs:
        if output.exists() and identity(output) in protected:
            raise InputError(f"writing '{output}' would overwrite an input", hint="another path for -o")


def refuse_model_name(output: Path, own: str = "") -> None:
    """For an output that may have any name. One `output` in a config file reaches every command."""
    suffix = output.suffix.lower()
    if suffix in MODEL_SUFFIXES and suffix != own:
        kind = "another kind of model" if own else "a model, and this is none"
        raise InputError(f"'{output}' is a name for {kind}", hint="another path for -o")


def require_suffix(path: Path, option: str, *suffixes: str) -> None:
    """For an output of one kind, which then cannot replace a file of another."""
    if real(path).suffix.lower() not in suffixes:
        raise InputError(f"'{path}' is no name for {option}", hint=f"one that ends in {suffixes[0]}")
    require_writable(path)


def real(path: Path) -> Path:
    """Unlike `Path.resolve`, it takes a link that leads in a circle."""
    return Path(os.path.realpath(path))


def require_writable(path: Path) -> None:
    with suppress(FileNotFoundError, NotADirectoryError):
        path.stat()  # `exists` would hide a link that leads in a circle
    if path.exists() and not path.is_file():
        raise InputError(f"'{path}' exists and is not a file", hint="another path for -o")
    folder = next(parent for parent in real(path).parents if parent.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise InputError(
            f"cannot write '{path}': '{folder}' is not a folder that you may write in",
            hint="another path for -o",
        )
