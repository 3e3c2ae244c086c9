"""The inputs of the batch and size probes, which are made from the images with the most boxes."""

from collections.abc import Sequence

import numpy as np

from deploytool.boxes.geometry import Floats
from deploytool.boxes.outputs import FinalBoxes
from deploytool.data.batches import Batch, with_pixels, without_pixels
from deploytool.data.pixels import blank_tensor
from deploytool.runs.subject import Output
from deploytool.spec.head import Size

MARGIN_PX = 16


class BusiestImages(Sequence[Batch]):
    """Up to `count` images that have boxes, or else the first. Among equals, the earlier comes first.

    It keeps no pixels, but reads an image again when it is asked for.
    """

    def __init__(self, count: int) -> None:
        self._count = count
        self._kept: list[tuple[int, Batch]] = []

    def add(self, image: Batch, boxes: int) -> bool:
        """Returns whether it is the busiest so far."""
        rank = sum(most >= boxes for most, _ in self._kept)
        if rank < self._count:
            self._kept.insert(rank, (boxes, without_pixels(image)))
            del self._kept[self._count :]
        return rank == 0

    def __len__(self) -> int:
        return sum(boxes > 0 for boxes, _ in self._kept) or len(self._kept[:1])

    def __getitem__(self, rank: int) -> Batch:  # type: ignore[override]
        return with_pixels(self._kept[: len(self)][rank][1])


def distinct_tensors(images: Sequence[Batch], count: int) -> Floats:
    """Returns a batch of the images, each rolled by another distance, so that no two have the same boxes."""
    batch = np.empty((count, *images[0].tensor.shape[1:]), np.float32)
    for place in range(count):
        distance = place * batch.shape[3] // (count + 1)
        batch[place] = np.roll(images[place % len(images)].tensor[0], distance, 2)
    return batch


def probed_corner(output: Output, size: Size) -> Sequence[float]:
    """Returns the bottom right corner of the best box, or of the input."""
    if not isinstance(output, FinalBoxes) or not len(output.detections) or output.defects():
        return size[::-1]
    right, bottom = output.detections.ranked().boxes_xyxy[0, 2:].tolist()
    return right, bottom


def cut_to_size(image: Batch, corner: Sequence[float], size: Size) -> Floats:
    """Returns the image on a blank one of that size, with the point `corner` near the bottom right corner.

    Objects keep their scale and number, and one lies where a size that was built into the graph shows most.
    """
    bottom, right = np.clip(np.add(corner[::-1], MARGIN_PX), 1, image.tensor.shape[2:]).astype(int)
    part = image.tensor[:, :, max(0, bottom - size[0]) : bottom, max(0, right - size[1]) : right]
    canvas = blank_tensor(size, image.preprocess)[None]
    canvas[:, :, -part.shape[2] :, -part.shape[3] :] = part
    return canvas
