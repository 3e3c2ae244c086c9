"""The inputs of the batch and size probes, which are made from the images with the most boxes."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from deploytool.boxes.geometry import Floats
from deploytool.boxes.outputs import FinalBoxes
from deploytool.data.batches import Batch
from deploytool.data.pixels import blank_tensor
from deploytool.runs.subject import Output
from deploytool.spec.head import Size

MARGIN_PX = 16


class BusiestImages:
    """Keeps up to `count` images. Of those with equally many boxes, the earlier comes first."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._kept: list[tuple[int, Batch]] = []

    def add(self, image: Batch, boxes: int) -> bool:
        """Returns whether it is the busiest so far."""
        rank = sum(most >= boxes for most, _ in self._kept)
        if rank < self._count:
            # A view would keep its whole batch in memory.
            self._kept.insert(rank, (boxes, replace(image, tensor=image.tensor.copy())))
            del self._kept[self._count :]
        return rank == 0

    @property
    def images(self) -> list[Batch]:
        """Those that have boxes, or else the first."""
        return [image for boxes, image in self._kept if boxes] or [self._kept[0][1]]


def distinct_tensors(images: Sequence[Batch], count: int) -> Floats:
    """Returns a batch of the images, each rolled by another distance, so that no two have the same boxes."""
    width = images[0].tensor.shape[3]
    return np.stack(
        [
            np.roll(images[place % len(images)].tensor[0], place * width // (count + 1), 2)
            for place in range(count)
        ]
    )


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
