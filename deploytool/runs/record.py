"""`record`: a run, saved so that `verify` can use it later or on another machine."""

import os
import zipfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from typing_extensions import Unpack

from deploytool.boxes.detections import Detections
from deploytool.boxes.geometry import Floats, Indices
from deploytool.boxes.outputs import FinalBoxes, sampled
from deploytool.data.batches import Batch, stream
from deploytool.data.images import find_images
from deploytool.data.names import names_files
from deploytool.drafts import Drafts
from deploytool.errors import InputError, storable
from deploytool.files import PathLike, refuse_model_name, refuse_to_overwrite, sha256
from deploytool.heads.settings import settle
from deploytool.ownership import require_replaceable
from deploytool.progress import Progress
from deploytool.runs.built_in import settings_of_final
from deploytool.runs.manifest import MANIFEST, ROW, Manifest, Stored, StoredImage
from deploytool.runs.opening import open_subjects
from deploytool.runs.probe_images import BusiestImages, probed_corner
from deploytool.runs.recording import is_recording
from deploytool.runs.subject import Crash, Facts, Output, Subject
from deploytool.spec.options import Options, PixelRange, parse_options
from deploytool.spec.preprocess import Preprocess
from deploytool.spec.suppression import Suppression
from deploytool.spec.tensors import PROTOTYPES

FLOOR_SHARE = 0.2  # of --conf: room for rounding, and for telling that a candidate's threshold is lower


@dataclass(frozen=True)
class Recorded:
    path: Path
    file_bytes: int
    model: Facts
    images: int
    crashes: int
    preprocess: Preprocess
    preprocess_origin: str
    lowest_conf: float | None  # that a raw head can be judged at


def record(
    model: PathLike,
    images: PathLike,
    output: PathLike,
    *,
    allow_emulated: bool = False,
    progress: Progress | None = None,
    **options: Unpack[Options],
) -> Recorded:
    """Runs the model on the images and on the probes of `verify`, and saves what it gave."""
    request, path = parse_options(options), Path(output)
    files = find_images(images, request.pixel_range)
    if is_recording(Path(model)):
        raise InputError(f"'{model}' is a recording already", hint="the model itself")
    (subject,) = open_subjects([model], request, files, allow_emulated, "record")
    refuse_to_overwrite(
        [path], [*subject.files, Path(images), *(file.path for file in files), *names_files(request.names)]
    )
    refuse_model_name(path)
    require_replaceable(path, "a recording", is_recording)
    facts = subject.facts
    # Final boxes are kept as they are, since `verify` is to judge what the model itself returns.
    settings = (
        settle(request, facts, facts.head, facts.contract, [("graph", facts.in_graph)])
        if facts.head
        else settings_of_final(subject, request, may_narrow=False)
    )
    preprocess = settings.preprocess
    subject.count_rows_at_caps()

    with Drafts() as drafts, drafts.open(path) as file, zipfile.ZipFile(file, "w") as archive:
        writer = _Writer(archive, subject, settings.suppression)
        for batch in stream(files, facts.input_size, preprocess, facts.batch_size, progress, hashed=True):
            writer.add(batch)
        manifest = writer.manifest(preprocess, request.pixel_range, path)
        # Earlier releases take no key that they do not know.
        unused = set() if manifest.pixel_range else {"pixel_range"}
        writer.write(MANIFEST, manifest.model_dump_json(exclude=unused).encode())
    return Recorded(
        path=path,
        file_bytes=path.stat().st_size,
        model=facts,
        images=len(files),
        crashes=sum(image.output.table is None for image in manifest.images),
        preprocess=preprocess,
        preprocess_origin=settings.origins["preprocess"],
        lowest_conf=2 * manifest.score_floor if facts.head else None,
    )


