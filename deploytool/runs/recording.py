"""A model that was recorded."""

import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from deploytool.boxes.detections import Anchors, Detections
from deploytool.boxes.geometry import Floats, Indices
from deploytool.boxes.outputs import FinalBoxes
from deploytool.data.batches import Batch
from deploytool.data.images import ImageFile
from deploytool.data.preprocess import place
from deploytool.errors import InputError, from_storable, gist
from deploytool.files import sha256
from deploytool.runs.manifest import MANIFEST, ROW, Manifest, Stored
from deploytool.runs.subject import BatchOutputs, Crash, HeadOutput, Output, Placed, Subject
from deploytool.spec.contract import read_versioned
from deploytool.spec.head import Size
from deploytool.spec.preprocess import Preprocess
from deploytool.spec.suppression import Suppression
from deploytool.spec.tensors import PROTOTYPES, bracketed

RECORD_AGAIN = "deploytool record again"
LARGEST_MEMBER_BYTES = 2**28
MOST_SCORES = 2**28


@dataclass(frozen=True, eq=False)
class StoredHead:
    rows: Detections
    anchor: Indices  # of each row
    classes: int
    makers: Detections | None
    prototypes: Floats | None

    def above(self, floor: float) -> Anchors:
        wanted = np.isin(self.anchor, self.anchor[self.rows.scores > np.float32(floor)])
        rows = self.rows[wanted]
        _, first, anchor = np.unique(self.anchor[wanted], return_index=True, return_inverse=True)
        scores = np.zeros((len(first), self.classes), np.float32)
        scores[anchor, rows.classes] = rows.scores
        return Anchors(rows.boxes_xyxy[first], scores, rows[first].extras)


