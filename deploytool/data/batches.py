"""Streaming preprocessed images, so that memory does not grow with their number."""

import hashlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import cv2
import numpy as np

from deploytool.boxes.geometry import Floats
from deploytool.data.decoding import read_bgr
from deploytool.data.images import ImageFile
from deploytool.data.pixels import write_tensor
from deploytool.data.preprocess import Placement, to_canvas
from deploytool.progress import Progress
from deploytool.spec.preprocess import Preprocess


@dataclass(frozen=True, eq=False)
class Batch:
    files: Sequence[ImageFile]
    placements: Sequence[Placement]
    tensor: Floats  # [B,3,H,W]
    preprocess: Preprocess
    digests: Sequence[str] = ()  # of each image's resized pixels, if they were asked for

    def only(self, index: int) -> "Batch":
        one = slice(index, index + 1)
        return Batch(
            self.files[one], self.placements[one], self.tensor[one], self.preprocess, self.digests[one]
        )


def without_pixels(batch: Batch) -> Batch:
    """Returns the batch with a tensor that has its size and no images, until `with_pixels` reads them."""
    return replace(batch, tensor=batch.tensor[:0].copy())


def with_pixels(batch: Batch) -> Batch:
    if batch.tensor.ndim != 4:  # a recording's images never had any
        return batch
    return replace(batch, tensor=_read(batch.files, batch.tensor.shape[2:], batch.preprocess, False).tensor)


def _read(files: Sequence[ImageFile], size: tuple[int, int], preprocess: Preprocess, hashed: bool) -> Batch:
    tensor, placements, digests = np.empty((len(files), 3, *size), np.float32), [], []
    for file, planes in zip(files, tensor, strict=True):
        canvas, placement = to_canvas(read_bgr(file.path, file.pixel_range), size, preprocess)
        write_tensor(cv2.split(canvas), preprocess, planes)
        placements.append(placement)
        digests += [hashlib.sha256(canvas.data).hexdigest()] if hashed else []
    return Batch(files, placements, tensor, preprocess, digests)


def stream(
    files: Sequence[ImageFile],
    size: tuple[int, int],
    preprocess: Preprocess,
    batch_size: int,
    progress: Progress | None,
    hashed: bool = False,
) -> Iterator[Batch]:
    """The next batch is prepared while the last one is in use."""

    def prepare(start: int) -> Batch:
        return _read(files[start : start + batch_size], size, preprocess, hashed)

    with ThreadPoolExecutor(1) as reader:
        upcoming = reader.submit(prepare, 0)
        for start in range(0, len(files), batch_size):
            batch, upcoming = upcoming.result(), reader.submit(prepare, start + batch_size)
            yield batch
            if progress:
                progress(start + len(batch.files), len(files))
