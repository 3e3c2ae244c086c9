"""What every runtime offers."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from deploytool.boxes.arrays import NUMPY
from deploytool.boxes.companions import COMPANIONS, companion
from deploytool.boxes.detections import Detections
from deploytool.boxes.outputs import Outputs
from deploytool.data.pixels import as_bytes, pixels_of
from deploytool.errors import InputError
from deploytool.graph.flow import Flow
from deploytool.runtimes.catalogue import Runtime
from deploytool.spec.contract import Contract, read_contract
from deploytool.spec.engine import EngineContract, Profile
from deploytool.spec.head import Head
from deploytool.spec.preprocess import PRESETS
from deploytool.spec.suppression import Suppression
from deploytool.spec.tensors import (
    TO_CHANNELS_FIRST,
    TO_CHANNELS_LAST,
    Precision,
    Shape,
    TensorInfo,
    channels_come_last,
)

T = TypeVar("T")
# In one tensor, for one image. YOLOv8x at 640 px is just under this, and YOLOv5n at 1280 px just over.
LARGE_VALUES = 2**23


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
        """The image."""
        images = [each for each in self.inputs if each.name not in COMPANIONS or len(self.inputs) == 1]
        if len(images) != 1:
            raise InputError(
                f"'{self.label}' has {len(self.inputs)} inputs, and deploytool feeds only an image",
                *map(str, self.inputs),
                hint=f"export it with no other input but {', '.join(COMPANIONS)}",
            )
        return images[0]

    @cached_property
    def contract(self) -> Contract | None:
        return read_contract(self.metadata, self.label)

    @cached_property
    def embedded(self) -> Contract | None:
        """Its contract, if the model takes pixels and normalises them itself."""
        contract = self.contract if self.input.dtype == "uint8" else None
        return contract if contract and contract.embedded_input and len(self.input.shape) == 4 else None

    @property
    def declares_its_input(self) -> bool:
        """Whether a free size is the model's own promise."""
        return True

    @property
    def is_channels_last(self) -> bool:
        return channels_come_last(self.input.shape)

    @property
    def takes_bare_pixels(self) -> bool:
        """Whole ones, which it normalises in a way of its own. Its tensors are given from 0 to 1."""
        channels = self.image_shape[1] if len(self.input.shape) == 4 else None
        colour = not self.input.shape or channels == 3 or isinstance(channels, str)
        return self.input.dtype == "uint8" and colour and not self.embedded

    def channels_first(self, dims: Sequence[T]) -> tuple[T, ...]:
        """From the order of its own input's axes to the one that everything else here is in."""
        return tuple(dims[axis] for axis in TO_CHANNELS_FIRST) if self.is_channels_last else tuple(dims)

    def in_own_order(self, profile: Profile) -> Profile:
        if not self.is_channels_last:
            return profile
        return Profile(**{bound: tuple(dims[axis] for axis in TO_CHANNELS_LAST) for bound, dims in profile})

    @property
    def image_shape(self) -> Shape:
        return self.channels_first(self.input.shape)

    def feed(self, tensor: NDArray[Any]) -> dict[str, NDArray[Any]]:
        """Its inputs by name, the image first, for a preprocessed tensor."""
        image = self.input
        own: NDArray[Any]
        if (contract := self.embedded) and contract.embedded_input:
            own = pixels_of(tensor, contract.preprocess, contract.embedded_input)
        else:
            own = as_bytes(tensor, PRESETS["yolo"]) if self.takes_bare_pixels else tensor
            own = own.transpose(TO_CHANNELS_LAST) if self.is_channels_last else own
        others = {
            each.name: companion(each.name, each.shape, np.array(tensor.shape), NUMPY).astype(
                each.dtype, order="C"
            )
            for each in self.inputs
            if each is not image
        }
        return {image.name: own.astype(image.dtype, order="C", copy=False), **others}

    @property
    def fixed_batch(self) -> int | None:
        return self.input.shape[0] if self.input.shape and isinstance(self.input.shape[0], int) else None

    def values_per_image(self, dims: Sequence[int]) -> int:
        """Returns the size of the largest tensor that it is known to need for an image of such a batch."""
        return math.prod(dims[1:])

    @abstractmethod
    def run(self, tensor: NDArray[Any]) -> Outputs:
        """One call of the model. The tensor is converted to the type that the model takes."""

    def assume(self, batch: int | None, channels: int | None) -> None:  # noqa: B027
        """Takes the user's word for these sizes, if the model does not declare its own."""

    def makers_postprocessing(self, raw: NDArray[Any], head: Head, spec: Suppression) -> Detections | None:
        """The boxes in one image's table by the maker's own code, if the model brings any."""
        return None
