"""Text files that list images."""

import os
from collections.abc import Sequence
from pathlib import Path

from deploytool.data.documents import IMAGE_LIST, kind_of_text, wrong_kind
from deploytool.errors import InputError
from deploytool.files import LARGEST_FILE_BYTES, read_text


def listed_images(path: Path, suffixes: Sequence[str]) -> list[Path]:
    """Returns the file on each line. All lines are read in one way, the first that finds every file."""
    text = read_text(path, LARGEST_FILE_BYTES)
    lines = (line.strip().strip('"') for line in text.splitlines())
    names = [line.replace("\\", "/") for line in lines if line]
    readings = (
        lambda name: path.parent / name,
        # CVAT writes the paths that its files would have in Darknet's `data` folder.
        lambda name: path.parent / name.removeprefix("data/"),
        Path,
        lambda name: _voc_image(path, name, suffixes),
    )
    missing = []
    for reading in readings:
        files = [reading(name) for name in names]
        # os.path, which takes a line of any length.
        missing.append([name for name, file in zip(names, files, strict=True) if not os.path.isfile(file)])  # noqa: PTH113
        if not missing[-1]:
            return files
    if (kind := kind_of_text(text)) not in (None, IMAGE_LIST):
        raise wrong_kind(path, str(kind), IMAGE_LIST, "a file with an image's path on each line")
    raise InputError(
        f"'{path}' lists '{min(missing, key=len)[0][:300]}', which is no file",
        hint="paths from the list's own folder",
    )


def _voc_image(image_set: Path, stem: str, suffixes: Sequence[str]) -> Path:
    """Finds an image that a list in Pascal VOC's `ImageSets/Main` names without folder or suffix."""
    start = os.path.normpath(image_set.parent / "../../JPEGImages" / stem)
    spellings = (start + spelling for suffix in suffixes for spelling in (suffix, suffix.upper()))
    return Path(next(filter(os.path.isfile, spellings), start))
