"""Reading and writing files, with errors that name them."""

import hashlib
import os
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from deploytool.errors import InputError

PathLike = str | os.PathLike[str]
MODEL_SUFFIXES = (".onnx", ".engine", ".plan", ".trt", ".pt", ".pt2", ".pth", ".torchscript", ".safetensors")


@contextmanager
def _reading(path: Path) -> Iterator[BinaryIO]:
    try:
        with path.open("rb") as file:
            yield file
    except OSError as error:
        raise InputError(f"cannot read '{path}': {error.strerror}", hint="check the path") from error


def read_bytes(path: Path, limit: int = -1, may_be_empty: bool = False) -> bytes:
    with _reading(path) as file:
        content = file.read(limit)
    if not (content or may_be_empty):
        raise InputError(f"'{path}' is empty", hint="save or download it again")
    if content.startswith(b"version https://git-lfs"):
        raise InputError(f"'{path}' is a Git LFS pointer, not the file itself", hint="git lfs pull")
    return content


def read_text(path: Path, may_be_empty: bool = False) -> str:
    try:
        return read_bytes(path, may_be_empty=may_be_empty).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"'{path}' is not UTF-8 text", hint="save it as UTF-8") from error


def sha256(paths: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for path in paths:
        with _reading(path) as file:
            while block := file.read(1 << 20):
                digest.update(block)
    return digest.hexdigest()


def refuse_to_overwrite(outputs: Iterable[Path], inputs: Iterable[Path]) -> None:
    def identity(path: Path) -> tuple[int, int]:
        status = path.stat()
        return status.st_dev, status.st_ino

    protected = {identity(path) for path in inputs if path.exists()}
    for output in outputs:
        if output.exists() and identity(output) in protected:
            raise InputError(f"writing '{output}' would overwrite an input", hint="another path for -o")


def spare_models(output: Path) -> None:
    """For what is no model. One `output` in a config file reaches every command."""
    if output.suffix.lower() in MODEL_SUFFIXES:
        raise InputError(f"'{output}' is a name for a model, and this is none", hint="another path for -o")


def require_suffix(path: Path, option: str, *suffixes: str) -> None:
    """For an output of one kind, which then cannot replace a file of another."""
    if path.resolve().suffix.lower() not in suffixes:
        raise InputError(f"'{path}' is no name for {option}", hint=f"one that ends in {suffixes[0]}")
    require_writable(path)


def require_writable(path: Path) -> None:
    if path.exists() and not path.is_file():
        raise InputError(f"'{path}' exists and is not a file", hint="another path for -o")
    folder = next(parent for parent in path.resolve().parents if parent.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise InputError(
            f"cannot write '{path}': '{folder}' is not a folder that you may write in",
            hint="another path for -o",
        )


def write_atomically(path: Path, content: bytes) -> None:
    with staged(path) as file:
        file.write(content)


@contextmanager
def staged(path: Path) -> Iterator[BinaryIO]:
    """Whatever happens, `path` holds either its old content or all of the new."""
    try:
        require_writable(path)
        target = path.resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        draft = target.with_name(f".deploytool-{secrets.token_hex(8)}")
        try:
            with draft.open("xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"cannot write '{path}': {error.strerror}", hint="another path for -o") from error