class _Writer:
    def __init__(self, archive: zipfile.ZipFile, subject: Subject, spec: Suppression) -> None:
        self._archive, self._subject, self._spec = archive, subject, spec
        self._floor = float(f"{spec.conf * FLOOR_SHARE:.6g}")
        self._images: list[StoredImage] = []
        self._busiest = BusiestImages(subject.probed_batch)
        self._busiest_output: Output | None = None

    def add(self, batch: Batch) -> None:
        for index, output in enumerate(self._subject.run(batch)):
            stored, rows = self._store(output)
            file, picture = batch.files[index], batch.placements[index].picture
            self._images.append(
                StoredImage(
                    name=storable(file.name),
                    file_sha256=sha256([file.path]),
                    tensor_sha256=batch.digests[index],
                    picture=picture,
                    output=stored,
                )
            )
            if self._busiest.add(batch.only(index), rows):
                self._busiest_output = output

    def manifest(self, preprocess: Preprocess, pixel_range: PixelRange | None, path: Path) -> Manifest:
        subject, output = self._subject, self._busiest_output
        assert output is not None
        objections = () if isinstance(output, FinalBoxes | Crash) else subject.objections(output)
        corner = probed_corner(output, subject.facts.input_size)
        self._busiest_output = output = None  # the probes need the room
        positions = [
            (position, self._store(placed)[0], self._store(baseline)[0])
            for position, placed, baseline in subject.at_each_position(self._busiest)
        ]
        image = self._busiest[0]
        sizes = subject.at_other_sizes(image, corner)
        folder = path.resolve().parent
        return Manifest(
            model=subject.facts.model_copy(update={"label": storable(subject.facts.label)}),
            source_files={
                storable(Path(os.path.relpath(file.absolute(), folder)).as_posix()): sha256([file])
                for file in subject.files
                if file.absolute().drive == folder.drive
            },
            preprocess=preprocess,
            pixel_range=pixel_range,
            score_floor=self._floor,
            makers_suppression=self._spec if any(each.output.makers_table for each in self._images) else None,
            objections=tuple(map(storable, objections)),
            images=tuple(self._images),
            blank=self._store(subject.on_blank(preprocess))[0],
            probed_tensor=image.digests[0],
            positions={position: placed for position, placed, _ in positions},
            baselines={position: baseline for position, _, baseline in positions},
            sizes=tuple((size, self._store(resized)[0]) for size, resized in sizes.items()),
            paths={name: self._store(each)[0] for name, each in subject.on_each_path(image).items()},
        )

    def write(self, name: str, content: bytes) -> str:
        # With no date, so that the same run gives the same bytes.
        self._archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
        return name

    def _store(self, output: Output) -> tuple[Stored, int]:
        if isinstance(output, Crash):
            return Stored(crash=storable(output.message)), 0
        if isinstance(output, FinalBoxes):
            stored = self._with_arrays(output.detections, output.prototypes)
            known = {
                "capacity": output.capacity,
                "defects": output.layout_defects,
                "rows_at_caps": dict(output.rows_at_caps),
            }
            return stored.model_copy(update=known), len(output.detections)
        anchors = output.above(self._floor)
        above = anchors.scores > self._floor
        # One score that is not finite keeps its anchor from having a best class.
        anchor, kind = np.nonzero((above | ~np.isfinite(anchors.scores)) & above.any(1, keepdims=True))
        stored = self._with_arrays(anchors.offered(anchor, kind), output.prototypes, anchor)
        makers = self._subject.makers_boxes(output, self._spec)
        return stored.model_copy(
            update={"makers_table": None if makers is None else self._table(makers)}
        ), len(anchor)

    def _with_arrays(self, rows: Detections, prototypes: Floats | None, anchor: Indices | int = 0) -> Stored:
        table, sample = self._table(rows, anchor), None if prototypes is None else sampled(prototypes)
        if sample is not None:
            self.write(f"{table}.{PROTOTYPES}", sample.astype("<f4").tobytes())
        shapes = {name: values.shape[1:] for name, values in rows.extras.items()}
        return Stored(table=table, extras=shapes, prototypes=None if sample is None else sample.shape)

    def _table(self, detections: Detections, anchor: Indices | int = 0) -> str:
        rows = np.zeros(len(detections), ROW)
        rows["anchor"], rows["class"] = anchor, np.clip(detections.classes, -1, 2**31 - 1)
        rows["score"], rows["xyxy"] = detections.scores, detections.boxes_xyxy
        table = self.write(f"{len(self._archive.filelist)}.bin", rows.tobytes())
        for name, values in detections.extras.items():
            self.write(f"{table}.{name}", values.astype("<f4").tobytes())
        return table
