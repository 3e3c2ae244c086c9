"""Between whole pixels and a network's input values. Without OpenCV, which `export` need not load."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from deploytool.boxes.geometry import Floats
from deploytool.spec.preprocess import ChannelOrder, Preprocess
from deploytool.spec.tensors import TO_CHANNELS_FIRST, TO_CHANNELS_LAST

Pixels = NDArray[np.uint8]


def write_tensor(bgr_planes: Iterable[NDArray[np.generic]], preprocess: Preprocess, tensor: Floats) -> None:
    """Into [3,H,W]."""
    planes = [*bgr_planes][:: -1 if preprocess.channels == "rgb" else 1]
    for plane, result, mean, std in zip(planes, tensor, preprocess.mean, preprocess.std, strict=True):
        np.divide(
            np.subtract(plane, np.float32(mean), dtype=np.float32) if mean else plane,
            np.float32(std),
            out=result,
            dtype=np.float32,
        )


def tensor_of(bgr: Pixels, preprocess: Preprocess) -> Floats:
    """From [B,H,W,3] to [B,3,H,W]."""
    images = bgr.transpose(TO_CHANNELS_FIRST)
    tensor = np.empty(images.shape, np.float32)
    for planes, result in zip(images, tensor, strict=True):
        write_tensor(planes, preprocess, result)
    return tensor


def as_bytes(tensor: Floats, preprocess: Preprocess) -> Pixels:
    """Without its mean and std."""
    mean, std = np.array([preprocess.mean, preprocess.std], np.float32)[..., None, None]
    return np.asarray((tensor * std + mean).round().clip(0, 255), np.uint8)


def pixels_of(tensor: Floats, preprocess: Preprocess, order: ChannelOrder) -> Pixels:
    """From [B,3,H,W] back to [B,H,W,3]."""
    planes = as_bytes(tensor, preprocess)
    return np.ascontiguousarray(
        planes[:, :: 1 if order == preprocess.channels else -1].transpose(TO_CHANNELS_LAST)
    )


def blank_tensor(size: tuple[int, int], preprocess: Preprocess) -> Floats:
    return np.asarray(tensor_of(np.full((1, *size, 3), preprocess.pad, np.uint8), preprocess)[0])
