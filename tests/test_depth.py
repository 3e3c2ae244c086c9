"""An image of more than 8 bits gives the 8-bit picture, or an error that names --pixel-range."""

import base64
import re
import struct

import cv2
import numpy as np
import pytest
from PIL import Image

import deploytool
from deploytool.data.decoding import read_bgr


@pytest.fixture(scope="module")
def colour(scenes):
    return cv2.imread(str(scenes / "000002.png"))[:200].astype(np.uint16)


@pytest.fixture(scope="module")
def grey(colour):
    return cv2.normalize(colour[..., 1], None, 0, 255, cv2.NORM_MINMAX)


def saved(path, samples):
    assert cv2.imwrite(path, samples)
    return path


def as_bgr(samples):
    return np.dstack([samples] * 3) if samples.ndim == 2 else samples


def tiff(path, shape, strips, tags):
    """Uncompressed and big-endian, in forms that neither OpenCV nor Pillow writes."""
    starts = np.cumsum([8, *map(len, strips)]).tolist()
    tags = {
        256: [shape[1]],
        257: [shape[0]],
        258: [16],
        262: [1],
        273: starts[:-1],
        279: [*map(len, strips)],
    } | tags
    entries, values = b"", b""
    for tag, numbers in sorted(tags.items()):
        field = struct.pack(f">{len(numbers)}I", *numbers)
        if len(numbers) > 1:
            field, values = struct.pack(">I", starts[-1] + len(values)), values + field
        entries += struct.pack(">HHI", tag, 4, len(numbers)) + field
    header = b"MM\0*" + struct.pack(">I", starts[-1] + len(values))
    path.write_bytes(header + b"".join(strips) + values + struct.pack(">H", len(tags)) + entries + bytes(4))
    return path


def words(samples):
    return samples.astype(">u2").tobytes()


def refused(path, *phrases, pixel_range=None):
    with pytest.raises(deploytool.InputError) as error:
        read_bgr(path, pixel_range)
    return all(phrase in str(error.value) for phrase in ("--pixel-range", path.name, *phrases))


@pytest.mark.parametrize("suffix", [".png", ".tif", ".ppm"])
@pytest.mark.parametrize("bits", [8, 10, 12, 14, 15])
def test_fewer_bits_in_a_16_bit_file(colour, tmp_path, suffix, bits):
    path = saved(tmp_path / f"a{suffix}", np.round(colour / 255 * (2**bits - 1)).astype(np.uint16))
    assert refused(path, "bit depth")
    np.testing.assert_array_equal(read_bgr(path, (0, 2**bits - 1)), colour)


@pytest.mark.parametrize("suffix", [".png", ".tif", ".jp2"])
def test_all_16_bits_are_read_as_opencv_reads_them(colour, tmp_path, suffix):
    noise = np.random.default_rng(0).integers(0, 256, colour.shape, np.uint16)
    for samples in (colour * 256 + noise, colour * 257, np.full_like(colour, 300)):
        path = saved(tmp_path / f"a{suffix}", samples)
        for stated in (None, (0, 65535)):
            np.testing.assert_array_equal(read_bgr(path, stated), cv2.imread(path))


