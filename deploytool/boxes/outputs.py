"""Reading the outputs of a model that returns final boxes, ours or another exporter's."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deploytool.boxes.detections import Detections
from deploytool.spec.tensors import OUTPUT_NAMES, bracketed

Outputs = Mapping[str, NDArray[Any]]


@dataclass(frozen=True)
class FinalBoxes:
    detections: Detections
    capacity: int | None = None  # rows, padding included, where the layout fixes them
    layout_defects: tuple[str, ...] = ()

    def defects(self) -> list[str]:
        return [*self.layout_defects, *self.detections.defects()]


def listing(outputs: Outputs) -> str:
    return "outputs: " + ", ".join(f"'{name}' {bracketed(tensor.shape)}" for name, tensor in outputs.items())


def read_final(outputs: Outputs) -> list[FinalBoxes] | None:
    """One entry per image, or None when the outputs are in no layout that is known to hold final boxes."""
    tensors = list(outputs.values())
    if set(OUTPUT_NAMES) <= set(outputs):
        tensors = [outputs[name] for name in OUTPUT_NAMES]
    match [tensor.shape for tensor in tensors]:
        case [(b0, 1) | (b0,), (b1, k1, 4), (b2, k2), (b3, k3)] if b0 == b1 == b2 == b3 and k1 == k2 == k3:
            return [_counted(*image) for image in zip(*tensors, strict=True)]
        case [(_, _, 6)] if _whole(tensors[0][..., 5]):
            return [_packed(table) for table in tensors[0]]
        case [(_, 6)] if _whole(tensors[0][:, 5]):
            table = tensors[0]
            return [FinalBoxes(_detections(table[:, :4], table[:, 4], table[:, 5]))]
        case [(m0, 4), (m1,), (m2,)] if m0 == m1 == m2:
            # torchvision's models differ in whether labels or scores come first.
            scores, classes = sorted(tensors[1:], key=lambda tensor: tensor.dtype.kind != "f")
            if scores.dtype.kind == "f" and classes.dtype.kind == "i":
                return [FinalBoxes(_detections(tensors[0], scores, classes))]
    return None


def _counted(count: NDArray[Any], *columns: NDArray[Any]) -> FinalBoxes:
    padded = _detections(*columns)
    valid = int(count.item()) if 0 <= count.item() <= len(padded) else 0
    checks = {
        "a num_dets that is not a number of rows": valid == count.item(),
        "padding that is not zero": not any(column[valid:].any() for column in columns),
        "scores that are not in falling order": not (np.diff(padded.scores[:valid]) > 0).any(),
    }
    return FinalBoxes(padded[:valid], len(padded), tuple(name for name, sound in checks.items() if not sound))


def _packed(table: NDArray[Any]) -> FinalBoxes:
    rows = table[table[:, 4] != 0]
    return FinalBoxes(_detections(rows[:, :4], rows[:, 4], rows[:, 5]), len(table))


def _whole(values: NDArray[Any]) -> bool:
    return bool((np.isfinite(values) & (values == values.round())).all())


def _detections(boxes: NDArray[Any], scores: NDArray[Any], classes: NDArray[Any]) -> Detections:
    return Detections(boxes.astype(np.float32), scores.astype(np.float32), classes.astype(np.intp))
