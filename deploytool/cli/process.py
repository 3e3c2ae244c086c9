"""What a command may do only because the whole process is its own."""

import atexit
import errno
import gc
import io
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TextIO


def own_process(work: Callable[[], int], on_a_crash: int) -> None:
    """Exits with the status that `work` gives, and never with one that a library chose."""
    status = on_a_crash

    def leave() -> None:
        for stream in filter(None, (sys.stdout, sys.stderr)):
            with suppress(OSError, ValueError):
                stream.flush()
        os._exit(status)

    atexit.register(leave)  # the first to be registered is the last to run
    _override_native_exits(on_a_crash)
    # A cancelled job then removes its drafts and stops its builder, as after Ctrl-C.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.stdout, sys.stderr = _tolerant(sys.stdout), _tolerant(sys.stderr)
    # Most objects live to the end, and looking through them for garbage costs a tenth of an export.
    gc.set_threshold(100_000)
    status = work()
    sys.exit(status)


class _Outlet(io.FileIO):
    """A reader that leaves, as `head` does, changes neither the work nor the exit status."""

    def write(self, content: Any) -> int:
        try:
            return super().write(content)
        except OSError as error:
            # Windows reports a closed pipe as EINVAL.
            if isinstance(error, ConnectionError) or error.errno == errno.EINVAL:
                return len(content)
            raise


def _tolerant(stream: TextIO | None) -> TextIO:
    """Of a closed pipe, and of letters that a log's encoding lacks. None was closed from the start."""
    stream = stream or Path(os.devnull).open("w", encoding="utf-8")  # noqa: SIM115
    if not isinstance(stream, io.TextIOWrapper):
        return stream
    if stream.isatty():
        stream.reconfigure(errors="backslashreplace")
        return stream
    outlet = io.BufferedWriter(_Outlet(os.dup(stream.fileno()), "w"))
    return io.TextIOWrapper(outlet, stream.encoding, "backslashreplace", line_buffering=True)


def _override_native_exits(status: int) -> None:
    """Short of memory or threads, OpenBLAS and OpenMP call exit(1), which would read as a failed gate."""
    if sys.platform == "linux":
        import ctypes

        libc = ctypes.CDLL(None)
        libc["__cxa_atexit"](libc._exit, ctypes.c_void_p(status), None)
