"""PyTorch models."""

import json
import logging
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from numpy.typing import NDArray
from torch.export.passes import move_to_device_pass

from deploytool.boxes.outputs import Outputs
from deploytool.errors import CannotRunError, DeploytoolError, gist, run_failure
from deploytool.runtimes.model import Model
from deploytool.runtimes.torch_precision import HALF_TYPES, LayerWatch
from deploytool.spec.precision import prevailing
from deploytool.spec.tensors import Shape, TensorInfo, bracketed

ANY_SIZE: Shape = (1, 3, "height", "width")


@contextmanager
def foreign_code(problem: str, hint: str) -> Iterator[None]:
    """Runs the user's or PyTorch's code: its chatter stays out of the results, and its errors get a cause."""
    earlier = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(), redirect_stdout(sys.stderr):
            warnings.simplefilter("ignore")
            yield
    except DeploytoolError:
        raise
    except (Exception, SystemExit) as error:  # a script's sys.exit(0) must not become our verdict
        raise run_failure(problem, f"{type(error).__name__}: {gist(error)}", hint) from error
    finally:
        logging.disable(earlier)


@contextmanager
def _without_tf32() -> Iterator[None]:
    """It rounds as fp16 does."""
    operations: list[Any] = [torch.backends.cudnn.conv, torch.backends.cuda.matmul]  # type: ignore[attr-defined,unused-ignore]
    earlier = [each.fp32_precision for each in operations]
    try:
        for each in operations:
            each.fp32_precision = "ieee"
        yield
    finally:
        for each, precision in zip(operations, earlier, strict=True):
            each.fp32_precision = precision


def flatten(value: Any, name: str = "output") -> dict[str, torch.Tensor]:
    """The tensors in a nest of tuples, lists and dicts, each named for its place."""
    if isinstance(value, torch.Tensor):
        return {name: value}
    if isinstance(value, Mapping):
        parts = {str(key) if name == "output" else f"{name}.{key}": part for key, part in value.items()}
    elif isinstance(value, list | tuple):
        parts = {f"{name}.{index}": part for index, part in enumerate(value)}
    else:
        parts = {}
    return {inner: tensor for outer, part in parts.items() for inner, tensor in flatten(part, outer).items()}


def _places(tensors: Mapping[str, torch.Tensor]) -> set[int]:
    return {each.untyped_storage().data_ptr() for each in tensors.values()}


def _for_numpy(declared: TensorInfo) -> TensorInfo:
    """NumPy has no bfloat16, so such an input is given as float32 and converted by PyTorch."""
    return replace(declared, dtype="float32") if declared.dtype == "bfloat16" else declared


def _on_the_host(output: torch.Tensor) -> torch.Tensor:
    """Returns the output on the CPU, in a type that NumPy has."""
    output = output.cpu()
    if output.is_quantized:
        return output.dequantize()
    return output.float() if output.dtype == torch.bfloat16 else output


def require_device(device: str, label: str) -> None:
    if device == "cuda" and not torch.cuda.is_available():
        raise CannotRunError(
            f"'{label}' needs CUDA, and PyTorch {torch.__version__} finds none",
            hint="a CUDA build of torch, on a machine where nvidia-smi works",
        )


