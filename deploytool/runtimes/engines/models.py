"""Engines as models: one from a file, or one that is built on the spot."""

from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from deploytool.boxes.outputs import Outputs
from deploytool.errors import InputError
from deploytool.runtimes.catalogue import Runtime, Source
from deploytool.runtimes.engines.backends import PRODUCTS
from deploytool.runtimes.engines.compiler import compile_engine
from deploytool.runtimes.engines.plan import read_plan
from deploytool.runtimes.engines.preparation import prepare, require_one_input
from deploytool.runtimes.engines.runner import Runner, require_runner
from deploytool.runtimes.model import Model
from deploytool.runtimes.ort import OnnxModel
from deploytool.spec.engine import Backend, Profile
from deploytool.spec.tensors import TensorInfo, bracketed

RUNTIME_OF: dict[Backend, Runtime] = {"tensorrt": "tensorrt", "rtx": "tensorrt-rtx"}
BACKENDS: dict[Runtime | None, Backend] = {runtime: backend for backend, runtime in RUNTIME_OF.items()}


class EngineFile(Model):
    def __init__(self, source: Source) -> None:
        label, path, backend = source.label, Path(source.name), BACKENDS.get(source.runtime)
        plan = read_plan(path)
        built_by = plan.contract.backend if plan.contract else backend or "tensorrt"
        if backend not in (None, built_by):
            raise InputError(f"'{path}' was built by {PRODUCTS[built_by]}", hint="the file with no prefix")
        library = require_runner(built_by, label)
        self._runner = runner = Runner(library, plan.content, label)
        profile = runner.profile()
        super().__init__(
            label=label,
            runtime=RUNTIME_OF[built_by],
            runtime_version=library.version,
            files=plan.files,
            inputs=(_within(runner.inputs[0], profile), *runner.inputs[1:]),
            outputs=runner.outputs,
            metadata=plan.metadata,
            precision=plan.precision,
            flow=None,
            profile=profile,
            engine=plan.contract,
        )

    def run(self, tensor: NDArray[Any]) -> Outputs:
        tensor = _only_input(self, tensor)
        if self.profile and not self.profile.holds(tensor.shape):
            raise InputError(
                f"'{self.label}' was built for {self.profile}, not {bracketed(tensor.shape)}",
                hint="--input-shape within that, or build it again with --min-shape and --max-shape",
            )
        return self._runner.run(tensor)


def _only_input(model: Model, tensor: NDArray[Any]) -> NDArray[Any]:
    require_one_input(model)
    return model.feed(tensor)[model.input.name]


def _within(image: TensorInfo, profile: Profile) -> TensorInfo:
    """A size that the profile pins is as good as fixed. So is a batch that cannot be one image."""
    shape = [
        low if low == high else size
        for size, low, high in zip(image.shape, profile.min, profile.max, strict=True)
    ]
    if profile.min[0] > 1:
        shape[0] = profile.opt[0]
    return TensorInfo(image.name, image.dtype, tuple(shape))


class BuiltOnTheSpot(Model):
    """As `build` would, for the size of the first tensor that it is given."""

    def __init__(self, source: Source) -> None:
        label, backend, loaded = source.label, BACKENDS[source.runtime], OnnxModel.load(Path(source.name))
        self._library = require_runner(backend, label)
        self._graph = graph = prepare(loaded, backend).graph
        self._runner: Runner | None = None
        super().__init__(
            label=label,
            runtime=RUNTIME_OF[backend],
            runtime_version=self._library.version,
            files=graph.files,
            inputs=graph.inputs,
            outputs=graph.outputs,
            metadata=graph.metadata,
            precision=graph.precision,
            flow=graph.flow,
        )

    def run(self, tensor: NDArray[Any]) -> Outputs:
        tensor = _only_input(self, tensor)
        if self._runner is None or not self._runner.profile().holds(tensor.shape):
            profile = Profile.around(self.input.shape, tensor.shape, smallest=(None, *tensor.shape[1:]))
            compiled = compile_engine(self._graph, self._library.backend, profile)
            self._runner = Runner(self._library, compiled.engine, self.label)
        return self._runner.run(tensor)
