"""From an image file to 8-bit pixels."""

import io
import struct
from contextlib import suppress
from pathlib import Path
from typing import Any

import cv2
import imagesize
import numpy as np
from numpy.typing import NDArray

from deploytool.data.depth import Depth, depth_of
from deploytool.data.pixels import Pixels
from deploytool.errors import InputError
from deploytool.files import LARGEST_FILE_BYTES, read_bytes
from deploytool.kinds import IMAGES, kind_of
from deploytool.spec.options import PixelRange

MOST_PIXELS = 2**28
FULL_RANGE = (0, 65535)
VALUES_AT_ONCE = 2**20
# In grey levels of 256. Of 206 photos, the narrowest spans 135, and the middle 80% of its pixels 19.
NARROW_SPAN, NARROW_MIDDLE = 65, 16
STRAY_SHARE = 0.001
OVERLAY_SHARE = 0.03  # of a frame, for a time stamp or a camera's rows of telemetry

Samples = NDArray[Any]  # [H,W,3], of any type


def read_bgr(path: Path, pixel_range: PixelRange | None = None) -> Pixels:
    """[H,W,3], turned as its EXIF tag says. The range applies to an image of more than 8 bits."""
    content = read_bytes(path, LARGEST_FILE_BYTES)
    _refuse_large(path, content)
    depth = depth_of(content)
    mode = cv2.IMREAD_UNCHANGED if depth.is_wide else cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH
    samples = _decoded(path, content, mode)
    if samples.dtype == np.uint8 and not depth.only_high_bytes:
        return _scaled(samples, (0, depth.white)) if depth.white else samples
    if depth.only_high_bytes:
        if pixel_range not in (None, FULL_RANGE) or samples.dtype.kind != "u":
            raise InputError(
                f"--pixel-range cannot be applied to '{path}', which has separate planes or grey with alpha",
                hint="save the TIFF with interleaved channels and no alpha, or as PNG",
            )
        samples = _decoded(path, content, cv2.IMREAD_COLOR) * np.uint16(257)
    if depth.shift and samples.dtype == np.uint16:
        samples >>= depth.shift
    if pixel_range:
        _require_overlap(path, samples, pixel_range)
    elif samples.dtype != np.uint16:
        raise _range_refusal(path, samples, f"has {samples.dtype} values, which have no set black and white")
    if pixel_range in (None, FULL_RANGE) and samples.dtype == np.uint16 and not depth.white:
        # OpenCV's own conversion, which rounds differently by format, is what recordings have hashed.
        pixels = _decoded(path, content, cv2.IMREAD_COLOR)
    else:
        pixels = _scaled(samples, pixel_range or (0, depth.white or 0))
        pixels = ~pixels if depth.inverted else pixels
    if not pixel_range and _loses_contrast(samples, depth):
        raise _range_refusal(path, samples, f"uses little of its bit depth of {_bits(depth)}")
    return pixels


def _refuse_large(path: Path, content: bytes) -> None:
    size = (0, 0)
    with suppress(ValueError, struct.error):
        size = imagesize.get(io.BytesIO(content))
    if size[0] * size[1] > MOST_PIXELS:
        raise InputError(
            f"'{path}' is {size[0]}x{size[1]}, which is over {MOST_PIXELS:,} pixels", hint="cut it into tiles"
        )


def _decoded(path: Path, content: bytes, mode: int) -> Samples:
    with suppress(cv2.error):
        if (samples := cv2.imdecode(np.frombuffer(content, np.uint8), mode)) is not None:
            channels = np.atleast_3d(samples)
            return channels[..., :3] if channels.shape[2] > 2 else channels[..., [0, 0, 0]].copy()
    kind = kind_of(content)
    if kind in IMAGES.values():
        raise InputError(
            f"'{path}' is {kind} that is damaged, or of a variant that is not read",
            hint="replace or remove the file, or convert it to PNG",
        )
    raise InputError(
        f"'{path}' is {kind}, which is not read as an image" if kind else f"'{path}' is not an image",
        hint="JPEG, PNG, WebP or TIFF files; save a video's frames as such",
    )


def _scaled(samples: Samples, pixel_range: PixelRange) -> Pixels:
    """In 256 equal steps, so that whole bits are dropped exactly. NaN is black."""
    low, high = pixel_range
    pixels, rows = np.empty(samples.shape, np.uint8), VALUES_AT_ONCE // samples[0].size + 1
    for top in range(0, len(samples), rows):
        within = samples[top : top + rows].astype(np.float64).clip(low, high)
        pixels[top : top + rows] = np.nan_to_num((within - low) / (high - low) * 256).clip(0, 255)
    return pixels


def _bits(depth: Depth) -> int:
    return (depth.white or FULL_RANGE[1]).bit_length()


def _loses_contrast(samples: Samples, depth: Depth) -> bool:
    """Whether the file's whole range would leave a dark or flat picture, where it may hold a good one."""
    if samples.min() == samples.max() or (depth.white is None and _is_widened(samples, depth)):
        return False
    pixels = _scaled(samples, (0, depth.white or FULL_RANGE[1]))
    # Hot pixels, saturated areas and borders without data say nothing of the range.
    counts = np.sum([np.bincount(row.ravel(), minlength=256) for row in cv2.medianBlur(pixels, 3)], axis=0)
    below = np.cumsum(counts[1:-1])
    shares = np.array([STRAY_SHARE, 0.1, 0.9, 1 - STRAY_SHARE])
    darkest, low, high, brightest = 1 + np.searchsorted(below, shares * below[-1])
    fits_14_bits = counts[:64].sum() > (1 - OVERLAY_SHARE) * counts[:-1].sum()
    has_spare_bits = depth.white is None and (brightest < 128 or fits_14_bits)
    # In a thermal frame, one hot object can span the range and leave the rest flat.
    mostly_flat = high - low < NARROW_MIDDLE and (samples == samples[..., :1]).all()
    return bool(has_spare_bits or brightest - darkest < NARROW_SPAN or mostly_flat)


def _is_widened(samples: Samples, depth: Depth) -> bool:
    """From 8 bits, times 256 or 257. Then its high bytes are the whole picture, however dark."""
    return not depth.only_high_bytes and not ((samples % 256).any() and (samples % 257).any())


def _require_overlap(path: Path, samples: Samples, pixel_range: PixelRange) -> None:
    low, high = pixel_range
    if not ((samples >= low) & (samples <= high)).any() and samples.min() != samples.max():
        raise _range_refusal(path, samples, f"has no value within {low:g} to {high:g}")


def _range_refusal(path: Path, samples: Samples, problem: str) -> InputError:
    step = max(1, min(samples.shape[:2]) // 512)
    values = samples[::step, ::step].astype(np.float64)
    values = values[np.isfinite(values)]
    usual = np.quantile(values, [0.01, 0.99], method="nearest") if values.size else ()
    return InputError(
        f"'{path}' {problem}",
        *(["98% of its values are from {:g} to {:g}".format(*usual)] if len(usual) else []),
        hint="--pixel-range LOW,HIGH with the values of black and white, "
        "such as 0,4095 for 12-bit data or 0,65535 for all 16 bits",
    )
