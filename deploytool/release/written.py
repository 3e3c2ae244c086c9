"""What `export` says of any file that it writes."""

from dataclasses import dataclass
from pathlib import Path

from deploytool.spec.tensors import Precision, TensorInfo


@dataclass(frozen=True)
class Written:
    source: str
    path: Path
    data_file: Path | None  # for weights that one file cannot hold
    opset: int
    precision: Precision
    input: TensorInfo
    outputs: tuple[TensorInfo, ...]
