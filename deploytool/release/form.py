"""The form that an exported file is to take, and what its consumers may trip over."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from deploytool.boxes.companions import COMPANIONS
from deploytool.spec.contract import Contract
from deploytool.spec.preprocess import PRESETS, ChannelOrder
from deploytool.spec.targets import Target
from deploytool.spec.tensors import OutputForm, Precision, TensorInfo


@dataclass(frozen=True)
class Form:
    """What the user asked of the file. None is the default, or what the model had before."""

    target: Target | None
    precision: Precision | None
    outputs: OutputForm | None
    embed_preprocess: ChannelOrder | Literal[False] | None
    triton_config: Path | None


def doubts_of_consumers(contract: Contract, inputs: Sequence[TensorInfo]) -> Iterator[str]:
    if contract.outputs == "flat":
        yield from (
            f"--outputs flat has no columns for the {name.replace('_', ' ')}" for name in contract.head.extras
        )
    own, theirs = ((each.channels, each.mean, each.std) for each in (contract.preprocess, PRESETS["yolo"]))
    if contract.outputs == "packed" and (own != theirs or contract.embedded_input or len(inputs) > 1):
        yield "Ultralytics' YOLO() feeds one tensor of RGB / 255, which is not what this model takes"
    yield from (f"it also takes {each}" for each in inputs if each.name in COMPANIONS)
