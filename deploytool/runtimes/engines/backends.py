"""TensorRT and its sibling TensorRT-RTX. They share an API, but neither loads the other's engines."""

import importlib
from typing import Any

from deploytool.errors import CannotRunError, gist
from deploytool.spec.engine import Backend

MODULES: dict[Backend, str] = {"tensorrt": "tensorrt", "rtx": "tensorrt_rtx"}
PRODUCTS: dict[Backend, str] = {"tensorrt": "TensorRT", "rtx": "TensorRT-RTX"}


class Library:
    """A backend's module, with its plugins registered and its complaints kept instead of printed."""

    def __init__(self, backend: Backend) -> None:
        try:
            self.trt: Any = importlib.import_module(MODULES[backend])
        except (ImportError, OSError) as error:
            raise CannotRunError(
                f"{PRODUCTS[backend]} is installed, but does not load",
                gist(error),
                hint="install it again, for the CUDA version of your driver",
            ) from error
        self.backend, self.version = backend, str(self.trt.__version__)
        self.errors: list[str] = []
        self.warnings: list[str] = []
        trt, errors, warnings = self.trt, self.errors, self.warnings

        class Logger(trt.ILogger):  # type: ignore[name-defined,misc]
            def log(self, severity: Any, message: str) -> None:
                if int(severity) <= int(trt.Logger.WARNING):
                    (warnings if severity == trt.Logger.WARNING else errors).append(message)

        self.logger = Logger()
        trt.init_libnvinfer_plugins(self.logger, "")

    def older_than(self, major: int, minor: int) -> bool:
        """TensorRT-RTX has its own numbers, and began as TensorRT 10."""
        return self.backend == "tensorrt" and tuple(map(int, self.version.split(".")[:2])) < (major, minor)

    def __str__(self) -> str:
        return f"{PRODUCTS[self.backend]} {self.version}"
