"""Finding and reading image files."""

import glob
import os
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from deploytool.data.pixels import Pixels
from deploytool.errors import InputError
from deploytool.files import PathLike, read_bytes

SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".webp", ".tif", ".tiff")


@dataclass(frozen=True)
class ImageFile:
    path: Path
    name: str  # relative to the folder that was searched, so unique within a run


def find_images(where: PathLike) -> list[ImageFile]:
    """The images in a folder and below it, a glob's matches, or one file. In order of name."""
    root = Path(where)
    if root.is_file():
        return [ImageFile(root, root.name)]
    if root.is_dir():
        found = [root / name for name in glob.glob("**", root_dir=root, recursive=True)]  # noqa: PTH207
    else:
        found = [Path(name) for name in glob.glob(str(root), recursive=True)]  # noqa: PTH207
        if not found:
            raise InputError(f"'{where}' does not exist", hint="--images with a folder, a file or a glob")
        root = Path(os.path.commonpath([path.parent for path in found]))
    images = sorted(path for path in found if path.suffix.lower() in SUFFIXES and not path.is_dir())
    if not images:
        raise InputError(f"no images in '{where}'", hint=f"--images with a folder of {', '.join(SUFFIXES)}")
    return [ImageFile(path, path.relative_to(root).as_posix()) for path in images]


def read_bgr(path: Path) -> Pixels:
    """[H,W,3], turned as its EXIF tag says."""
    try:
        pixels = cv2.imdecode(np.frombuffer(read_bytes(path), np.uint8), cv2.IMREAD_COLOR)
    except cv2.error:
        pixels = None
    if pixels is None:
        raise InputError(f"'{path}' is damaged or not an image", hint="replace or remove the file")
    return np.asarray(pixels, np.uint8)