def is_recording(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return MANIFEST in archive.namelist()
    except (zipfile.BadZipFile, OSError):
        return False


class Recording(Subject):
    def __init__(self, path: Path) -> None:
        self.label, self.files, self._archive = str(path), (path,), zipfile.ZipFile(path)
        self.manifest = manifest = read_versioned(
            Manifest, self._read(MANIFEST), self.label, RECORD_AGAIN, "recording"
        )
        self.facts, self.preprocess = manifest.model, manifest.preprocess
        self.probed_tensor = manifest.probed_tensor
        self._by_tensor = {image.tensor_sha256: image for image in manifest.images}
        if self.probed_tensor not in self._by_tensor:
            raise self._damaged("it lacks the image that it probed")

    def require_current_model(self) -> None:
        """On another machine the model is absent, and cannot be checked."""
        self.is_current = bool(self.manifest.source_files)
        for name, digest in self.manifest.source_files.items():
            file = self.files[0].resolve().parent / from_storable(name)
            self.is_current &= file.is_file()
            if file.is_file() and sha256([file]) != digest:
                raise InputError(f"'{self.label}' is stale: '{name}' has changed since", hint=RECORD_AGAIN)

    def require_images(self, names_and_hashes: Sequence[tuple[str, str]]) -> None:
        recorded = [(image.name, image.file_sha256) for image in self.manifest.images]
        for own, other, fault in (
            (names_and_hashes, recorded, "is new or has changed"),
            (recorded, names_and_hashes, "was recorded, and is not among the images"),
        ):
            surplus = Counter(digest for _, digest in own) - Counter(digest for _, digest in other)
            if name := next((name for name, digest in own if digest in surplus), None):
                raise InputError(
                    f"'{self.label}' is stale: '{name}' {fault}", hint=f"the same images, or {RECORD_AGAIN}"
                )

    def require_threshold(self, conf: float) -> None:
        floor = self.manifest.score_floor
        if self.facts.head and conf < 2 * floor:
            raise InputError(
                f"'{self.label}' keeps scores above {floor:g}, which is too few for --conf {conf}",
                hint=f"{RECORD_AGAIN}, with --conf {conf}",
            )

    def batches(self) -> Iterator[Batch]:
        """The recorded images, without their pixels."""
        height, width = self.facts.input_size
        for image in self.manifest.images:
            placement = place(image.picture, (width, height), self.manifest.preprocess)
            yield Batch(
                [ImageFile(Path(), image.name)],
                [placement],
                np.empty((1, 0), np.float32),
                self.manifest.preprocess,
                [image.tensor_sha256],
            )

    def run(self, batch: Batch) -> Sequence[Output]:
        for file, digest in zip(batch.files, batch.digests, strict=True):
            if digest not in self._by_tensor and file.pixel_range != self.manifest.pixel_range:
                stated = self.manifest.pixel_range
                option = "--pixel-range {:g},{:g}".format(*stated) if stated else "no --pixel-range"
                raise InputError(
                    f"'{self.label}' was recorded with {option}, so '{file.name}' gave another tensor",
                    hint=f"{option}, or {RECORD_AGAIN}",
                )
            if digest not in self._by_tensor:
                raise InputError(
                    f"'{file.name}' gave another tensor when '{self.label}' was recorded",
                    "OpenCV decodes or resizes it differently on the two machines",
                    hint="one version of OpenCV on both, or PNG images that already have the input's size",
                )
        return [self._output(self._by_tensor[digest].output) for digest in batch.digests]

    def on_blank(self, preprocess: Preprocess) -> Output:
        return self._output(self.manifest.blank)

    def at_each_position(self, images: Sequence[Batch]) -> BatchOutputs:
        manifest = self.manifest
        probed = manifest.positions.get("alone", self._by_tensor[manifest.probed_tensor].output)
        return [
            (position, self._output(stored), self._output(manifest.baselines.get(position, probed)))
            for position, stored in manifest.positions.items()
        ]

    def at_other_sizes(self, image: Batch, corner: Sequence[float]) -> Mapping[Size, Output]:
        return {size: self._output(stored) for size, stored in self.manifest.sizes}

    def on_each_path(self, image: Batch) -> Placed:
        return {name: self._output(stored) for name, stored in self.manifest.paths.items()}

    def makers_boxes(self, output: HeadOutput, spec: Suppression) -> Detections | None:
        assert isinstance(output, StoredHead)
        recorded = self.manifest.makers_suppression
        if recorded is None:
            return None
        offered = np.count_nonzero(output.rows.scores > spec.conf)
        if all(offered <= cap for cap in (spec.max_candidates, recorded.max_candidates) if cap):
            spec = spec.model_copy(update={"max_candidates": recorded.max_candidates})
        return output.makers if spec == recorded else None

    def objections(self, output: HeadOutput) -> Sequence[str]:
        return self.manifest.objections

    def _output(self, stored: Stored) -> Output:
        if stored.table is None:
            return Crash(stored.crash or "")
        rows, anchor = self._table(stored.table, stored)
        prototypes = (
            self._array(f"{stored.table}.{PROTOTYPES}", stored.prototypes) if stored.prototypes else None
        )
        if self.facts.head is None:
            return FinalBoxes(rows, stored.capacity, stored.defects, prototypes, stored.rows_at_caps)
        classes = self.facts.head.classes
        too_large = (np.count_nonzero(np.diff(anchor)) + 1) * classes > MOST_SCORES
        if too_large or not ((rows.classes >= 0) & (rows.classes < classes)).all():
            raise self._damaged(f"'{stored.table}' does not fit a head of {classes} classes")
        makers = self._table(stored.makers_table, stored)[0] if stored.makers_table else None
        return StoredHead(rows, anchor, classes, makers, prototypes)

    def _table(self, name: str, stored: Stored) -> tuple[Detections, Indices]:
        content = self._read(name)
        if len(content) % ROW.itemsize:
            raise self._damaged(f"'{name}' ends within a row")
        rows = np.frombuffer(content, ROW)
        boxes, scores = rows["xyxy"].astype(np.float32), rows["score"].astype(np.float32)
        extras = {
            extra: self._array(f"{name}.{extra}", (len(rows), *shape))
            for extra, shape in stored.extras.items()
        }
        return Detections(boxes, scores, rows["class"].astype(np.intp), extras), rows["anchor"].astype(
            np.intp
        )

    def _array(self, name: str, shape: tuple[int, ...]) -> Floats:
        try:
            return np.frombuffer(self._read(name), "<f4").reshape(shape).astype(np.float32)
        except ValueError as error:
            raise self._damaged(f"'{name}' is not {bracketed(shape)}") from error

    def _read(self, name: str) -> bytes:
        try:
            if self._archive.getinfo(name).file_size > LARGEST_MEMBER_BYTES:
                raise self._damaged(f"'{name}' has over {LARGEST_MEMBER_BYTES} bytes")
            return self._archive.read(name)
        except (KeyError, zipfile.BadZipFile, zlib.error, OSError, EOFError, RuntimeError) as error:
            raise self._damaged(gist(error)) from error

    def _damaged(self, cause: str) -> InputError:
        return InputError(
            f"the recording '{self.label}' is damaged", cause, hint=f"copy it again, or {RECORD_AGAIN}"
        )
