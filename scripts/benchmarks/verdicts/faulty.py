"""Wrong passes: planted faults that the gate misses or misnames, and the smallest that it catches."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx

import deploytool
from benchmarks.rounding import rounded_to_half
from benchmarks.verdicts.detectors import Trained
from benchmarks.verdicts.honest import listed
from deploytool.data.batches import stream
from deploytool.data.images import find_images
from deploytool.parity.results import Comparison
from deploytool.runtimes.ort import OnnxModel
from deploytool.spec.contract import Contract
from deploytool.spec.suppression import Suppression
from deploytool.spec.tensors import Precision
from tests import faults

PHOTOS = 60
PRECISIONS: tuple[Precision, ...] = ("fp32", "fp16")
BATCH = 5
# For each quantity, a fault of a given size and the sizes to try, in rising order.
LADDERS: dict[str, tuple[Callable[[float], Any], tuple[float, ...]]] = {
    "shift, px": (
        lambda px: faults.valid_rows("boxes", lambda boxes: boxes + px),
        (0.02, 0.05, 0.1, 0.2, 0.3, 0.5, 1),
    ),
    "score, %": (
        lambda percent: faults.valid_rows("scores", lambda scores: scores * (1 - percent / 100)),
        (0.05, 0.1, 0.2, 0.3, 0.5, 1, 2),
    ),
    "conf up": (lambda step: faults.planted(conf=0.25 + step), (0.001, 0.003, 0.01, 0.02, 0.03, 0.05, 0.1)),
    "conf down": (lambda step: faults.planted(conf=0.25 - step), (0.001, 0.003, 0.01, 0.02, 0.03, 0.05, 0.1)),
    "IoU up": (lambda step: faults.planted(iou=0.45 + step), (0.003, 0.01, 0.02, 0.03, 0.05, 0.1, 0.2)),
    "IoU down": (lambda step: faults.planted(iou=0.45 - step), (0.003, 0.01, 0.02, 0.03, 0.05, 0.1, 0.2)),
}


@dataclass(frozen=True)
class _Setup:
    detector: Trained
    raw: Path
    contract: Contract
    network: onnx.ModelProto
    precision: Precision
    images: Path

    def write(self, fault: Any, spec: Suppression, name: str = "faulty") -> Path:
        return Path(
            faults.write(fault, self.network, self.contract, spec, self.raw.with_name(f"{name}.onnx"))
        )

    def verify(self, candidate: Path, reference: Path | None = None) -> Comparison:
        verdict = deploytool.verify(
            reference or self.raw, candidate, self.images, precision=self.precision, **self.detector.options
        )
        return verdict.comparisons[0]


def _setups(detector: Trained, data: Path, folder: Path) -> Iterator[_Setup]:
    raw, contract = detector.prepare(data, folder)
    images = listed(sorted((data / "coco").glob("*.jpg"))[-PHOTOS:], folder / "photos.txt")
    for precision in PRECISIONS:
        network = rounded_to_half(onnx.load(raw)) if precision == "fp16" else onnx.load(raw)
        yield _Setup(detector, raw, contract, network, precision, images)


def run_faults(detector: Trained, data: Path, folder: Path) -> Iterator[dict[str, Any]]:
    """Yields a record for each fault and precision."""
    for setup in _setups(detector, data, folder):
        for name, (spec, fault, causes, _) in faults.FAULTS.items():
            candidate = setup.write(fault, spec)
            comparison = setup.verify(candidate)
            yield {
                "fault": name,
                "precision": setup.precision,
                "caught": not comparison.passed,
                "harmless": comparison.passed and _gives_the_honest_boxes(setup, candidate, spec),
                "expected": causes.split()[0],
                "causes": [cause.code for cause in comparison.diagnosis],
                "findings": [finding.code for finding in comparison.findings],
            }


def run_ladders(detector: Trained, data: Path, folder: Path) -> Iterator[dict[str, Any]]:
    """Yields the smallest fault of each kind that the boxes alone show, with no graph to read or cut."""
    reference = None
    for setup in _setups(detector, data, folder):
        reference = (
            reference
            or deploytool.record(setup.raw, setup.images, folder / "raw.rec", **detector.options).path
        )
        for quantity, (fault, sizes) in LADDERS.items():
            caught = partial(_is_caught, setup, reference, fault)
            smallest = bisect_left(sizes, True, key=caught)
            size = sizes[smallest] if smallest < len(sizes) else None
            yield {"quantity": quantity, "precision": setup.precision, "smallest": size}


def _is_caught(setup: _Setup, reference: Path, fault: Callable[[float], Any], size: float) -> bool:
    model = setup.write(fault(size), faults.HARD)
    return not setup.verify(
        faults.as_boxes_alone(model, setup.images, model.with_suffix(".rec")), reference
    ).passed


def _gives_the_honest_boxes(setup: _Setup, candidate: Path, spec: Suppression) -> bool:
    """Whether the fault changes no output on any photo, as a batch fault does not in a batch of 1."""
    honest, faulty = map(OnnxModel.load, (setup.write(faults.planted(), spec, "honest"), candidate))
    size, preprocess = setup.contract.input_size, setup.contract.preprocess
    assert size
    for batch in stream(find_images(setup.images), size, preprocess, honest.fixed_batch or BATCH, None):
        expected, actual = honest.run(batch.tensor), faulty.run(batch.tensor)
        if not all(np.array_equal(expected[name], actual[name]) for name in expected):
            return False
    return True
