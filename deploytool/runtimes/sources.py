"""From what the user typed for MODEL to something that runs."""

import re
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from deploytool.errors import InputError
from deploytool.files import PathLike, read_bytes
from deploytool.runtimes.engines.plan import is_engine
from deploytool.runtimes.model import Model, Runtime
from deploytool.runtimes.ort import OnnxModel
from deploytool.runtimes.packages import require
from deploytool.spec.engine import Backend
from deploytool.spec.options import Request

FACTORY = re.compile(r"(?P<module>.+\.py|[\w.]+):(?P<name>[^\W\d][\w.]*)")
PREFIXES: dict[str, Runtime] = {
    "torch-cuda": "pytorch-cuda",
    "ort-cuda": "onnxruntime-cuda",
    "ort-trt": "onnxruntime-tensorrt",
    "trt": "tensorrt",
    "trt-rtx": "tensorrt-rtx",
}
BACKENDS: dict[Runtime | None, Backend] = {"tensorrt": "tensorrt", "tensorrt-rtx": "rtx"}
CHECKPOINT_SUFFIXES = (".pt", ".pth", ".ckpt", ".pkl", ".bin", ".safetensors")


def open_models(sources: Sequence[PathLike], request: Request, allow_emulated: bool = False) -> list[Model]:
    if request.weights and not any(factory_in(str(source)) for source in sources):
        raise InputError(
            "--weights goes with a factory, and no model here is one", hint="leave --weights out"
        )
    models = [_open(str(source), request.weights, allow_emulated) for source in sources]
    if request.input_shape:
        for model in models:
            model.assume(batch=request.input_shape[0], channels=request.input_shape[1])
    return models


def open_onnx(source: PathLike, command: str) -> OnnxModel:
    path = Path(source)
    if _form(str(source)) != "onnx" or without_prefix(str(source))[0]:
        raise InputError(
            f"{command} takes an ONNX file, not '{source}'", hint="deploytool export MODEL -o OUT.onnx first"
        )
    return OnnxModel.load(path)


def refuse_prefix(source: PathLike, command: str) -> None:
    runtime, rest = without_prefix(str(source))
    if runtime:
        raise InputError(f"{command} needs no runtime chosen", hint=rest)


def without_prefix(source: str) -> tuple[Runtime | None, str]:
    prefix, colon, rest = source.partition(":")
    return (PREFIXES[prefix], rest) if colon and prefix in PREFIXES else (None, source)


def factory_in(source: str) -> re.Match[str] | None:
    rest = without_prefix(source)[1]
    return None if rest.startswith("ultralytics:") else FACTORY.fullmatch(rest)


def _form(source: str) -> Literal["onnx", "engine", "pytorch"]:
    rest = without_prefix(source)[1]
    if rest.startswith("ultralytics:") or factory_in(source):
        return "pytorch"
    path = Path(rest)
    start = read_bytes(path, 64)
    if is_engine(path):
        return "engine"
    if path.suffix == ".py":
        raise InputError(f"'{path}' is source code", hint=f"{path}:NAME, where NAME makes the model")
    if start.startswith(b"PK"):
        return "pytorch"
    if path.suffix.lower() in CHECKPOINT_SUFFIXES:
        raise _checkpoint_refusal(path)
    return "onnx"


def _open(source: str, weights: Path | None, allow_emulated: bool) -> Model:
    runtime, rest = without_prefix(source)
    match _form(source), runtime:
        case "pytorch", None | "pytorch-cuda":
            return _open_pytorch(source, weights, "cuda" if runtime else "cpu")
        case "onnx", None:
            return OnnxModel.load(Path(rest), allow_emulated)
        case "onnx", "onnxruntime-cuda" | "onnxruntime-tensorrt" as provider:
            from deploytool.runtimes.ort_gpu import OnnxModelOnGpu

            return OnnxModelOnGpu(source, Path(rest), provider, allow_emulated)
        case "onnx", "tensorrt" | "tensorrt-rtx":
            from deploytool.runtimes.engines.models import BuiltOnTheSpot

            return BuiltOnTheSpot(source, Path(rest), BACKENDS[runtime])
        case "engine", None | "tensorrt" | "tensorrt-rtx":
            from deploytool.runtimes.engines.models import EngineFile

            return EngineFile(source, Path(rest), BACKENDS.get(runtime))
    raise InputError(
        f"'{rest}' does not run on {runtime}",
        hint="torch-cuda: before a PyTorch model; ort-cuda:, ort-trt:, trt: or trt-rtx: before an ONNX file",
    )


def _open_pytorch(source: str, weights: Path | None, device: str) -> Model:
    rest = without_prefix(source)[1]
    if rest.startswith("ultralytics:"):
        path = Path(rest.removeprefix("ultralytics:"))
        read_bytes(path, 64)  # Ultralytics would download a file that is missing
        require("ultralytics", f"'{source}'")
        from deploytool.runtimes.ultralytics import UltralyticsModel

        return UltralyticsModel(source, path, device)
    if factory := factory_in(source):
        require("torch", f"'{source}'")
        from deploytool.runtimes.factory import from_factory

        return from_factory(source, factory["module"], factory["name"], weights, device)
    return _open_archive(source, Path(rest), device)


def _open_archive(label: str, path: Path, device: str) -> Model:
    try:
        with zipfile.ZipFile(path) as archive:
            members = {Path(name).name for name in archive.namelist()}
    except (zipfile.BadZipFile, OSError) as error:
        raise InputError(f"'{path}' is cut short or damaged", hint="save or download it again") from error
    if "recording.json" in members:
        raise InputError(
            f"'{path}' is a recording, which holds no model",
            hint="deploytool verify or predict, which take it as it is",
        )
    scripted = "constants.pkl" in members
    if not scripted and not members & {"archive_format", "serialized_exported_program.json"}:
        raise _checkpoint_refusal(path)
    require("torch", f"'{label}'")
    from deploytool.runtimes.pytorch import from_exported_program, from_torchscript

    return (from_torchscript if scripted else from_exported_program)(label, path, device)


def _checkpoint_refusal(path: Path) -> InputError:
    return InputError(
        f"'{path}' is a checkpoint, not a model that runs by itself",
        "a checkpoint is never unpickled unasked, because that can run any code",
        hint=f"your_model.py:NAME --weights {path} for a state dict, or ultralytics:{path} for one you trust",
    )
