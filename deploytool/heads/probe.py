"""The input that a model is tried on, and its shape."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from deploytool.boxes.geometry import Floats
from deploytool.data.pixels import pixels_of, tensor_of
from deploytool.errors import InputError
from deploytool.runtimes.model import Model
from deploytool.spec.metadata import read_notes
from deploytool.spec.preprocess import PRESETS, Preprocess
from deploytool.spec.tensors import bracketed

USUAL_SIDE = 640
MOST_INPUT_VALUES = 2**29  # a batch of 32 at 2048 pixels square is three quarters of this


@dataclass(frozen=True)
class InputShape:
    dims: tuple[int, ...]
    origin: str
    is_image: bool  # three channels of floats or of uint8, before or after the image's axes
    given_batch: int | None

    @property
    def size(self) -> tuple[int, int] | None:
        return (self.dims[2], self.dims[3]) if self.is_image else None


def choose_shape(model: Model, wanted: Sequence[int | None] | None) -> InputShape:
    """The model's own sizes, with the free ones taken from the user, its contract or its metadata."""
    declared = model.image_shape or (1, 3, "height", "width")
    is_image = (
        len(declared) == 4
        and (model.input.dtype.startswith("float") or model.input.dtype == "uint8")
        and _fits(declared[1], 3)
    )
    if wanted:
        if len(declared) != 4 or not all(map(_fits, declared[1:], wanted[1:])):
            asked = bracketed(tuple(size or "_" for size in wanted))
            raise InputError(
                f"'{model.label}' takes {bracketed(declared)}, not {asked}",
                hint="one input size for every model; --input-shape, always B,C,H,W, sets only free sizes",
            )
        free, origin = tuple(size or usual for size, usual in zip(wanted, (1, 3, 0, 0), strict=True)), "given"
    elif is_image and not all(isinstance(size, int) for size in declared[2:]):
        size, origin = _remembered_size(model)
        free = (1, 3, *size)
    else:
        free, origin = (1, 3 if is_image else USUAL_SIDE, *[USUAL_SIDE] * len(declared)), "model"
    dims = tuple(
        size if isinstance(size, int) else other for size, other in zip(declared, free, strict=False)
    )
    if math.prod(dims) > MOST_INPUT_VALUES:
        raise InputError(
            f"an input of {bracketed(dims)} has over {MOST_INPUT_VALUES} values", hint="a smaller one"
        )
    return InputShape(dims, origin, is_image, wanted[0] if wanted else None)


def stated_size(model: Model) -> tuple[tuple[int, int], str] | None:
    """The image size that the model itself gives, and where."""
    match model.image_shape:
        case (_, _, int(height), int(width)):
            return (height, width), "model"
    if model.profile and len(usual := model.channels_first(model.profile.opt)) == 4:
        return (usual[2], usual[3]), "engine"
    contract = model.contract
    if contract and contract.input_size:
        return contract.input_size, "contract"
    size = read_notes(model.metadata).input_size
    return (size, "metadata") if size else None


def probe_tensor(dims: Sequence[int]) -> Floats:
    """Mostly background: grey with noise, and a few patches so that the images in a batch differ."""
    rng = np.random.default_rng(0)
    tensor = rng.random(dims, np.float32) * np.float32(0.1) + np.float32(0.4)
    if len(dims) == 4:
        for image in tensor:
            for top, left in (rng.random((6, 2)) * dims[2:]).astype(int):
                image[:, top : top + dims[2] // 8, left : left + dims[3] // 8] = rng.random(
                    (len(image), 1, 1)
                )
    return tensor


def photo_like(dims: Sequence[int], preprocess: Preprocess) -> Floats:
    """The probe as whole pixels, preprocessed, where the shape is an image's."""
    probe = probe_tensor(dims)
    if len(dims) != 4 or dims[1] != 3:
        return probe
    return tensor_of(pixels_of(probe, PRESETS["yolo"], "bgr"), preprocess)


def _fits(declared: int | str, size: int | None) -> bool:
    return isinstance(declared, str) or size in (None, declared)


def _remembered_size(model: Model) -> tuple[tuple[int, int], str]:
    if stated := stated_size(model):
        return stated
    if model.flow is None:
        raise InputError(
            f"'{model.label}' does not say what input it takes", hint="--input-shape 1,3,640,640"
        )
    return (USUAL_SIDE, USUAL_SIDE), "assumed"


def half_size(size: tuple[int, int]) -> tuple[int, int]:
    """Returns about half of the size. It differs from `size` by multiples of any stride."""
    height, width = (side - side // 256 * 128 for side in size)
    return height, width


def other_sizes(size: tuple[int, int]) -> dict[str, tuple[int, int]]:
    """The sizes to try a free input size at, by name. They differ from `size` by multiples of any stride."""
    width = size[1]
    lower, narrower = (side - (128 if side >= 384 else 64 if side >= 128 else 0) for side in size)
    # Beyond 640, which is the size that most often gets built in.
    higher, wider = (side + 128 * max(1, math.ceil((704 - side) / 128)) for side in size)
    sizes = {
        "smaller": (lower, narrower),
        "larger": (higher, wider),
        "non-square": (lower, width + (128 if lower != width + 128 else 256)),
    }
    return {name: other for name, other in sizes.items() if other != size}
