"""Images as people have them give the clean file's boxes, or an error that names the file."""

import os
import shutil
import struct
import zlib

import cv2
import numpy as np
import pytest
from PIL import Image

import deploytool
from deploytool.data.decoding import read_bgr
from deploytool.data.images import find_images


@pytest.fixture
def clean(scenes):
    return Image.open(scenes / "000002.png").crop((0, 0, 256, 200))


def turned(image, path):
    exif = Image.Exif()
    exif[0x0112] = 6
    image.transpose(Image.Transpose.ROTATE_90).save(
        path, exif=exif, lossless=True, **{"quality": 100, "subsampling": 0} if path.suffix == ".jpg" else {}
    )


FORMS = {
    **{f"turned.{suffix}": turned for suffix in ("jpg", "png", "webp", "tif")},
    "CMYK.JPEG": lambda image, path: image.convert("CMYK").save(path, quality=100),
    "cmyk.tiff": lambda image, path: image.convert("CMYK").save(path),
    "фото 写真 [1].PNG": lambda image, path: image.convert("RGBA").save(path),
    "16 bits.png": lambda image, path: cv2.imwrite(path, np.array(image)[..., ::-1] * np.uint16(257)),
    "named wrongly.jpg": lambda image, path: image.save(path, "PNG"),
}


@pytest.mark.parametrize("name", FORMS)
def test_each_form_has_the_same_pixels(clean, tmp_path, name):
    FORMS[name](clean, tmp_path / name)
    (file,) = find_images(tmp_path)
    assert np.abs(read_bgr(file.path)[..., ::-1] - np.array(clean, int)).mean() < 1


@pytest.mark.parametrize("mode", ["L", "LA", "P", "1"])
def test_grey_and_palettes(clean, tmp_path, mode):
    (image := clean.convert(mode)).save(tmp_path / "a.png")
    np.testing.assert_array_equal(read_bgr(tmp_path / "a.png")[..., ::-1], image.convert("RGB"))


def test_the_smallest_and_thinnest(cli, raw, exported, scenes, tmp_path):
    shutil.copy(scenes / "000002.png", tmp_path)
    for size in ((1, 1), (3000, 1), (2, 3000)):
        Image.new("RGB", size, "red").save(tmp_path / f"{size}.png")
    assert cli("verify", raw, exported, "--images", tmp_path, "--json").json["images"] == 4
    assert (
        cli("predict", exported, "--images", tmp_path, "--format", "images", "-o", tmp_path / ".out").status
        == 0
    )


def test_folders_globs_and_lists_find_the_same(scenes, tmp_path, monkeypatch):
    for folder in ("set [1]/a", "set [1]/b", "set [1]/__MACOSX"):
        (tmp_path / folder).mkdir(parents=True)
    root = tmp_path / "set [1]"
    for name in ("a/1.png", "b/1.png", "a/.DS_Store", "a/1.txt", "a/Thumbs.db", "__MACOSX/._1.png"):
        shutil.copy(scenes / "000002.png", root / name)
    (root / "a" / "loop").symlink_to(root)
    (root / "val.txt").write_text('./b/1.png \n\n"a\\1.png"\nb/1.png\n', "utf-8-sig", newline="\r\n")
    (root / "b" / "from here.txt").write_text("set [1]/a/1.png\n" + str(root / "b/1.png"))
    monkeypatch.chdir(tmp_path)
    for where in (
        root,
        "set [1]",
        "set*/?/*.png",
        "set*",
        "set [[]1]/**/*.png",
        "set [1]/**/1.png",
        root / "val.txt",
        root / "b" / "from here.txt",
    ):
        assert [file.name for file in find_images(where)] == ["a/1.png", "b/1.png"]
    (root / "b" / "1.png").unlink()
    with pytest.raises(deploytool.InputError, match=r"val\.txt.*b/1\.png"):
        find_images(root / "val.txt")


def huge_png(path):
    header = b"IHDR" + struct.pack(">IIBBBBB", 30_000, 30_000, 8, 2, 0, 0, 0)
    path.write_bytes(b"\x89PNG\r\n\x1a\n\0\0\0\r" + header + struct.pack(">I", zlib.crc32(header)))


def cut_jpeg(path):
    path.write_bytes(
        cv2.imencode(".jpg", np.random.default_rng(0).integers(0, 255, (99, 99, 3), np.uint8))[1][:5000]
    )


@pytest.mark.parametrize(
    ("name", "make", "cause"),
    [
        ("cut.jpg", cut_jpeg, "damaged"),
        ("empty.png", lambda path: path.touch(), "is empty"),
        ("gone.png", lambda path: path.symlink_to("nowhere"), "No such file"),
        ("unmounted", lambda path: path.symlink_to("nowhere"), "leads nowhere"),
        ("phone.HEIC", lambda path: path.write_bytes(b"ftypheic"), "not read"),
        ("huge.png", huge_png, "30000x30000"),
    ],
)
def test_an_unreadable_image_stops_the_gate(cli, raw, exported, scenes, tmp_path, name, make, cause):
    shutil.copy(scenes / "000002.png", tmp_path)
    make(tmp_path / name)
    assert cli("verify", raw, exported, "--images", tmp_path).refused(name, cause)


def test_a_folder_that_may_not_be_read(scenes, monkeypatch):
    def forbidden(_folder):
        raise PermissionError(13, "Permission denied")

    monkeypatch.setattr(os, "scandir", forbidden)  # root may read any
    for where in (scenes, scenes / "*.png"):
        with pytest.raises(deploytool.InputError, match="Permission denied"):
            find_images(where)
