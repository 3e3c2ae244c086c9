"""Finding image files."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path

from deploytool.data.image_lists import listed_images
from deploytool.errors import InputError
from deploytool.files import PathLike, kind_of_file
from deploytool.ownership import in_ledgers
from deploytool.spec.options import PixelRange

SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".jpe", ".mpo", ".png", ".bmp", ".webp", ".tif", ".tiff"),
    *(".gif", ".jp2", ".ppm", ".pgm", ".pnm"),
)
# Passing these over would shrink a sample unseen. OpenCV reads AVIF, but not its rotation.
UNREADABLE = (".heic", ".heif", ".avif", ".jxl", ".dng", ".cr2", ".cr3", ".nef", ".arw")
LIST_SUFFIXES = (".txt", ".lst")


@dataclass(frozen=True)
class ImageFile:
    path: Path
    name: str  # relative to the folder that was searched, so unique within a run
    pixel_range: PixelRange | None = None


def find_images(where: PathLike, pixel_range: PixelRange | None = None) -> list[ImageFile]:
    """Those in a folder and below it, a glob's matches, those of a list, or one file. In order of name."""
    given = Path(where)
    if where == "":
        raise InputError("--images is empty", hint="a folder, or . for the current one")
    if given.is_dir():
        images, root = _images_among([given]), given
    elif given.is_file() and given.suffix.lower() not in LIST_SUFFIXES:
        images, root = [given], given.parent
    else:
        matched = [] if given.is_file() else list(_matches(Path(), given.parts))
        if not (matched or given.is_file()):
            raise InputError(
                f"'{where}' does not exist", hint="--images with a folder, a file, a list or a glob"
            )
        images = _images_among(matched) if matched else listed_images(given, SUFFIXES)
        root = Path(os.path.commonpath([os.path.abspath(each.parent) for each in images] or ["."]))  # noqa: PTH100
    if not images:
        raise InputError(
            f"no images in '{where}'",
            *_instead([given] if given.is_dir() else _matches(Path(), given.parts)),
            hint="--images with a folder of JPEG, PNG, WebP or TIFF files",
        )
    if other := next((path for path in images if path.suffix.lower() in UNREADABLE), None):
        raise InputError(
            f"'{other}' is in a format that is not read", hint="convert it to JPEG or PNG, or move it"
        )
    named = {Path(os.path.relpath(path, root)): path for path in images}
    return [ImageFile(named[name], name.as_posix(), pixel_range) for name in sorted(named)]


def _matches(folder: Path, parts: Sequence[str]) -> Iterator[Path]:
    """As `glob` would, which however skips a folder that it cannot read, and follows links in circles."""
    if not parts:
        yield folder
    elif folder.is_dir():
        part, *rest = parts
        if part == "**":
            found = [folder, *filter(Path.is_dir, entries_below(folder))] if rest else [folder]
        elif os.path.lexists(folder / part):
            found = [folder / part]
        else:
            found = [entry for entry in _entries(folder) if fnmatch(entry.name, part)]
        for each in found:
            yield from _matches(each, rest)


def _instead(paths: Iterable[Path]) -> list[str]:
    """What one of the files is, where none is named as an image."""
    files = (entry for path in paths for entry in (entries_below(path) if path.is_dir() else [path]))
    first = min(filter(Path.is_file, files), default=None)
    return [f"'{first}' is {kind}"] if first and (kind := kind_of_file(first)) else []


def _images_among(paths: Iterable[Path]) -> list[Path]:
    found = [each for path in paths for each in (entries_below(path) if path.is_dir() else [path])]
    if lost := next((each for each in found if not each.suffix and not each.exists()), None):
        raise InputError(f"'{lost}' is a link that leads nowhere", hint="mend or remove it")
    images = [each for each in found if each.suffix.lower() in SUFFIXES + UNREADABLE and not each.is_dir()]
    # What predict drew among the photos is no part of the sample.
    drawn = in_ledgers(images)
    return [path for path in images if path not in drawn] or images


def entries_below(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Its files and folders. A link may lead elsewhere, but not in a circle."""
    above = (*above, folder.resolve())
    for entry in _entries(folder):
        if not entry.is_dir():
            yield entry
        elif entry.resolve() not in above:
            yield entry
            yield from entries_below(entry, above)


def _entries(folder: Path) -> list[Path]:
    try:
        return [
            Path(entry) for entry in os.scandir(folder) if entry.name[0] != "." and entry.name != "lost+found"
        ]
    except OSError as error:
        raise InputError(f"cannot read '{folder}': {error.strerror}", hint="check its permissions") from error
