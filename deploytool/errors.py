"""Errors that are not bugs. Each says what was found and what to do next."""

import errno
import re
from functools import partial

PATH_FAULTS = (
    errno.EACCES,
    errno.EPERM,
    errno.ENAMETOOLONG,
    errno.ELOOP,
    errno.EROFS,
    errno.ENOTDIR,
    errno.EISDIR,
)


class DeploytoolError(Exception):
    exit_status: int

    def __init__(self, problem: str, *details: str, hint: str) -> None:
        super().__init__("\n  ".join([problem, *details, f"try: {hint}"]))
        self.problem, self.details, self.hint = problem, details, hint

    def __reduce__(self) -> tuple[object, ...]:
        """So that it comes back whole from another process."""
        return partial(type(self), hint=self.hint), (self.problem, *self.details), vars(self)


class CheckFailedError(DeploytoolError):
    """A result did not match its reference, so it was not written."""

    exit_status = 1


class InputError(DeploytoolError):
    """Bad usage or bad input."""

    exit_status = 2


class CannotRunError(DeploytoolError):
    """The input may be fine, but this machine lacks what it takes to run it."""

    exit_status = 3


def run_failure(problem: str, cause: str, hint: str) -> DeploytoolError:
    """A GPU or memory that gives out is no fault of the model or of its input."""
    if re.search(
        r"CUDA (error|failure|out of memory)|CU(DNN|BLAS)_STATUS|CUDNN failure"
        r"|Failed to allocate memory|bad_alloc",
        cause,
        re.IGNORECASE,
    ):
        return CannotRunError(problem, cause, hint="free memory, a smaller batch, or another driver")
    return InputError(problem, cause, hint=hint)


def as_input_error(error: OSError) -> InputError | None:
    """None unless the path or the disk is at fault."""
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return InputError(f"cannot write: {error.strerror}", hint="room for the output and in TMPDIR")
    if error.filename and error.errno in PATH_FAULTS:
        return InputError(f"cannot use '{error.filename}': {error.strerror}", hint="check the path")
    return None


def gist(error: BaseException) -> str:
    """The telling line of another library's error, which may run to pages."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [type(error).__name__]
    # TorchScript puts its own traceback first and the cause last.
    return lines[-1 if "Traceback" in str(error) else 0][:400]


def storable(text: str) -> str:
    """Escapes the bytes of a file's name that are not UTF-8, which JSON, TOML and ONNX cannot hold."""
    return text.encode(errors="backslashreplace").decode()


def from_storable(text: str) -> str:
    return re.sub(r"\\u(dc[89a-f][0-9a-f])", lambda escape: chr(int(escape[1], 16)), text)


def printable(text: str) -> str:
    """Escapes control characters, with which a name in a file could rewrite the terminal."""
    return "".join(each if each.isprintable() or each == "\n" else ascii(each)[1:-1] for each in text)
