"""What every public function does about its paths."""

import inspect
import os
from collections.abc import Callable
from functools import wraps
from typing import Any

from deploytool.errors import as_input_error
from deploytool.files import require_valid_path

ONE_PATH = (
    "model",
    "reference",
    "before",
    "images",
    "labels",
    "names",
    "weights",
    "output",
    "triton_config",
    "timing_cache",
    "html",
    "junit",
    "markdown",
)
SEVERAL_PATHS = ("candidates", "results")


def guarded(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function, raising `InputError` for a path that the system refuses."""
    parameters = list(inspect.signature(function).parameters)

    @wraps(function)
    def call(*arguments: Any, **options: Any) -> Any:
        for name, value in (*zip(parameters, arguments, strict=False), *options.items()):
            for path in value if name in SEVERAL_PATHS and isinstance(value, list | tuple) else [value]:
                if name in ONE_PATH + SEVERAL_PATHS and isinstance(path, str | os.PathLike):
                    require_valid_path(name, path)
        try:
            return function(*arguments, **options)
        except OSError as error:
            if refusal := as_input_error(error):
                raise refusal from error
            raise

    call.__module__ = "deploytool"  # where a process pool finds it
    return call