def test_a_dark_picture_that_was_widened_from_8_bits(colour, tmp_path):
    np.testing.assert_array_equal(read_bgr(saved(tmp_path / "a.png", colour // 16 * 257)), colour // 16)


def test_outliers_do_not_hide_a_narrow_range(colour, grey, tmp_path):
    random = np.random.default_rng(0)
    hot, saturated, stamped, thermal = colour * 16, colour * 16, colour * 64, 29000 + grey * 8
    hot[random.random(grey.shape) < 0.02] = 50000
    saturated[:60] = 65535
    stamped[:4] = random.integers(0, 65535, stamped[:4].shape)
    engine, bordered = thermal.copy(), np.pad(thermal, 40)
    engine[:50, :50] = np.linspace(31000, 64000, 50)
    opaque = np.dstack([colour * 16, np.full_like(grey, 65535)])
    for samples in (hot, saturated, stamped, thermal, engine, bordered, opaque):
        assert refused(saved(tmp_path / "a.png", samples))
    for suffix in (".png", ".tif"):
        np.testing.assert_array_equal(read_bgr(saved(tmp_path / f"a{suffix}", opaque), (0, 4095)), colour)


@pytest.mark.parametrize(
    ("kind", "low", "high"),
    [("u2", 29000, 31040), ("i2", -1000, 1040), ("i4", 0, 255_000), ("f4", 0, 1), ("f8", -20, 45.5)],
)
def test_a_stated_window(colour, grey, tmp_path, kind, low, high):
    for clean in (grey, colour):
        path = saved(tmp_path / "a.tif", (low + clean * ((high - low) / 255)).astype(kind))
        assert refused(path)
        assert refused(path, "no value within", pixel_range=(high + 1, high + 2))
        np.testing.assert_array_equal(read_bgr(path, (low, high)), as_bgr(clean))


def test_floats_with_alpha(colour, grey, tmp_path):
    path = saved(tmp_path / "a.tif", np.dstack([colour, grey]) / np.float32(255))
    np.testing.assert_array_equal(read_bgr(path, (0, 1)), colour)


def test_values_beyond_the_range(tmp_path, capfd):
    path = saved(tmp_path / "a.tif", np.array([[np.nan, -np.inf, -1, 0.5, 2, np.inf]], np.float32))
    assert read_bgr(path, (0, 1))[0, :, 0].tolist() == [0, 0, 0, 128, 255, 255]
    assert capfd.readouterr().err == ""  # OpenCV logs a mode that fails


def test_files_that_declare_their_depth(grey, tmp_path):
    def pgm(name, white, content):
        (tmp_path / name).write_bytes(b"P5\n# 1 2 3\n256 200\n%d\n" % white + content)
        return tmp_path / name

    bits = np.unpackbits(np.frombuffer(words(grey * 16), np.uint8)).reshape(-1, 16)[:, 4:]
    for path in (
        pgm("a.pgm", 4095, words(grey * 16)),
        tiff(tmp_path / "packed.tif", grey.shape, [np.packbits(bits).tobytes()], {258: [12]}),
        tiff(tmp_path / "tagged.tif", grey.shape, [words(grey * 16)], {281: [4095]}),
        tiff(tmp_path / "inverted.tif", grey.shape, [words(4095 - grey * 16)], {262: [0], 281: [4095]}),
    ):
        for stated in (None, (0, 4095)):
            np.testing.assert_array_equal(read_bgr(path, stated), as_bgr(grey))
    assert (
        np.abs(
            read_bgr(pgm("b.pgm", 127, (grey // 2).astype("u1").tobytes()))[..., 0] - grey.astype(int)
        ).max()
        <= 1
    )
    assert refused(pgm("thermal.pgm", 16383, words(7000 + grey * 4)), "bit depth of 14")


def test_a_12_bit_jpeg_2000(grey, tmp_path):
    # Samples are coded as offsets from the middle of their range, so only the header need change.
    Image.fromarray(grey * 16 + (2**15 - 2**11)).save(path := tmp_path / "a.jp2")
    content = bytearray(path.read_bytes())
    content[content.index(b"ihdr") + 14] = content[content.index(b"\xff\x4f\xff\x51") + 42] = 11
    path.write_bytes(content)
    np.testing.assert_array_equal(read_bgr(path), as_bgr(grey))


def test_a_tiff_of_separate_planes(colour, tmp_path):
    def planar(samples):
        planes = [words(samples[..., channel]) for channel in (2, 1, 0)]
        return tiff(tmp_path / "a.tif", colour.shape, planes, {262: [2], 277: [3], 284: [2]})

    np.testing.assert_array_equal(read_bgr(planar(colour * 257)), colour)
    assert refused(planar(colour * 16))
    assert refused(planar(colour * 16), "separate planes", pixel_range=(0, 4095))


@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_rotation_holds(grey, tmp_path, suffix):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(grey * 16)).save(tmp_path / f"a{suffix}", exif=exif)
    np.testing.assert_array_equal(read_bgr(tmp_path / f"a{suffix}", (0, 4095)), as_bgr(grey))


@pytest.fixture
def folders(scenes, tmp_path):
    """The same pictures in 8 bits, and all but one of them in 12."""
    for folder in ("8", "12"):
        (tmp_path / folder).mkdir()
        for number in (1, 2, 4):
            pixels = cv2.imread(str(scenes / f"00000{number}.png"))
            saved(
                tmp_path / folder / f"00000{number}.png",
                pixels * np.uint16(16) if folder == "12" and number > 1 else pixels,
            )
    return tmp_path / "8", tmp_path / "12"


@pytest.mark.parametrize("command", ["inspect", "predict", "verify", "diagnose", "tune"])
def test_every_command_and_its_pictures(cli, raw, exported, scenes, folders, tmp_path, command):
    page, config = tmp_path / "a.html", tmp_path / "c.toml"
    config.write_text("pixel-range = [0, 4095]")
    arguments = {
        "predict": ["--format", "images", "-o", tmp_path / "drawn"],
        "verify": [exported, "--conf", 0.9, "--html", page],
        "diagnose": ["--html", page],
        "tune": ["--labels", scenes / "instances.json", "--methods", "hard", "--ious", 0.5],
    }.get(command, [])

    def result(*options):
        document = cli(command, raw, *arguments, "--json", "--images", *options).out
        pictures = [path.read_bytes() for path in sorted(tmp_path.glob("drawn/*.png"))]
        pictures += (
            map(base64.b64decode, re.findall(r"base64,([\w+/=]+)", page.read_text())) if page.exists() else []
        )
        return re.sub(r'(?s)"path": [^\n]*|"pixel_range": (null|\[.*?])', "", document), pictures

    assert cli(command, raw, *arguments, "--images", folders[1]).refused("000002.png", "--pixel-range")
    document, pictures = result(folders[0])
    assert document
    assert pictures or command in ("inspect", "tune")
    assert result(folders[1], "--config", config) == (document, pictures)


def test_a_recording_knows_its_range(cli, raw, exported, folders, tmp_path):
    recording = deploytool.record(raw, folders[1], tmp_path / "r", pixel_range=(0, 4095)).path
    gate = ["verify", recording, exported, "--images", folders[1], "--pixel-range"]
    assert cli(*gate, "0,4095").status == 0
    assert cli(*gate, "0,5000").refused("recorded with --pixel-range 0,4095")


@pytest.mark.parametrize("text", ["4095", "9,9", "5,1", "0,inf", "a,b", "0,1,2", "", "-1e308,1e308"])
def test_a_range_that_makes_no_sense(cli, raw, scenes, text):
    assert cli("predict", raw, "--images", scenes, f"--pixel-range={text}").refused(
        "--pixel-range", "LOW,HIGH"
    )
