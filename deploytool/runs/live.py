"""A model that runs now."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from deploytool.boxes.detections import Detections
from deploytool.boxes.geometry import Floats
from deploytool.data.batches import Batch
from deploytool.data.pixels import as_bytes, blank_tensor
from deploytool.errors import InputError
from deploytool.files import sha256
from deploytool.graph.strip import sparse_head_in, without_postprocessing
from deploytool.heads import evidence
from deploytool.heads.asked import Asked
from deploytool.heads.detector import FREE_BATCH, Detector, RawHead
from deploytool.heads.locality import MISPLACED
from deploytool.heads.survey import Survey, final_boxes, survey
from deploytool.runs.subject import ALONE, Crash, Facts, HeadOutput, Output, Placed, Subject
from deploytool.runtimes.model import Model
from deploytool.runtimes.ort import OnnxModel
from deploytool.runtimes.sources import factory_in
from deploytool.runtimes.steered import Steered
from deploytool.spec.preprocess import Preprocess
from deploytool.spec.suppression import Suppression

LARGEST_PROBED_BATCH = 32


class Live(Subject):
    def __init__(self, surveyed: Survey) -> None:
        self._detector = detector = Detector(surveyed)
        self._model = model = surveyed.model
        reading = surveyed.reading
        self.label, self.files = model.label, (*model.files, *model.imported)
        self.facts = Facts(
            label=model.label,
            runtime=model.runtime,
            runtime_version=model.runtime_version,
            emulated=model.emulated,
            precision=model.precision,
            identity=_identity(model),
            metadata=dict(model.metadata),
            head=reading.head if reading else None,
            objections=reading.objections if reading else (),
            has_nms=surveyed.nms.status == "present",
            one_to_one=surveyed.nms.status == "not-needed",
            in_graph=_found_in_graph(surveyed),
            input_size=detector.size,
            batch_size=detector.batch_size,
        )

    def run(self, batch: Batch) -> Sequence[Output]:
        return self._run(batch.tensor, batch.preprocess)

    def on_blank(self, preprocess: Preprocess) -> Output:
        return self._run(blank_tensor(self.facts.input_size, preprocess)[None], preprocess)[0]

    def at_each_position(self, image: Batch, preprocess: Preprocess) -> Placed:
        size = self._largest_batch()
        if size == 1:
            return {}
        beside_blank = np.stack([blank_tensor(self.facts.input_size, preprocess), image.tensor[0]])
        copies = self._run(np.repeat(image.tensor, size, axis=0), preprocess, size)
        placed = {f"at position {place + 1} of {size}": output for place, output in enumerate(copies)}
        placed["after a blank image"] = self._run(beside_blank, preprocess, size)[1]
        # A fixed batch is filled up with copies, so one image is never alone in it.
        return (
            placed if self._model.fixed_batch else {ALONE: self._run(image.tensor, preprocess)[0], **placed}
        )

    def on_each_path(self, image: Batch) -> Placed:
        model = self._model
        if (
            not isinstance(model, OnnxModel)
            or model.runtime != "onnxruntime"
            or sparse_head_in(model.proto) is None
        ):
            return {}
        steered = Steered(model.label, model.proto)
        detector, outputs = Detector(replace(self._detector.survey, model=steered)), {}
        for name, steered.sparse in (("sparse", True), ("dense", False)):
            outputs[name] = _outputs_or_crashes(detector, image.tensor, image.preprocess)[0]
        return outputs

    def makers_boxes(self, output: HeadOutput, spec: Suppression) -> Detections | None:
        assert isinstance(output, RawHead)
        return self._model.makers_postprocessing(output.tensor, output.head, spec)

    def objections(self, output: HeadOutput) -> Sequence[str]:
        assert isinstance(output, RawHead)
        order = [MISPLACED] * (MISPLACED in self.facts.objections)
        return [*evidence.objections(output.tensor[None], output.head, output.size), *order]

    def network(self) -> Subject | None:
        model = self._model
        contract = model.contract
        if not (contract and isinstance(model, OnnxModel) and model.runtime == "onnxruntime"):
            return None
        if (proto := without_postprocessing(model.proto, contract.head)) is None:
            return None
        try:
            return Live(
                survey(OnnxModel(model.label, proto), self._detector.survey.shape, Asked((contract.head,)))
            )
        except InputError:
            return None

    def _run(self, tensor: Floats, preprocess: Preprocess, batch_size: int | None = None) -> Sequence[Output]:
        return _outputs_or_crashes(self._detector, tensor, preprocess, batch_size)

    def _largest_batch(self) -> int:
        model, usual = self._model, self.facts.batch_size
        if model.fixed_batch or self._detector.unbatched:
            return usual
        # A loop that was unrolled at export serves the batch that it was traced with, and no more.
        traced = model.metadata.get("batch", "")
        beyond = max(FREE_BATCH, int(traced) if traced.isdecimal() and len(traced) < 9 else 0) + 1
        return max(usual, min(LARGEST_PROBED_BATCH, model.profile.max[0] if model.profile else beyond))


def _outputs_or_crashes(
    detector: Detector, tensor: Floats, preprocess: Preprocess, batch_size: int | None = None
) -> Sequence[Output]:
    if detector.model.takes_bare_pixels:
        tensor = np.divide(as_bytes(tensor, preprocess), 255, dtype=np.float32)
    try:
        return detector.run(tensor, batch_size)
    except InputError as error:
        return [Crash("; ".join([error.problem, *error.details]))] * len(tensor)


def _identity(model: Model) -> str:
    """One source file can hold several factories. An engine is the same with or without its contract."""
    factory = factory_in(model.label)
    return sha256(model.files[: 1 if model.engine else None]) + (f":{factory['name']}" if factory else "")


def _found_in_graph(surveyed: Survey) -> dict[str, bool | int | float | str]:
    found = dict(surveyed.nms.settings)
    outputs = surveyed.model.outputs
    images = (
        final_boxes(surveyed.model, surveyed.probed, surveyed.shape.dims[0])
        if outputs and not surveyed.reading
        else None
    )
    if images and (rows := images[0].capacity):
        # Without padding or a declared size, the rows may be just those that the probe gave.
        declared = any(rows in output.shape[1:2] for output in outputs if len(output.shape) == 3)
        if declared or len(images[0].detections) < rows:
            found["max_det"] = rows
    return found
