"""Bad input gets a short error with the next step, and nothing is lost."""

import importlib.util
import os
import pickle

import pytest
import torch

import deploytool
from tests.builders import (
    CONFIG,
    FACTORY,
    contract_of,
    edited,
    to_onnx,
    to_torchscript,
    trained,
    with_contract,
)

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 7578962\n"


@pytest.fixture
def export(cli, tmp_path):
    """Exports over an earlier output, and checks that this survives."""
    folder = tmp_path / "release"
    folder.mkdir()
    (folder / "out.onnx").write_bytes(b"earlier")
    yield lambda *arguments: cli("export", "-o", folder / "out.onnx", *arguments)
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == {"out.onnx": b"earlier"}


@pytest.mark.parametrize("name", ["m.onnx", "m.torchscript", "m.pt2"])
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        (b"", "is empty"),
        (LFS_POINTER, "git lfs pull"),
        (b"<html>404</html>", "not a"),
    ],
    ids=["missing", "empty", "lfs", "html"],
)
def test_a_file_that_is_no_model(cli, export, exported, scenes, tmp_path, name, content, cause):
    model = tmp_path / name
    if content is not None:
        model.write_bytes(content)
    assert export(model).refused(name, cause)
    assert cli("inspect", model).refused(name, cause)
    assert cli("predict", model, "--images", scenes).refused(name, cause)
    assert cli("verify", exported, model, "--images", scenes).refused(name, cause)


@pytest.mark.parametrize("keep", [1, 2, 20, 5000, 200_000, -5, -4, -1])
def test_a_cut_file(export, raw, tmp_path, keep):
    (tmp_path / "m.onnx").write_bytes(raw.read_bytes()[:keep])
    assert export(tmp_path / "m.onnx").refused("cut short")


def test_a_cut_archive(export, tmp_path):
    path = to_torchscript(trained(), tmp_path / "m.torchscript")
    path.write_bytes(path.read_bytes()[:50_000])
    assert export(path).refused("cut short")


@pytest.mark.parametrize("flags", [[], ["--head", "yolov8"]])
def test_a_classifier(cli, export, tmp_path, flags):
    layers = torch.nn.Conv2d(3, 10, 3), torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten()
    model = to_onnx(torch.nn.Sequential(*layers), tmp_path / "m.onnx")
    assert export(model, *flags).refused("classifier")
    assert cli("inspect", model, *flags).refused("classifier")


@pytest.mark.parametrize(
    "flags",
    [
        ["--conf", 1],
        ["--conf", 25],
        ["--conf", -0.1],
        ["--conf", "nan"],
        ["--iou", 1.5],
        ["--max-det", 0],
        ["--max-det", 10**9],
        ["--nms", "fast"],
        ["--iou", 0.5, "--nms", "none"],
        ["--target", "coreml"],
        ["--preprocess", "none"],
        ["--input-shape", "3,640,640"],
        ["--input-shape", "0,640"],
        ["--weights", "w.pt"],
        ["--dynamic", "size"],
    ],
    ids=str,
)
def test_an_impossible_option(export, raw, flags):
    assert export(raw, *flags).refused(flags[0])


def test_no_images(cli, raw, exported, tmp_path):
    (tmp_path / "notes.txt").write_text("no image")
    assert cli("verify", raw, exported, "--images", tmp_path).refused("no images")
    assert cli("predict", exported, "--images", tmp_path / "nowhere").refused("does not exist")


def test_a_checkpoint_is_never_unpickled(export, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"model": Trap()}, tmp_path / "best.pt")
    (tmp_path / "old.pth").write_bytes(pickle.dumps(Trap(), protocol=2))
    for name in ("best.pt", "old.pth"):
        assert export(tmp_path / name).refused("--weights", "ultralytics:")
        assert export(FACTORY, "--weights", tmp_path / name).refused("pickled objects")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("def other(): pass", "no attribute 'make'"),
        ("def make(size): pass", "missing 1 required"),
        ("def make(): return 3", "gave a int"),
        ("import sys; sys.exit(0)", "SystemExit"),
    ],
)
def test_a_factory_that_makes_no_model(export, tmp_path, source, cause):
    (tmp_path / "net.py").write_text(source)
    assert export(f"{tmp_path / 'net.py'}:make").refused(cause)


