"""TensorRT's builder, in a process of its own: it can abort, and it ignores Ctrl-C for minutes."""

import importlib
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import onnx

from deploytool.errors import CannotRunError, DeploytoolError, InputError
from deploytool.graph.misread import OLDER_OPSET, for_tensorrt, still_misread
from deploytool.runtimes.engines.backends import Library
from deploytool.runtimes.engines.job import CACHE_FILE, ENGINE_FILE, JOB_FILE, MODEL_FILE, Job, Outcome, Step


def run(job: Job, report: Callable[[Step], None]) -> Outcome:
    library = Library(job.backend)
    trt = library.trt
    builder = _builder(library, job)
    if job.may_be_misread:
        mend(Path(MODEL_FILE), library)
    flags = trt.NetworkDefinitionCreationFlag
    weakly_typed = library.older_than(10, 0)
    network = builder.create_network(1 << int(flags.EXPLICIT_BATCH if weakly_typed else flags.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, library.logger)
    if not parser.parse_from_file(MODEL_FILE):
        errors = [_parser_error(parser.get_error(index)) for index in range(parser.num_errors)]
        return Outcome(
            version=library.version, errors=tuple(errors or library.errors or ["the parser gave up"])
        )

    config = builder.create_builder_config()
    config.clear_flag(trt.BuilderFlag.TF32)
    if weakly_typed:
        _request_precision(trt, network, config, job)
    else:
        config.progress_monitor = monitor = _monitor(trt, report)  # noqa: F841  (the config holds no reference)
    _add_profile(builder, network, config, job)
    if job.backend == "rtx" and job.compute_capabilities:
        _choose_gpus(trt, config, job.compute_capabilities)
    cache = _timing_cache(library, config) if job.timing_cache else None

    library.errors.clear()
    engine = builder.build_serialized_network(network, config)
    # It only warns about bounds at which the engine will not run.
    unusable = [line for line in library.warnings if "not self-consistent" in line]
    if engine is None or unusable:
        return Outcome(
            version=library.version, errors=tuple(unusable or library.errors or ["the builder gave up"])
        )
    Path(ENGINE_FILE).write_bytes(engine)
    if cache is not None:
        Path(CACHE_FILE).write_bytes(config.get_timing_cache().serialize())
    return Outcome(version=library.version, warnings=tuple(dict.fromkeys(library.warnings)))


def mend(path: Path, library: Library) -> None:
    """Rewrites the nodes of the file that this version would misread, or refuses the model."""
    is_old = library.older_than(10, 0)
    model = for_tensorrt(onnx.load_model_from_string(path.read_bytes()), is_old)
    if left := still_misread(model, is_old):
        raise InputError(
            f"{library} would build a wrong engine, and the model cannot be lowered to opset {OLDER_OPSET}",
            f"tensorrt-misreads at {left[0].step.location}: {left[0].message}",
            hint=f"export it from its framework with opset {OLDER_OPSET}",
        )
    path.write_bytes(model.SerializeToString())


def _builder(library: Library, job: Job) -> Any:
    if library.older_than(8, 6):
        raise CannotRunError(f"{library} is too old", hint="TensorRT 8.6 or later")
    if job.fused_kernel:
        if library.older_than(10, 9):
            raise CannotRunError(
                f"--target plugin needs TensorRT 10.9 or later, not {library.version}",
                hint="--target tensorrt",
            )
        importlib.import_module("deploytool.plugins.registration").register(job.compute_capabilities[0])
    try:
        return library.trt.Builder(library.logger)
    except TypeError as error:  # how the bindings report that CUDA did not start
        raise CannotRunError(
            f"{library} cannot start",
            *library.errors[:1],
            hint="a driver as new as the CUDA that it was built for",
        ) from error


def _parser_error(error: Any) -> str:
    known = hasattr(error, "node_name") and error.node() >= 0  # TensorRT 8 gives only the node's number
    node = (
        f"{error.node_operator()} node '{error.node_name() or error.node()}'"
        if known
        else f"node {error.node()}"
    )
    return f"{node}: {error.code().name}: {error.desc()}"


def _add_profile(builder: Any, network: Any, config: Any, job: Job) -> None:
    image = network.get_input(0)
    if -1 in tuple(image.shape):
        profile = builder.create_optimization_profile()
        profile.set_shape(image.name, job.profile.min, job.profile.opt, job.profile.max)
        config.add_optimization_profile(profile)


def _choose_gpus(trt: Any, config: Any, capabilities: tuple[str, ...]) -> None:
    known = {
        f"{name[2:-1]}.{name[-1]}": value
        for name, value in trt.ComputeCapability.__members__.items()
        if name.startswith("SM")
    }
    config.num_compute_capabilities = len(capabilities)
    for index, capability in enumerate(capabilities):
        if capability not in known:
            raise InputError(
                f"TensorRT-RTX does not build for compute capability {capability}",
                hint=", ".join(sorted(known, key=float)),
            )
        config.set_compute_capability(known[capability], index)


def _timing_cache(library: Library, config: Any) -> Any:
    path = Path(CACHE_FILE)
    # TensorRT-RTX times nothing, and without a GPU complains about any cache that it is given.
    cache = config.create_timing_cache(
        path.read_bytes() if path.exists() and library.backend != "rtx" else b""
    )
    if cache is None or not config.set_timing_cache(cache, False):
        library.warnings.append("the timing cache is from another GPU or version, and was not used")
        cache = config.create_timing_cache(b"")
        config.set_timing_cache(cache, False)
    return cache


def _request_precision(trt: Any, network: Any, config: Any, job: Job) -> None:
    if job.quantised:
        config.set_flag(trt.BuilderFlag.INT8)
    if not job.half_until:
        return
    # The flag allows fp16 everywhere, so decoding and suppression are pinned.
    config.set_flag(trt.BuilderFlag.FP16)
    config.set_flag(trt.BuilderFlag.OBEY_PRECISION_CONSTRAINTS)
    for layer in layers_after(network, job.half_until):
        floats = [index for index, tensor in enumerate(_outputs(layer)) if tensor.dtype == trt.float32]
        for index in floats:
            layer.set_output_type(index, trt.float32)
        if floats and any(tensor.dtype == trt.float32 for tensor in _inputs(layer)):
            layer.precision = trt.float32


def layers_after(network: Any, tensors: Iterable[str]) -> list[Any]:
    """Those that do not lead up to the tensors."""
    needed, later = set(tensors), []
    for layer in map(network.get_layer, reversed(range(network.num_layers))):
        if needed.isdisjoint(tensor.name for tensor in _outputs(layer)):
            later.append(layer)
        else:
            needed.update(tensor.name for tensor in _inputs(layer))
    return later


def _inputs(layer: Any) -> list[Any]:
    return [tensor for tensor in map(layer.get_input, range(layer.num_inputs)) if tensor is not None]


def _outputs(layer: Any) -> list[Any]:
    return list(map(layer.get_output, range(layer.num_outputs)))


def _monitor(trt: Any, report: Callable[[Step], None]) -> Any:
    phases: dict[str, list[int]] = {}  # outermost first: steps done, and steps in all

    class Monitor(trt.IProgressMonitor):  # type: ignore[misc]
        percent = 0

        def phase_start(self, name: str, _parent: str | None, steps: int) -> None:
            phases[name] = [0, max(steps, 1)]

        def phase_finish(self, name: str) -> None:
            phases.pop(name, None)

        def step_complete(self, name: str, step: int) -> bool:
            phases.get(name, [0])[0] = step + 1
            share = 0.0
            for done, total in reversed(phases.values()):
                share = min(1, (done + share) / total)
            if int(share * 100) > self.percent:
                self.percent = int(share * 100)
                report(Step(done=self.percent, total=100))
            return True

    return Monitor()


def main() -> None:
    # The libraries print to standard output, so the answers get a channel of their own.
    with os.fdopen(os.dup(1), "w", encoding="utf-8") as channel:
        os.dup2(2, 1)

        def send(message: Step | Outcome) -> None:
            print(message.model_dump_json(), file=channel, flush=True)

        try:
            send(run(Job.model_validate_json(Path(JOB_FILE).read_bytes()), send))
        except DeploytoolError as error:
            send(
                Outcome(
                    errors=(error.problem, *error.details),
                    hint=error.hint,
                    bad_input=isinstance(error, InputError),
                )
            )


if __name__ == "__main__":
    main()
