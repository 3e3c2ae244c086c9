"""What the commands that read images need of a model."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from pydantic import Field

from deploytool.audit.findings import Finding
from deploytool.boxes.detections import Anchors, Detections
from deploytool.boxes.geometry import Floats
from deploytool.boxes.outputs import FinalBoxes
from deploytool.data.batches import Batch
from deploytool.errors import InputError
from deploytool.runtimes.catalogue import Runtime
from deploytool.spec.contract import Contract, Side, read_contract
from deploytool.spec.frozen import Frozen
from deploytool.spec.head import Head, Size
from deploytool.spec.preprocess import Preprocess
from deploytool.spec.suppression import Suppression
from deploytool.spec.tensors import Precision


class Facts(Frozen):
    """What is known of a model before it sees an image. A recording stores these."""

    label: str
    runtime: Runtime
    runtime_version: str
    emulated: bool
    precision: Precision | None
    identity: str  # the hash of its files, and a factory's name
    metadata: dict[str, str]
    head: Head | None  # of a raw output; None if it returns final boxes
    objections: tuple[str, ...]  # why that reading of it may be wrong
    has_nms: bool
    in_graph: dict[str, bool | int | float | str]
    input_size: tuple[Side, Side]
    batch_size: int
    one_to_one: bool = False  # it is trained to need no NMS
    anchors: int | None = None  # of a raw head
    caps: dict[str, int] = Field(default_factory=dict)  # `max_per_class` and `max_candidates` in its graph

    @property
    def contract(self) -> Contract | None:
        return read_contract(self.metadata, self.label)

    def built_in(self) -> dict[str, Any]:
        """The suppression settings of its contract, or of its graph where that shows them."""
        contract = self.contract
        return {**(contract.suppression_as_run.model_dump() if contract else {}), **self.in_graph}


class HeadOutput(Protocol):
    @property
    def prototypes(self) -> Floats | None: ...
    def above(self, floor: float) -> Anchors:
        """At least the anchors that have a score above `floor`, in their order."""


@dataclass(frozen=True)
class Crash:
    message: str


Output = HeadOutput | FinalBoxes | Crash
Placed = Mapping[str, Output]  # by the way that an image took through the model
# Each place in a batch, an image's output there, and its output alone or in another place.
BatchOutputs = Iterable[tuple[str, Output, Output]]


def sound(output: Output) -> HeadOutput | FinalBoxes:
    """Where a crash is no finding, but the end."""
    if isinstance(output, Crash):
        raise InputError(output.message, hint="--input-shape with a batch and a size that the model takes")
    return output


class Subject(ABC):
    facts: Facts
    label: str  # as the user wrote it
    files: tuple[Path, ...]
    # Only a recording has settled these two.
    preprocess: Preprocess | None = None
    probed_tensor: str | None = None
    probed_batch: int = 1  # the images that `at_each_position` can use
    is_current: bool = True  # False where the files of a recorded model are not there to show it

    @abstractmethod
    def run(self, batch: Batch) -> Sequence[Output]: ...

    @abstractmethod
    def on_blank(self, preprocess: Preprocess) -> Output: ...

    @abstractmethod
    def at_each_position(self, images: Sequence[Batch]) -> BatchOutputs:
        """Runs a batch of distinct images. Returns nothing if the model takes one image at a time."""

    @abstractmethod
    def at_other_sizes(self, image: Batch, corner: Sequence[float]) -> Mapping[Size, Output]:
        """Runs `cut_to_size` of the image at other sizes, if the model declares that it takes them."""

    @abstractmethod
    def makers_boxes(self, output: HeadOutput, spec: Suppression) -> Detections | None:
        """By the post-processing that came with the model, if any did."""

    @abstractmethod
    def objections(self, output: HeadOutput) -> Sequence[str]:
        """Why the head cannot be what it is read as, going by its output for a busy image."""

    def at_size(self, image: Batch, corner: Sequence[float], size: Size) -> Output | None:
        """Runs `cut_to_size` of the image at that size. Returns None if the model cannot be run here."""
        return None

    def on_each_path(self, image: Batch) -> Placed:
        """Through the sparse and the dense branch of its head, if it has those."""
        return {}

    def require_threshold(self, conf: float) -> None:  # noqa: B027
        """Refuses one that its outputs cannot serve."""

    def count_rows_at_caps(self) -> None:  # noqa: B027
        """Makes the final boxes of later runs say how many rows passed each cap, where that can be had."""

    def defects(self) -> Sequence[Finding]:
        """What its graph shows to make its boxes wrong."""
        return ()

    def network(self) -> "Subject | None":
        """The same model without its post-processing, if that can be had."""
        return None
