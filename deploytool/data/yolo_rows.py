"""The rows of YOLO's text files: boxes, outlines or keypoints, perhaps with a score or a track id."""

from array import array
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from deploytool.data.labels import Box
from deploytool.errors import InputError
from deploytool.files import read_text

LOWEST, HIGHEST = -0.5, 1.5  # a box may stick out of its image, but pixels are far beyond this
TELLING_ROWS = 10
LONGEST_RECTANGLE = 11  # the values of a closed outline with four corners, and a score


@dataclass(frozen=True)
class _Row:
    line: int
    kind: float
    numbers: Sequence[float]


def read_boxes(
    texts: Sequence[Path], classes: Collection[int], keypoint_values: int
) -> list[list[tuple[int, Box]]]:
    """Returns each file's classes and boxes. What a row is may show only in the whole dataset."""
    files = [list(_rows(text)) for text in texts]
    every = [row.numbers for rows in files for row in rows]
    if not keypoint_values and _look_like_keypoints(every):
        raise InputError(
            f"the rows of '{texts[0].parent}' look like boxes with keypoints, not like outlines",
            hint="--labels with a data.yaml that has their `kpt_shape`",
        )
    # A box with a score and a track id has as many values as a triangle.
    tracked = all(len(numbers) < 6 or (len(numbers) == 6 and numbers[5].is_integer()) for numbers in every)
    found = []
    for text, rows in zip(texts, files, strict=True):
        boxes = []
        for row in rows:
            with _naming(text, row.line):
                boxes.append((_class(row.kind, classes), _box(row.numbers, keypoint_values, tracked)))
        # Trainers drop a row that is there twice, too.
        found.append(list(dict.fromkeys(boxes)))
    return found


@contextmanager
def _naming(text: Path, line: int) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise InputError(
            f"line {line} of '{text}' is not a YOLO label",
            str(error)[:200],
            hint="a class, then centre x, centre y, width and height as shares of the image",
        ) from error


def _rows(text: Path) -> Iterator[_Row]:
    for line, content in enumerate(read_text(text, may_be_empty=True).splitlines(), 1):
        if content.strip():
            with _naming(text, line):
                values = array("d", map(float, content.split()))
            yield _Row(line, values[0], values[1:])


def _look_like_keypoints(rows: Sequence[Sequence[float]]) -> bool:
    """Outlines differ in length, and their first two points seldom spell a box that lies in the image."""
    return (
        len(rows) >= TELLING_ROWS
        and all(len(numbers) == len(rows[0]) > LONGEST_RECTANGLE for numbers in rows)
        and all(abs(row[axis] - 0.5) + row[axis + 2] / 2 < 0.51 for row in rows for axis in (0, 1))
    )


def _class(kind: float, classes: Collection[int]) -> int:
    if not (kind.is_integer() and int(kind) in classes):
        raise ValueError(f"it has class {kind:g}, and the classes are {min(classes)} to {max(classes)}")
    return int(kind)


def _box(numbers: Sequence[float], keypoint_values: int, tracked: bool) -> Box:
    """Returns left, top, width and height. An outline gives the box around it."""
    extra = len(numbers) - 4 - keypoint_values
    if extra < 0 or (keypoint_values and extra > 2):
        raise ValueError(f"it has {len(numbers) + 1} values, not {5 + keypoint_values}")
    used = 4 if keypoint_values or tracked else len(numbers) // 2 * 2
    numbers, rest = numbers[:used], numbers[used + keypoint_values :]
    # Anything else, such as an angle, would change the box.
    if not all(0 <= number <= 1 or number.is_integer() for number in rest):
        raise ValueError("what follows its coordinates is neither a score nor a track id")
    if not all(LOWEST <= number <= HIGHEST for number in numbers):
        raise ValueError("its coordinates are not between 0 and 1")
    if len(numbers) > 4:
        xs, ys = numbers[::2], numbers[1::2]
        return min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)
    x, y, width, height = numbers
    if min(width, height) < 0:
        raise ValueError("its size is negative")
    return x - width / 2, y - height / 2, width, height