def test_weights_of_another_model(export, tmp_path):
    torch.save(torch.nn.Linear(2, 2).state_dict(), tmp_path / "other.pt")
    assert export(FACTORY, "--config", CONFIG, "--weights", tmp_path / "other.pt").refused("do not fit")


def test_no_input_is_overwritten(cli, raw, tmp_path):
    (tmp_path / "labels").write_text("a\nb\nc")
    assert cli("export", raw, "--names", tmp_path / "labels", "-o", tmp_path / "labels").refused("overwrite")
    (tmp_path / "link.onnx").symlink_to(raw)
    assert cli("export", raw, "-o", tmp_path / "link.onnx").refused("overwrite an input")


@pytest.mark.parametrize(
    ("failure", "status"), [(OSError(28, "No space left on device"), 2), (KeyboardInterrupt, 130)]
)
def test_a_write_that_fails_leaves_the_old_file(export, raw, monkeypatch, failure, status):
    def fail(_descriptor):
        raise failure

    monkeypatch.setattr(os, "fsync", fail)
    assert export(raw).status == status


def test_a_crash_is_neither_a_pass_nor_a_failed_gate(export, raw, monkeypatch):
    monkeypatch.setattr("deploytool.release.export.spliced_and_checked", None)
    outcome = export(raw)
    assert (outcome.status, "internal error" in outcome.err) == (4, True)


def test_a_missing_runtime(cli, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda _name: None)
    assert cli("inspect", FACTORY).refused("needs torch", "pip install", status=3)


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"format_version": 4}, "upgrade"), ({"head": 3}, "damaged"), ({"format_version": "x"}, "damaged")],
)
def test_a_contract_that_cannot_be_read(cli, raw, exported, scenes, tmp_path, change, cause):
    model = edited(exported, tmp_path / "m.onnx", with_contract(contract_of(exported) | change))
    assert cli("verify", raw, model, "--images", scenes).refused(cause)


def test_the_api_raises_what_the_cli_prints(raw, tmp_path):
    with pytest.raises(deploytool.InputError, match="--confidence"):
        deploytool.export(raw, tmp_path / "out.onnx", confidence=0.3)


def test_labels_lists_photos_and_checkpoints_are_spared(cli, exported, scenes, tmp_path):
    kept = {
        "a.txt": b"0 .5 .5 .1 .1",
        "list.txt": b"a.jpg",
        "l.json": b'{"annotations": []}',
        "best.pt": b"PK",
    }
    kept |= dict.fromkeys(["a.jpg", "a.png"], (scenes / "000002.png").read_bytes())
    for name, content in kept.items():
        (tmp_path / name).write_bytes(content)
    images = [exported, "--images", tmp_path / "list.txt"]
    for form in ("yolo", "images"):
        assert cli("predict", *images, "--format", form, "-o", tmp_path).refused("another folder")
        assert [cli("predict", *images, "--format", form, "-o", tmp_path / ".new").status for _ in "12"] == [
            0,
            0,
        ]
    for name in ("list.txt", "l.json"):
        assert cli("predict", *images, "--format", "coco", "-o", tmp_path / name).refused("overwrite")
        assert cli("record", *images, "-o", tmp_path / name).refused("overwrite")
    assert cli("export", exported, "--replace", "-o", tmp_path / "best.pt").refused("another kind")
    assert {name: (tmp_path / name).read_bytes() for name in kept} == kept


def test_paths_that_cannot_be_meant(cli, raw, scenes, tmp_path):
    assert "it is empty" in cli("predict", raw, "--images", "").err
    assert cli("export", raw, "-o", tmp_path / ("x" * 300)).refused("too long")
    (tmp_path / "r.json").touch(0o600)
    cli("predict", raw, "--images", scenes / "000002.png", "-o", tmp_path / "r.json")
    assert (tmp_path / "r.json").stat().st_mode & 0o777 == 0o600
