"""What a command may do only because the whole process is its own."""

import atexit
import gc
import io
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress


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
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a log's encoding may lack a name's letters
    # Most objects live to the end, and looking through them for garbage costs a tenth of an export.
    gc.set_threshold(100_000)
    status = work()
    sys.exit(status)


def _override_native_exits(status: int) -> None:
    """Short of memory or threads, OpenBLAS and OpenMP call exit(1), which would read as a failed gate."""
    if sys.platform == "linux":
        import ctypes

        libc = ctypes.CDLL(None)
        libc["__cxa_atexit"](libc._exit, ctypes.c_void_p(status), None)
