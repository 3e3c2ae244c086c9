"""What an image's header says of its samples, which OpenCV does not pass on."""

import re
import struct
from contextlib import suppress
from dataclasses import dataclass

BITS_PER_SAMPLE, PHOTOMETRIC, SAMPLES_PER_PIXEL, MAX_SAMPLE_VALUE, PLANAR = 258, 262, 277, 281, 284
WHITE_IS_ZERO, SEPARATE_PLANES = 0, 2
TIFF = (b"II", b"MM")
TIFF_INTEGERS = {1: "B", 3: "H", 4: "I"}
NETPBM = re.compile(rb"P(?P<form>[2356])(?:(?:\s|#[^\r\n]*[\r\n])+(?P<last>\d{1,9})(?!\d)){3}")
JPEG_2000 = (b"\0\0\0\x0cjP  ", b"\xff\x4f\xff\x51")  # the file, and the codestream within it
PRECISION_AT = 42  # in a codestream


@dataclass(frozen=True)
class Depth:
    white: int | None = None  # the largest value, if the file declares one that its type does not imply
    shift: int = 0  # the bits by which OpenCV moves the samples up
    inverted: bool = False
    only_high_bytes: bool = False  # of 16 bits, OpenCV reads no more
    is_wide: bool = False  # 32 bits or more, which OpenCV reads only with the file's own channels


def depth_of(content: bytes) -> Depth:
    with suppress(struct.error, IndexError, ValueError, OverflowError):
        if content.startswith(TIFF):
            return _of_tiff(_tiff_tags(content))
        if content.startswith(JPEG_2000):
            return _up_to(2 ** (content[content.index(JPEG_2000[1]) + PRECISION_AT] % 128 + 1) - 1)
        if header := NETPBM.match(content):
            white = int(header["last"])
            # OpenCV scales the text forms itself, if they have 8 bits.
            return Depth() if header["form"] in b"23" and white < 256 else _up_to(white)
    return Depth()


def _up_to(white: int) -> Depth:
    return Depth(None if white in (255, 65535) else white)


def _of_tiff(tags: dict[int, int]) -> Depth:
    bits, inverted = tags.get(BITS_PER_SAMPLE, 1), tags.get(PHOTOMETRIC) == WHITE_IS_ZERO
    if bits <= 8:
        return Depth()
    if tags.get(SAMPLES_PER_PIXEL, 1) > 1 and (
        tags.get(PLANAR) == SEPARATE_PLANES or tags[SAMPLES_PER_PIXEL] == 2
    ):
        return Depth(only_high_bytes=True, is_wide=bits > 16)
    if bits > 16:
        return Depth(inverted=inverted, is_wide=True)
    if bits < 16:
        return Depth(2**bits - 1, 16 - bits, inverted)
    # Cameras state their depth in this tag. Any other value is only this picture's brightest.
    largest = tags.get(MAX_SAMPLE_VALUE)
    return Depth(largest if largest in (1023, 4095, 16383) else None, 0, inverted)


def _tiff_tags(content: bytes) -> dict[int, int]:
    """The first value of each integer tag of the first page, in TIFF or BigTIFF."""

    def read(code: str, place: int) -> int:
        return int(struct.unpack_from(("<" if content.startswith(b"II") else ">") + code, content, place)[0])

    word, width, counter = ("Q", 8, "Q") if read("H", 2) == 43 else ("I", 4, "H")
    directory, tags = read(word, width), {}
    for index in range(min(read(counter, directory), 2**16)):
        entry = directory + struct.calcsize(counter) + index * (4 + 2 * width)
        if code := TIFF_INTEGERS.get(read("H", entry + 2)):
            place, is_inline = entry + 4 + width, read(word, entry + 4) * struct.calcsize(code) <= width
            tags[read("H", entry)] = read(code, place if is_inline else read(word, place))
    return tags
