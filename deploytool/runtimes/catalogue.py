"""The runtimes. Each opens a form of model through one function, whose module loads only then."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

Runtime = str  # a key of RUNTIMES, or of a later release's in a recording
Form = Literal["onnx", "engine", "pytorch"]


@dataclass(frozen=True)
class Source:
    """A MODEL argument."""

    label: str
    name: str  # without the prefix
    runtime: Runtime | None  # that the prefix chose
    weights: Path | None
    allow_emulated: bool


@dataclass(frozen=True)
class Entry:
    title: str
    prefix: str | None  # None for the default of its forms
    # Each is module:function below deploytool.runtimes, and makes a `Model` of a `Source`.
    openers: dict[Form, str] = field(default_factory=dict)


_TENSORRT: dict[Form, str] = {"onnx": "engines.models:BuiltOnTheSpot", "engine": "engines.models:EngineFile"}
RUNTIMES: dict[Runtime, Entry] = {
    "pytorch": Entry("PyTorch", None, {"pytorch": "torch_sources:open_pytorch"}),
    "pytorch-cuda": Entry("PyTorch (CUDA)", "torch-cuda", {"pytorch": "torch_sources:open_pytorch"}),
    "onnxruntime": Entry("ONNX Runtime", None, {"onnx": "ort:open_onnx_file"}),
    "onnxruntime-cuda": Entry("ONNX Runtime (CUDA provider)", "ort-cuda", {"onnx": "ort_gpu:OnnxModelOnGpu"}),
    "onnxruntime-tensorrt": Entry(
        "ONNX Runtime (TensorRT provider)", "ort-trt", {"onnx": "ort_gpu:OnnxModelOnGpu"}
    ),
    "tensorrt": Entry("TensorRT", "trt", _TENSORRT),
    "tensorrt-rtx": Entry("TensorRT-RTX", "trt-rtx", _TENSORRT),
}
DEFAULTS: dict[Form, Runtime] = {"onnx": "onnxruntime", "pytorch": "pytorch", "engine": "tensorrt"}


def title_of(runtime: Runtime) -> str:
    return RUNTIMES[runtime].title if runtime in RUNTIMES else runtime
