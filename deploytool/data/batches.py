"""Streaming preprocessed images, so that memory does not grow with their number."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from deploytool.boxes.geometry import Floats
from deploytool.data.images import ImageFile, read_bgr
from deploytool.data.preprocess import Placement, to_tensor
from deploytool.spec.preprocess import Preprocess

Progress = Callable[[int, int], None]  # images done, images in all


@dataclass(frozen=True, eq=False)
class Batch:
    files: Sequence[ImageFile]
    placements: Sequence[Placement]
    tensor: Floats  # [B,3,H,W]


def stream(
    files: Sequence[ImageFile],
    size: tuple[int, int],
    preprocess: Preprocess,
    batch_size: int,
    progress: Progress | None,
) -> Iterator[Batch]:
    for start in range(0, len(files), batch_size):
        chunk = files[start : start + batch_size]
        tensors, placements = zip(
            *(to_tensor(read_bgr(file.path), size, preprocess) for file in chunk), strict=True
        )
        yield Batch(chunk, placements, np.stack(tensors))
        if progress:
            progress(start + len(chunk), len(files))
