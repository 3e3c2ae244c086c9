"""Matching images to the paths that labels give them, which were often written on another machine."""

import os
import posixpath
import unicodedata
from bisect import bisect_left
from collections.abc import Callable, Sequence
from itertools import takewhile

from deploytool.data.images import ImageFile
from deploytool.errors import InputError

Steps = tuple[str, ...]  # a file's name, then its folders from the innermost outwards


def whole_path(file: ImageFile) -> str:
    """Returns the absolute path, with links as they are. An image of a recording has only its name."""
    return os.path.abspath(file.path) if file.path.name else file.name  # noqa: PTH100


def match_ends(
    paths: Sequence[str], entries: Sequence[str], shown: Sequence[str], compared: Callable[[str], str] = str
) -> list[int | None]:
    """Returns, for each image's path, the index of the entry that shares its longest end, or None.

    `shown` names each entry in an error, and `compared` gives the part of a path that counts.
    Case counts only if it alone tells two entries apart.
    """
    own = [_steps(compared(entry)) for entry in entries]
    wanted = [_steps(compared(path)) for path in paths]
    if len(set(folded := [_folded(steps) for steps in own])) == len(set(own)):
        own, wanted = folded, [_folded(steps) for steps in wanted]
    order = sorted(range(len(own)), key=own.__getitem__)
    ends = [own[index] for index in order]
    # Where the labels use one file name in several folders, an entry in another folder is another image's.
    folders = sorted({steps[1:] for steps in own}) if len({steps[:1] for steps in own}) < len(own) else []

    owners: dict[int, str] = {}
    found: list[int | None] = []
    for path, steps in zip(paths, wanted, strict=True):
        shared = _longest_shared(steps, ends)
        # An entry that is this end and no more sorts first, and wins over those that go on differently.
        place = bisect_left(ends, shared)
        if not shared or (ends[place] != shared and len(_longest_shared(steps[1:], folders)) >= len(shared)):
            found.append(None)
            continue
        index, rival = order[place], ends[place + 1] if place + 1 < len(ends) else ()
        if rival == ends[place] or (ends[place] != shared and rival[: len(shared)] == shared):
            raise InputError(
                f"the image '{path}' fits both {shown[index]} and {shown[order[place + 1]]} in the labels",
                hint="one entry for each image, and the images in the folders that the labels name",
            )
        if owners.setdefault(index, path) != path:
            raise shared_labels(owners[index], path, shown[index])
        found.append(index)
    return found


def shared_labels(first: object, second: object, labels: str) -> InputError:
    return InputError(
        f"the images '{first}' and '{second}' would both take the labels of {labels}",
        hint="--images with only the one that was labelled, or labels of its own for each",
    )


def _steps(path: str) -> Steps:
    # macOS and Windows spell an accent in different ways.
    plain = posixpath.normpath(unicodedata.normalize("NFC", path).replace("\\", "/"))
    return tuple(step for step in reversed(plain.split("/")) if step not in ("", ".."))


def _folded(steps: Steps) -> Steps:
    return tuple(map(str.casefold, steps))


def _longest_shared(steps: Steps, ends: Sequence[Steps]) -> Steps:
    """Returns the longest start of `steps` that one of the sorted `ends` has too. That one is a neighbour."""
    place = bisect_left(ends, steps)
    lengths = (
        len(list(takewhile(bool, map(str.__eq__, steps, end)))) for end in ends[max(place - 1, 0) : place + 1]
    )
    return steps[: max(lengths, default=0)]