class TorchModel(Model):
    def __init__(
        self,
        label: str,
        files: tuple[Path, ...],
        module: torch.nn.Module,
        device: str,
        metadata: Mapping[str, str] | None = None,
        program: torch.export.ExportedProgram | None = None,
    ) -> None:
        require_device(device, label)
        inputs = _declared_inputs(program) if program else (TensorInfo("images", "float32", ANY_SIZE),)
        super().__init__(
            label=label,
            runtime="pytorch-cuda" if device == "cuda" else "pytorch",
            runtime_version=str(torch.__version__),
            files=files,
            inputs=tuple(map(_for_numpy, inputs)),
            outputs=(),
            metadata=metadata or {},
            precision="fp32",  # until its first run shows it
            flow=None,
        )
        self.module, self.program, self._device = module if program else module.to(device), program, device
        self._last_outputs: dict[str, torch.Tensor] = {}
        self.input_type: torch.dtype = getattr(torch, inputs[0].dtype) if inputs else torch.float32
        self._has_run = False

    def run(self, tensor: NDArray[Any]) -> Outputs:
        problem = f"'{self.label}' fails on an input of {bracketed(tensor.shape)}"
        with (
            foreign_code(problem, hint="--input-shape with a shape that the model takes"),
            torch.no_grad(),
            _without_tf32() if self._device == "cuda" else nullcontext(),
            # Profiling and fusing cost more than they win.
            torch.jit.optimized_execution(False),  # type: ignore[attr-defined]
        ):
            result = self._call(tensor) if self._has_run else self._first_call(tensor)
            outputs = {name: _on_the_host(value) for name, value in flatten(result).items()}
            # Only a model that writes into the same buffer each time needs its outputs copied.
            earlier, self._last_outputs = self._last_outputs, outputs
            reused = not earlier or not _places(earlier).isdisjoint(_places(outputs))
            return {
                name: value.numpy().copy() if reused else value.numpy() for name, value in outputs.items()
            }

    def _call(self, tensor: NDArray[Any]) -> Any:
        # A copy, because a model may normalise its input in place and other runtimes get it next.
        return self.module(
            torch.from_numpy(tensor.astype(self.input.dtype)).to(self._device, self.input_type)
        )

    def _first_call(self, tensor: NDArray[Any]) -> Any:
        """Calls the module, and learns which type it takes and which precision it computes in."""
        watch = LayerWatch()
        try:
            with watch:
                result = self._call(tensor)
        except Exception:
            if self._switch_input_type(watch.first_weight_type):
                return self._first_call(tensor)
            result = self._call(tensor)  # the error is the model's only if it also fails unwatched
        self.precision = prevailing(watch.layers or [HALF_TYPES.get(self.input_type, "fp32")])
        self._has_run = True
        return result

    def _switch_input_type(self, weight_type: torch.dtype | None) -> bool:
        """Goes from float32 to the half type of the first layer, and tells whether there was one."""
        weight_type = weight_type or next((weights.dtype for weights in self.module.parameters()), None)
        if self.program or self.input_type != torch.float32 or weight_type not in HALF_TYPES:
            return False
        self.input_type = weight_type
        self.inputs = (_for_numpy(replace(self.input, dtype=str(weight_type).removeprefix("torch."))),)
        return True

    @property
    def declares_its_input(self) -> bool:
        return self.program is not None

    @property
    def output_names(self) -> list[str]:
        """Of its last run."""
        return list(self._last_outputs)

    def assume(self, batch: int | None, channels: int | None) -> None:
        if self.program is None:
            usual_batch, usual_channels, *size = self.input.shape
            self.inputs = (
                replace(self.input, shape=(batch or usual_batch, channels or usual_channels, *size)),
            )

    def prepare_for_export(self, dynamic: bool) -> torch.nn.Module:
        return self.module


def from_torchscript(label: str, path: Path, device: str) -> TorchModel:
    require_device(device, label)
    extras: dict[str, Any] = {"config.txt": ""}  # where YOLOv5 and Ultralytics keep their metadata
    with foreign_code(f"cannot load the TorchScript file '{path}'", hint="save it again with torch.jit.save"):
        module = torch.jit.load(path, device, extras).eval()  # type: ignore[no-untyped-call]
        config = dict(json.loads(extras["config.txt"] or "{}"))
        batch, channels, *size = config.pop("shape", (None, None))
        if size:
            config.setdefault("imgsz", size)
    model = TorchModel(label, (path,), module, device, {key: str(value) for key, value in config.items()})
    model.assume(batch, channels)
    return model


def from_exported_program(label: str, path: Path, device: str) -> TorchModel:
    require_device(device, label)
    with (
        foreign_code(
            f"cannot load the exported program '{path}'", hint="save it again with this version of torch"
        ),
        path.open("rb") as file,
    ):
        program = move_to_device_pass(torch.export.load(file), device)
        return TorchModel(label, (path,), program.module(), device, program=program)


def _declared_inputs(program: torch.export.ExportedProgram) -> tuple[TensorInfo, ...]:
    examples = {node.name: node.meta.get("val") for node in program.graph.nodes if node.op == "placeholder"}
    return tuple(
        TensorInfo(
            str(name),
            str(example.dtype).removeprefix("torch."),
            tuple(size if isinstance(size, int) else str(size) for size in example.shape),
        )
        for name in program.graph_signature.user_inputs
        if isinstance(example := examples.get(str(name)), torch.Tensor)
    )
