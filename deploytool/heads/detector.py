"""Running a surveyed model on images, whatever its batch size and whichever form its outputs take."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deploytool.boxes.arrays import NUMPY
from deploytool.boxes.decode import decode_above, rows_above
from deploytool.boxes.detections import Anchors
from deploytool.boxes.geometry import Floats, Indices
from deploytool.boxes.outputs import CAP_OUTPUTS, FinalBoxes, Outputs
from deploytool.boxes.table import joined
from deploytool.errors import InputError
from deploytool.heads.survey import Survey, final_boxes, unknown_layout
from deploytool.runtimes.model import LARGE_VALUES, Model
from deploytool.spec.head import Head, Size
from deploytool.spec.suppression import Cap

FREE_BATCH = 4  # more than one, so that a model that only serves the first image shows it


@dataclass(frozen=True, eq=False)
class RawHead:
    """One image's part of a raw output."""

    tensor: NDArray[Any]  # its table
    head: Head
    size: Size
    prototypes: Floats | None = None

    def above(self, floor: float) -> Anchors:
        return decode_above(self.tensor, self.head, floor, self.size)

    def rows_above(self, floor: float) -> Indices:
        """Where in the table those anchors are."""
        return rows_above(self.tensor, self.head, floor)


def not_for_images(model: Model) -> InputError:
    return InputError(
        f"cannot feed images to '{model.label}', whose input is {model.input}",
        hint="a model that takes [B,3,H,W] or [B,H,W,3], as floats or uint8",
    )


def _is_unbatched(survey: Survey) -> bool:
    if survey.reading:
        return not survey.reading.head.is_batched
    shapes = [tensor.shape for tensor in survey.probed.values()]
    return len(shapes[0]) < 3 and shapes[0][1:] in ((4,), (6,))


def _is_large(survey: Survey) -> bool:
    """Whether one image takes so much memory that a batch is not worth it."""
    dims = survey.shape.dims
    returned = (tensor.size // dims[0] for tensor in survey.probed.values())
    return max([survey.model.values_per_image(dims), *returned]) > LARGE_VALUES


class Detector:
    def __init__(self, survey: Survey) -> None:
        if survey.refusal:
            raise survey.refusal
        self.survey, self.model = survey, survey.model
        if survey.shape.size is None:
            raise not_for_images(self.model)
        self.size = survey.shape.size
        self.unbatched, self.is_large = _is_unbatched(survey), _is_large(survey)
        usual = min(
            1 if self.unbatched or self.is_large else FREE_BATCH,
            self.model.profile.max[0] if self.model.profile else FREE_BATCH,
        )
        self.batch_size = self.model.fixed_batch or survey.shape.given_batch or usual

    def run(self, images: Floats, batch_size: int | None = None) -> list[RawHead | FinalBoxes]:
        results: list[RawHead | FinalBoxes] = []
        step = batch_size or self.batch_size
        for start in range(0, len(images), step):
            batch = images[start : start + step]
            count = len(batch)
            if count < (self.model.fixed_batch or 0):
                batch = np.resize(batch, (self.batch_size, *batch.shape[1:]))
            results += self._run_batch(batch)[:count]
        return results

    def _raw(self, outputs: Outputs, head: Head, size: Size) -> list[RawHead]:
        tables = joined(outputs, head, NUMPY)
        prototypes = (
            outputs[head.prototypes].astype(np.float32, copy=False)
            if head.prototypes
            else [None] * len(tables)
        )
        return [RawHead(table, head, size, own) for table, own in zip(tables, prototypes, strict=False)]

    def _run_batch(self, batch: Floats) -> list[RawHead | FinalBoxes]:
        outputs, reading = dict(self.model.run(batch)), self.survey.reading
        at_caps = {cap: outputs.pop(name) for cap, name in CAP_OUTPUTS.items() if name in outputs}
        results: Sequence[RawHead | FinalBoxes] | None = (
            self._raw(outputs, reading.head, (batch.shape[2], batch.shape[3]))
            if reading
            else final_boxes(self.model, outputs, len(batch))
        )
        if results is None:
            raise unknown_layout(self.model, outputs)
        if len(results) != len(batch):
            raise InputError(
                f"'{self.model.label}' declares a batch of {self.model.input.shape[0]}, "
                f"but gave {len(results)} results for {len(batch)} images",
                hint="export it again with a fixed batch size",
            )
        return [_with_counts(result, at_caps, image) for image, result in enumerate(results)]


def _with_counts(
    result: RawHead | FinalBoxes, scores: Mapping[Cap, Floats], image: int
) -> RawHead | FinalBoxes:
    if isinstance(result, RawHead):
        return result
    return replace(
        result, rows_at_caps={cap: int(np.count_nonzero(scores[cap][image] > 0)) for cap in scores}
    )
