"""The readings that the tensors before an NMS allow, by their shapes and values. A run decides."""

from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deploytool.boxes.outputs import Outputs
from deploytool.graph.cut import Cut, Part
from deploytool.heads.evidence import are_probabilities, probability_channels
from deploytool.heads.families import YOLOV5, YOLOV8
from deploytool.spec.head import BOX_CHANNELS, Family, Head


def possible_cuts(tensors: Outputs, batch: int) -> Iterator[Cut]:
    """Whole heads first, earliest first. Then pairs of boxes and scores, from the NMS back."""
    parts = [part for part in _parts(tensors) if part.shape[0] == batch and 0 < part.channels <= part.anchors]
    for part in parts:
        scores = np.moveaxis(tensors[part.name], -1 if part.channels_last else 1, 0)[BOX_CHANNELS:]
        if scores.size and are_probabilities(scores):
            yield from _as_whole_head(part)
    boxes = [part for part in parts if part.channels == BOX_CHANNELS]
    for scores_part in reversed([part for part in parts if len(part.shape) == 3]):
        logits = not are_probabilities(tensors[scores_part.name])
        head = _head(YOLOV8, BOX_CHANNELS + scores_part.channels)
        for boxes_part, corners in product(reversed(boxes), (True, False)):
            if boxes_part.anchors == scores_part.anchors and boxes_part.name != scores_part.name:
                yield Cut((boxes_part, scores_part), head, corners, logits)


def declared_cut(tensors: Outputs, name: str, head: Head) -> Iterator[Cut]:
    """The one that a contract describes, if the tensor fits it."""
    if (
        name in tensors
        and tensors[name].ndim == 3
        and tensors[name].shape[head.channel_axis] == head.channels
    ):
        yield Cut((Part(name, tensors[name].shape, tensors[name].dtype, head.channel_axis == 2),), head)


def outline_of(tensor: NDArray[Any]) -> NDArray[Any]:
    """Returns a stand-in that takes no memory, with the same shape and the same channels of probabilities."""
    values = np.zeros(1, tensor.dtype)
    if tensor.ndim == 3:
        last = tensor.shape[2] < tensor.shape[1]
        held = np.all([probability_channels(image.T if last else image) for image in tensor], axis=0)
        values = np.where(held, 0, -1).astype(tensor.dtype).reshape(-1 if last else (-1, 1))
    return np.broadcast_to(values, tensor.shape)


def _parts(tensors: Outputs) -> Iterator[Part]:
    for name, tensor in tensors.items():
        if tensor.ndim == 3:
            yield from (Part(name, tensor.shape, tensor.dtype, last) for last in (False, True))
        elif tensor.shape[2:] == (1, BOX_CHANNELS):
            yield Part(name, tensor.shape, tensor.dtype, channels_last=True)


def _as_whole_head(part: Part) -> Iterator[Cut]:
    families = (YOLOV5, YOLOV8) if part.channels_last else (YOLOV8, YOLOV5)
    for family, corners in product(families, (False, True)):
        if part.channels > BOX_CHANNELS + family.objectness:
            yield Cut((part,), _head(family, part.channels), corners)


def _head(family: Family, channels: int) -> Head:
    return family.with_classes(channels - BOX_CHANNELS - family.objectness)
