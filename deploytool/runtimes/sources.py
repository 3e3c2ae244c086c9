"""From what the user typed for MODEL to something that runs."""

import importlib.util
import re
import zipfile
from collections.abc import Sequence
from pathlib import Path

from deploytool.errors import CannotRunError, InputError
from deploytool.files import PathLike, read_bytes
from deploytool.runtimes.model import Model
from deploytool.runtimes.ort import OnnxModel
from deploytool.spec.options import Request

FACTORY = re.compile(r"(?P<module>.+\.py|[\w.]+):(?P<name>[^\W\d][\w.]*)")
GPU_PREFIXES = ("ort-cuda:", "ort-trt:", "trt:", "torch-cuda:")
ENGINE_SUFFIXES = (".engine", ".plan", ".trt")
CHECKPOINT_SUFFIXES = (".pt", ".pth", ".ckpt", ".pkl", ".bin", ".safetensors")


def open_models(sources: Sequence[PathLike], request: Request) -> list[Model]:
    if request.weights and not any(factory_in(str(source)) for source in sources):
        raise InputError(
            "--weights goes with a factory, and no model here is one", hint="leave --weights out"
        )
    models = [_open(str(source), request.weights) for source in sources]
    if request.input_shape:
        for model in models:
            model.assume(batch=request.input_shape[0], channels=request.input_shape[1])
    return models


def require(
    module: str, needed_for: str, install: str = 'pip install ".[torch]" in the deploytool folder'
) -> None:
    if importlib.util.find_spec(module) is None:
        raise CannotRunError(f"'{needed_for}' needs {module}, which is not installed", hint=install)


def factory_in(source: str) -> re.Match[str] | None:
    return None if source.startswith(("ultralytics:", *GPU_PREFIXES)) else FACTORY.fullmatch(source)


def _open(source: str, weights: Path | None) -> Model:
    if source.startswith(GPU_PREFIXES):
        raise _no_gpu(source)
    if source.startswith("ultralytics:"):
        path = Path(source.removeprefix("ultralytics:"))
        read_bytes(path, 64)  # Ultralytics would download a file that is missing
        require("ultralytics", source, "pip install ultralytics")
        from deploytool.runtimes.ultralytics import UltralyticsModel

        return UltralyticsModel(source, path)
    if factory := factory_in(source):
        require("torch", source)
        from deploytool.runtimes.factory import from_factory

        return from_factory(source, factory["module"], factory["name"], weights)
    return _open_file(Path(source))


def _open_file(path: Path) -> Model:
    start = read_bytes(path, 64)
    if path.suffix.lower() in ENGINE_SUFFIXES:
        raise _no_gpu(str(path))
    if path.suffix == ".py":
        raise InputError(f"'{path}' is source code", hint=f"{path}:NAME, where NAME makes the model")
    if start.startswith(b"PK"):
        return _open_archive(path)
    if path.suffix.lower() in CHECKPOINT_SUFFIXES:
        raise _checkpoint_refusal(path)
    return OnnxModel.load(path)


def _open_archive(path: Path) -> Model:
    try:
        with zipfile.ZipFile(path) as archive:
            members = {Path(name).name for name in archive.namelist()}
    except (zipfile.BadZipFile, OSError) as error:
        raise InputError(f"'{path}' is cut short or damaged", hint="save or download it again") from error
    scripted = "constants.pkl" in members
    if not scripted and not members & {"archive_format", "serialized_exported_program.json"}:
        raise _checkpoint_refusal(path)
    require("torch", str(path))
    from deploytool.runtimes.pytorch import from_exported_program, from_torchscript

    return from_torchscript(path) if scripted else from_exported_program(path)


def _checkpoint_refusal(path: Path) -> InputError:
    return InputError(
        f"'{path}' is a checkpoint, not a model that runs by itself",
        "a checkpoint is never unpickled unasked, because that can run any code",
        hint=f"your_model.py:NAME --weights {path} for a state dict, or ultralytics:{path} for one you trust",
    )


def _no_gpu(source: str) -> CannotRunError:
    return CannotRunError(
        f"cannot run '{source}': this version runs PyTorch and ONNX Runtime, on the CPU",
        hint="the ONNX or PyTorch file, with no prefix",
    )
