"""What every runtime offers."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from numpy.typing import NDArray

from deploytool.boxes.detections import Detections
from deploytool.boxes.outputs import Outputs
from deploytool.errors import InputError
from deploytool.graph.flow import Flow
from deploytool.spec.engine import EngineContract, Profile
from deploytool.spec.suppression import Suppression
from deploytool.spec.tensors import Precision, TensorInfo

Runtime = Literal[
    "pytorch",
    "pytorch-cuda",
    "onnxruntime",
    "onnxruntime-cuda",
    "onnxruntime-tensorrt",
    "tensorrt",
    "tensorrt-rtx",
]


@dataclass(eq=False)
class Model(ABC):
    label: str  # as the user wrote it
    runtime: Runtime
    runtime_version: str
    files: tuple[Path, ...]
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]  # as declared, which PyTorch does not
    metadata: Mapping[str, str]
    precision: Precision | None  # another tool's engine does not say
    flow: Flow | None
    profile: Profile | None = None
    engine: EngineContract | None = None
    emulated: bool = False  # standard operators stand in for a TensorRT plugin
    imported: tuple[Path, ...] = ()  # the project's other source files that a factory relies on

    @property
    def input(self) -> TensorInfo:
        if len(self.inputs) != 1:
            raise InputError(
                f"'{self.label}' has {len(self.inputs)} inputs, and deploytool feeds only an image",
                *map(str, self.inputs),
                hint="export it with the image as its only input",
            )
        return self.inputs[0]

    @property
    def fixed_batch(self) -> int | None:
        return self.input.shape[0] if self.input.shape and isinstance(self.input.shape[0], int) else None

    @abstractmethod
    def run(self, tensor: NDArray[Any]) -> Outputs:
        """One call of the model. The tensor is converted to the type that the model takes."""

    def assume(self, batch: int | None, channels: int | None) -> None:  # noqa: B027
        """Takes the user's word for these sizes, if the model does not declare its own."""

    def makers_postprocessing(self, raw: NDArray[Any], spec: Suppression) -> Detections | None:
        """The boxes in one image's raw output by the maker's own code, if the model brings any."""
        return None
