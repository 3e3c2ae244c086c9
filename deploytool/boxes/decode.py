"""From a head's channels to boxes and scores. The same formula runs on arrays and builds the graph."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from deploytool.boxes.detections import Anchors
from deploytool.boxes.geometry import Floats
from deploytool.spec.head import BOX_CHANNELS, Head


class Arithmetic(Protocol):
    def __add__(self, other: Any, /) -> Any: ...
    def __sub__(self, other: Any, /) -> Any: ...
    def __mul__(self, other: Any, /) -> Any: ...


T = TypeVar("T", bound=Arithmetic)


class Operations(Protocol[T]):
    def split(self, value: T, sizes: Sequence[int], axis: int) -> Sequence[T]: ...
    def concat(self, values: Sequence[T], axis: int) -> T: ...


def decode(channels: T, head: Head, operations: Operations[T]) -> tuple[T, T]:
    """[B,channels,N] to xyxy boxes [B,4,N] and class probabilities [B,C,N]."""
    if head.objectness:
        centre, size, objectness, scores = operations.split(channels, [2, 2, 1, head.classes], axis=1)
        scores = scores * objectness
    else:
        centre, size, scores = operations.split(channels, [2, 2, head.classes], axis=1)
    half = size * 0.5
    return operations.concat([centre - half, centre + half], axis=1), scores


class _NumPy:
    def split(self, value: Floats, sizes: Sequence[int], axis: int) -> Sequence[Floats]:
        return np.split(value, list(accumulate(sizes[:-1])), axis)

    def concat(self, values: Sequence[Floats], axis: int) -> Floats:
        return np.concatenate(values, axis)


def channels_first(raw: NDArray[Any], head: Head) -> Floats:
    return np.moveaxis(raw.astype(np.float32, copy=False), head.channel_axis, 1)


def decode_above(raw: NDArray[Any], head: Head, floor: float) -> Anchors:
    """Of one image, at least the anchors that have a score above `floor`. Most need no decoding."""
    channels = channels_first(raw[None], head)[0]
    scores = channels[head.first_class_channel :]
    with np.errstate(all="ignore"):
        if head.objectness and (objectness := channels[BOX_CHANNELS]).min(initial=0) >= 0:
            bound = objectness * scores.max(initial=0)
        else:
            bound = np.full(channels.shape[1], np.inf) if head.objectness else scores.max(0)
        rows = np.flatnonzero(~(bound <= np.float32(floor)))
    return decode_batch(raw.take(rows, axis=2 - head.channel_axis)[None], head)[0]


def decode_batch(raw: NDArray[Any], head: Head) -> list[Anchors]:
    with np.errstate(all="ignore"):
        boxes, scores = decode(channels_first(raw, head), head, _NumPy())
    return [Anchors(boxes[image].T, scores[image].T) for image in range(len(raw))]
