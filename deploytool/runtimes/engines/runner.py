"""Running a plan on the GPU, through Polygraphy."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deploytool.boxes.outputs import Outputs
from deploytool.errors import CannotRunError, gist
from deploytool.runtimes.cuda import require_gpu
from deploytool.runtimes.engines.backends import MODULES, Library
from deploytool.runtimes.packages import require
from deploytool.spec.engine import Backend, Profile
from deploytool.spec.tensors import TensorInfo

BUILD_AGAIN = "build it again here: an engine is tied to a version, a kind of GPU and its plugins"
_in_use: list[Backend] = []  # Polygraphy settles on one for the life of the process


@cache
def runtime_library(backend: Backend) -> Library:
    """TensorRT keeps the first logger that it is given."""
    from polygraphy import config
    from polygraphy.logger import G_LOGGER

    if _in_use:
        raise CannotRunError(
            "one process cannot run both TensorRT and TensorRT-RTX", hint="a command for each"
        )
    library = Library(backend)
    _in_use.append(backend)
    config.USE_TENSORRT_RTX = backend == "rtx"
    G_LOGGER.module_severity = G_LOGGER.CRITICAL
    return library


def require_runner(backend: Backend, label: str) -> Library:
    for module in (MODULES[backend], "polygraphy"):
        require(module, f"'{label}'")
    require_gpu(f"'{label}'")
    return runtime_library(backend)


class Runner:
    def __init__(self, library: Library, plan: bytes, label: str) -> None:
        from polygraphy.backend.trt import TrtRunner

        self._library, self._label = library, label
        library.errors.clear()
        # Not Polygraphy's loader, which lets a plan run the host code that it may hold.
        self._runtime = library.trt.Runtime(library.logger)
        self._engine = self._runtime.deserialize_cuda_engine(plan)
        if self._engine is None:
            raise CannotRunError(
                f"{library} cannot load '{label}'",
                *(line[:400] for line in library.errors[:1]),
                hint="a newer NVIDIA driver" if "driver version" in str(library.errors) else BUILD_AGAIN,
            )
        modes = library.trt.TensorIOMode
        self.inputs, self.outputs = self._tensors(modes.INPUT), self._tensors(modes.OUTPUT)
        self._runner = TrtRunner(self._engine)
        with self._on_the_gpu():
            self._runner.activate()

    def profile(self) -> Profile:
        """The first, which is the one that runs."""
        image = self.inputs[0]
        fixed = tuple(size for size in image.shape if isinstance(size, int))
        shapes = [fixed] * 3 if fixed == image.shape else self._engine.get_tensor_profile_shape(image.name, 0)
        smallest, usual, largest = map(tuple, shapes)
        return Profile(min=smallest, opt=usual, max=largest)

    def run(self, tensor: NDArray[Any]) -> Outputs:
        image = self.inputs[0]
        with self._on_the_gpu():
            results = self._runner.infer({image.name: np.ascontiguousarray(tensor, image.dtype)})
        # Copies, because the next call writes into the same buffers.
        return {output.name: np.array(results[output.name]) for output in self.outputs}

    def __del__(self) -> None:
        if getattr(self, "_runner", None) is not None and self._runner.is_active:
            self._runner.deactivate()

    def _tensors(self, mode: Any) -> tuple[TensorInfo, ...]:
        engine = self._engine
        return tuple(
            TensorInfo(
                name,
                np.dtype(self._library.trt.nptype(engine.get_tensor_dtype(name))).name,
                tuple(size if size >= 0 else "?" for size in engine.get_tensor_shape(name)),
            )
            for name in map(engine.get_tensor_name, range(engine.num_io_tensors))
            if engine.get_tensor_mode(name) == mode
        )

    @contextmanager
    def _on_the_gpu(self) -> Iterator[None]:
        from polygraphy.exception import PolygraphyException

        self._library.errors.clear()
        try:
            with redirect_stdout(sys.stderr):
                yield
        except (PolygraphyException, OSError) as error:
            raise CannotRunError(
                f"{self._library} cannot run '{self._label}'",
                *[*self._library.errors, gist(error)][:1],
                hint="free GPU memory; if libcudart is missing, pip install nvidia-cuda-runtime",
            ) from error
