"""A model that runs now."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from deploytool.audit.defects import defects
from deploytool.audit.findings import Finding
from deploytool.boxes.detections import Detections
from deploytool.boxes.geometry import Floats
from deploytool.boxes.outputs import FinalBoxes
from deploytool.data.batches import Batch, stream
from deploytool.data.pixels import as_bytes, blank_tensor
from deploytool.errors import InputError
from deploytool.files import sha256
from deploytool.graph.strip import sparse_head_in, without_postprocessing
from deploytool.heads import evidence
from deploytool.heads.asked import Asked
from deploytool.heads.detector import FREE_BATCH, Detector, RawHead
from deploytool.heads.fitting import Fit
from deploytool.heads.locality import MISPLACED
from deploytool.heads.probe import half_size, other_sizes
from deploytool.heads.recognise import Reading
from deploytool.heads.survey import NmsState, Survey, caps_of, survey
from deploytool.runs.probe_images import cut_to_size, distinct_tensors
from deploytool.runs.subject import BatchOutputs, Crash, Facts, HeadOutput, Output, Placed, Subject
from deploytool.runtimes.counting import with_cap_outputs
from deploytool.runtimes.model import Model
from deploytool.runtimes.ort import OnnxModel
from deploytool.runtimes.sources import factory_in
from deploytool.runtimes.steered import Steered
from deploytool.spec.head import Head, Size
from deploytool.spec.preprocess import Preprocess
from deploytool.spec.suppression import Suppression

LARGEST_PROBED_BATCH = 32


class Live(Subject):
    def __init__(self, surveyed: Survey) -> None:
        self.survey, reading = surveyed.without_head_values(), surveyed.reading
        self._detector = detector = Detector(self.survey)
        self._model = model = surveyed.model
        caps = {} if reading else caps_of(surveyed)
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
            in_graph={**surveyed.nms.settings, **{name: caps[name] for name in caps.keys() & {"max_det"}}},
            caps={name: cap for name, cap in caps.items() if name != "max_det"},
            input_size=detector.size,
            batch_size=detector.batch_size,
            anchors=Fit(reading.head, surveyed.probed, detector.size).anchors
            if reading and surveyed.probed
            else None,
        )
        self.probed_batch = self._largest_batch()

    def run(self, batch: Batch) -> Sequence[Output]:
        return self._run(batch.tensor, batch.preprocess)

    def on_blank(self, preprocess: Preprocess) -> Output:
        return self._run(blank_tensor(self.facts.input_size, preprocess)[None], preprocess)[0]

    def at_each_position(self, images: Sequence[Batch]) -> BatchOutputs:
        """Yields as it goes, so that the raw heads of only one run are kept."""
        if (size := self.probed_batch) == 1:
            return
        preprocess = images[0].preprocess
        batch, together = self._smaller_batch(images) or self._full_batch(images, preprocess)
        # An image is never alone in a fixed batch, so there it is moved to another place.
        moved = self._run(np.roll(batch, 1, 0), preprocess, size) if self._model.fixed_batch else None

        def elsewhere(place: int) -> Output:
            return moved[(place + 1) % size] if moved else self._run(batch[place, None], preprocess)[0]

        for place in range(size):
            yield f"at position {place + 1} of {size}", together[place], elsewhere(place)
        del together
        batch = np.stack([blank_tensor(self.facts.input_size, preprocess), images[0].tensor[0]])
        baseline = moved[1] if moved else self._run(batch[1:], preprocess)[0]
        yield "after a blank image", self._run_together(batch, preprocess)[1], baseline

    def at_other_sizes(self, image: Batch, corner: Sequence[float]) -> Mapping[Size, Output]:
        return {size: self.at_size(image, corner, size) for size in self._other_sizes()}

    def at_size(self, image: Batch, corner: Sequence[float], size: Size) -> Output:
        return self._run(cut_to_size(image, corner, size), image.preprocess)[0]

    def cut_to(self, network: Model, head: Head) -> "Live":
        """Returns the runner of this model's first part, which ends in that raw head."""
        reading = Reading(head.output_names[0], head, ())
        return Live(Survey(network, self.survey.shape, {}, NmsState("missing", ()), reading))

    def on_each_path(self, image: Batch) -> Placed:
        model = self._model
        if (
            not isinstance(model, OnnxModel)
            or model.runtime != "onnxruntime"
            or sparse_head_in(model.proto) is None
        ):
            return {}
        steered = Steered(model.label, model.proto)
        detector, outputs = Detector(replace(self.survey, model=steered)), {}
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

    def count_rows_at_caps(self) -> None:
        model, contract = self._model, self.facts.contract
        if contract and isinstance(model, OnnxModel) and model.runtime == "onnxruntime":
            spec = contract.suppression_as_run
            if spec.max_candidates or spec.merge_iou is not None:
                self._detector = Detector(replace(self.survey, model=with_cap_outputs(model)))

    def defects(self) -> Sequence[Finding]:
        # What goes wrong only in a free batch is for the batch probe to show.
        return defects(self._model, self._model.fixed_batch or 1)

    def network(self) -> Subject | None:
        model = self._model
        contract = model.contract
        if not (contract and isinstance(model, OnnxModel) and model.runtime == "onnxruntime"):
            return None
        if (proto := without_postprocessing(model.proto, contract.head)) is None:
            return None
        try:
            return Live(survey(OnnxModel(model.label, proto), self.survey.shape, Asked((contract.head,))))
        except InputError:
            return None

    def _run(self, tensor: Floats, preprocess: Preprocess, batch_size: int | None = None) -> Sequence[Output]:
        return _outputs_or_crashes(self._detector, tensor, preprocess, batch_size)

    def _full_batch(self, images: Sequence[Batch], preprocess: Preprocess) -> tuple[Floats, Sequence[Output]]:
        batch = distinct_tensors(images, self.probed_batch)
        return batch, self._run_together(batch, preprocess)

    def _smaller_batch(self, images: Sequence[Batch]) -> tuple[Floats, Sequence[Output]] | None:
        """Runs large images at half their size, if that is free and each of them still has boxes."""
        model = self._model
        free = model.declares_its_input and not any(isinstance(side, int) for side in model.image_shape[2:])
        if not (self._detector.is_large and free) or model.fixed_batch or model.profile or self.facts.head:
            return None
        files, preprocess = [image.files[0] for image in images], images[0].preprocess
        smaller = list(stream(files, half_size(self.facts.input_size), preprocess, 1, None))
        batch = distinct_tensors(smaller, self.probed_batch)
        outputs = self._run(batch, preprocess, self.probed_batch)
        telling = all(isinstance(output, FinalBoxes) and len(output.detections) for output in outputs)
        return (batch, outputs) if telling else None

    def _run_together(self, batch: Floats, preprocess: Preprocess) -> Sequence[Output]:
        """Runs the images as one batch, however large they are."""
        model, large = self._model, self._detector.is_large
        if (
            large
            and isinstance(model, OnnxModel)
            and model.runtime == "onnxruntime"
            and not model.fixed_batch
        ):
            detector = Detector(replace(self.survey, model=model.image_by_image(batch.shape)))
            outputs = _outputs_or_crashes(detector, batch, preprocess, self.probed_batch)
            # Only the file's own crash is a finding.
            if not isinstance(outputs[0], Crash):
                return outputs
        return self._run(batch, preprocess, self.probed_batch)

    def _other_sizes(self) -> list[Size]:
        model, usual = self._model, self.facts.input_size
        if not model.declares_its_input:
            return []
        sizes = np.array(list(other_sizes(usual).values()))
        if model.profile:
            low, high = model.channels_first(model.profile.min), model.channels_first(model.profile.max)
            sizes = sizes.clip(low[2:], high[2:])
        free = [isinstance(side, str) for side in model.image_shape[2:] or ("height", "width")]
        possible = {(height, width) for height, width in np.where(free, sizes, usual).tolist()}
        return sorted(possible - {usual})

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
