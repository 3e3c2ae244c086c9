"""The format of a recording: a ZIP file of this manifest, and of a table of boxes for each output."""

from typing import Literal

import numpy as np
from pydantic import Field, PositiveInt

from deploytool.runs.subject import Facts
from deploytool.spec.frozen import Frozen
from deploytool.spec.options import PixelRange
from deploytool.spec.preprocess import Preprocess
from deploytool.spec.suppression import Cap, Suppression
from deploytool.spec.tensors import Extra

MANIFEST = "recording.json"
# A raw head has a row for each class of an anchor that scores above the floor.
ROW = np.dtype([("anchor", "<i4"), ("class", "<i4"), ("score", "<f4"), ("xyxy", "<f4", 4)])


class Stored(Frozen):
    table: str | None = None  # the member that holds its rows; None after a crash
    makers_table: str | None = None
    capacity: int | None = None
    defects: tuple[str, ...] = ()
    crash: str | None = None
    # Shapes of float32 arrays, each in a member TABLE.NAME. An extra's is that for one row.
    extras: dict[Extra, tuple[PositiveInt, ...]] = Field(default_factory=dict)
    prototypes: tuple[PositiveInt, PositiveInt, PositiveInt] | None = None  # a sample of them
    rows_at_caps: dict[Cap, int] = Field(default_factory=dict)  # from format 4 on


class StoredImage(Frozen):
    name: str
    file_sha256: str
    tensor_sha256: str  # of the resized and padded pixels, from which `preprocess` alone makes the tensor
    picture: tuple[PositiveInt, PositiveInt]  # width, height
    output: Stored


class Manifest(Frozen):
    format_version: Literal[1, 2, 3, 4] = 4
    model: Facts
    source_files: dict[str, str]  # hashes, by path from the recording's folder
    preprocess: Preprocess
    pixel_range: PixelRange | None = None
    score_floor: float
    makers_suppression: Suppression | None
    objections: tuple[str, ...]
    images: tuple[StoredImage, ...]
    blank: Stored
    probed_tensor: str
    positions: dict[str, Stored]
    # The same images alone or in another place. Formats 1 and 2 have the probed image at every position.
    baselines: dict[str, Stored] = Field(default_factory=dict)
    sizes: tuple[tuple[tuple[PositiveInt, PositiveInt], Stored], ...] = ()  # by height and width
    paths: dict[str, Stored] = Field(default_factory=dict)
