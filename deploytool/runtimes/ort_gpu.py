"""ONNX Runtime's GPU providers. Left alone, it falls back to the CPU and carries on."""

import json
import sys
import tempfile
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import onnxruntime
from numpy.typing import NDArray

from deploytool.boxes.outputs import Outputs
from deploytool.errors import CannotRunError, gist
from deploytool.graph.load import load_onnx
from deploytool.runtimes.catalogue import Runtime, Source
from deploytool.runtimes.ort import OnnxModel

Provider = tuple[str, dict[str, str]]
CUDA: Provider = ("CUDAExecutionProvider", {"use_tf32": "0"})
# The first must run the network. The others may take the rest.
PROVIDERS: dict[Runtime, Sequence[Provider]] = {
    "onnxruntime-cuda": [CUDA],
    "onnxruntime-tensorrt": [("TensorrtExecutionProvider", {}), CUDA],
}
INSTALL = "pip uninstall onnxruntime, then pip install onnxruntime-gpu with the CUDA libraries that it names"


class OnnxModelOnGpu(OnnxModel):
    def __init__(self, source: Source) -> None:
        label, path, runtime = source.label, Path(source.name), str(source.runtime)
        super().__init__(label, *load_onnx(path), path, source.allow_emulated)
        self.runtime, self._wanted = runtime, PROVIDERS[runtime][0][0]
        if self._wanted not in onnxruntime.get_available_providers():
            raise CannotRunError(
                f"'{label}' needs {self._wanted}, which this ONNX Runtime lacks", hint=INSTALL
            )
        if runtime == "onnxruntime-tensorrt":
            self.emulated = False
            # This provider has no switch for TF32, which rounds as fp16 does.
            self.precision = "fp16" if self.precision == "fp32" else self.precision
        self._traces: tempfile.TemporaryDirectory[str] | None = None

    def run(self, tensor: NDArray[Any]) -> Outputs:
        outputs = super().run(tensor)
        if self._traces:
            with self._traces:
                events = json.loads(Path(self._session.end_profiling()).read_bytes())
            self._traces = None
            self._require_placement(
                [event["args"] for event in events if "provider" in event.get("args", {})]
            )
        return outputs

    def _start(
        self, content: str | bytes, options: onnxruntime.SessionOptions
    ) -> onnxruntime.InferenceSession:
        # Only a trace of a run shows which provider each node went to.
        self._traces = tempfile.TemporaryDirectory(prefix="deploytool-")
        options.enable_profiling, options.profile_file_prefix = True, str(Path(self._traces.name, "trace"))
        with redirect_stdout(sys.stderr):
            try:
                if "CUDAExecutionProvider" in onnxruntime.get_available_providers() and hasattr(
                    onnxruntime, "preload_dlls"
                ):
                    onnxruntime.preload_dlls()  # finds the CUDA libraries that pip installed
                session = onnxruntime.InferenceSession(
                    content, options, PROVIDERS[self.runtime], enable_fallback=0
                )
            except RuntimeError as error:  # a faulty model raises one of ONNX Runtime's own classes
                raise self._fell_back(f"the provider did not start: {gist(error)}") from error
        session.disable_fallback()
        if self._wanted not in session.get_providers():
            raise self._fell_back(
                "the provider did not start: no GPU, or its CUDA, cuDNN or TensorRT libraries are missing"
            )
        return session

    def _require_placement(self, nodes: Sequence[dict[str, str]]) -> None:
        strays = [node for node in nodes if node["provider"] != self._wanted]
        layers = [node for node in strays if "Conv" in node.get("op_name", "")]
        if layers:
            raise self._fell_back(f"{len(layers)} convolutions ran on {layers[0]['provider']}")
        if len(strays) == len(nodes):
            raise self._fell_back("it ran no node")

    def _fell_back(self, detail: str) -> CannotRunError:
        return CannotRunError(
            f"'{self.label}' fell back from {self._wanted}",
            detail,
            hint="nvidia-smi, and the library versions in ONNX Runtime's install guide",
        )
