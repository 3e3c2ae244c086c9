"""Paths that the system refuses, files of the wrong kind, odd names, closed pipes and process pools."""

import gzip
import multiprocessing
import os
import pickle
import shutil
import sys
import tarfile
import zipfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from xml.etree import ElementTree

import cv2
import numpy as np
import onnx
import pytest
from PIL import Image

import deploytool
from tests.test_process import finished

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="they rely on Linux's paths and pipes")


@pytest.fixture
def calls(raw, exported, scenes, tmp_path):
    """A valid call of each function, with every path that it takes."""
    image, labels, results = scenes / "000002.png", scenes / "instances.json", tmp_path / "r.json"
    predictions = deploytool.predict(exported, image)
    deploytool.save_predictions(predictions, results)
    (names := tmp_path / "names.txt").write_text("circle\nsquare\ntriangle")
    sample = {"images": image, "labels": labels, "names": names}
    reports = {"html": tmp_path / "a.html", "junit": tmp_path / "a.xml", "markdown": tmp_path / "a.md"}
    return {
        "inspect": {"model": raw, "images": image, "names": names},
        "export": {"model": raw, "output": tmp_path / "o.onnx", "triton_config": tmp_path / "c.pbtxt"},
        "build": {"model": exported, "output": tmp_path / "o.engine", "timing_cache": tmp_path / "cache"},
        "verify": {"reference": raw, "candidates": exported, **sample},
        "record": {"model": exported, "images": image, "output": tmp_path / "o.rec"},
        "predict": {"model": exported, "before": raw, **sample},
        "diagnose": {"model": raw, **sample},
        "tune": {"model": raw, "output": tmp_path / "o.toml", **sample},
        "fuse": {"results": results, "output": tmp_path / "o.json"},
        "save_predictions": {"predictions": predictions, "output": results},
        "save_reports": {"verdict": deploytool.verify(raw, exported, image), **reports},
    }


def test_every_path_of_every_function(calls, tmp_path, monkeypatch):
    def locked(call):
        def refusing(path, *arguments, **options):
            if "/locked/" in str(path):
                raise PermissionError(13, "Permission denied", str(path))
            return call(path, *arguments, **options)

        return refusing

    for owner, name in ((os, "stat"), (Path, "stat"), (Path, "open")):  # root may use any
        monkeypatch.setattr(owner, name, locked(getattr(owner, name)))
    (tmp_path / "loop").symlink_to("loop")
    assert set(calls) == {name for name in deploytool.__all__ if name.islower()}
    causes = {
        "a\0b": "NUL",
        "\ud800": "NUL",
        "x" * 300: "too long|not exist",
        "locked": "denied|not exist",
        "loop": "links|not exist",
    }
    for function, arguments in calls.items():
        for name in (name for name, value in arguments.items() if isinstance(value, Path)):
            for folder, cause in causes.items():
                with pytest.raises(deploytool.InputError, match=cause):
                    getattr(deploytool, function)(
                        **arguments | {name: tmp_path / folder / arguments[name].name}
                    )


@pytest.mark.parametrize("key", ["images", "labels", "names", "weights", "output", "before"])
def test_a_nul_in_a_config(cli, raw, scenes, tmp_path, key):
    values = {"images": scenes, "output": "out", "format": "images", key: r"a\u0000b"}
    (tmp_path / "c.toml").write_text("".join(f'{name} = "{value}"\n' for name, value in values.items()))
    assert cli("predict", raw, "--config", tmp_path / "c.toml").refused("NUL")


def test_results_and_errors_come_back_from_a_pool(calls):
    names = [name for name in calls if name != "build"]
    calls["tune"] |= {"methods": ["hard"], "ious": [0.5]}
    calls["save_predictions"]["output"] = calls["fuse"]["output"]
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        results = {name: pool.submit(getattr(deploytool, name), **calls[name]).result() for name in names}
        error = pool.submit(deploytool.inspect, "x" * 300).exception()
    assert results["verify"].comparisons[0].counts == calls["save_reports"]["verdict"].comparisons[0].counts
    assert len(results["predict"].images[0].detections) == results["fuse"].boxes > 0
    assert (type(error), "too long" in error.problem) == (deploytool.InputError, True)


@pytest.mark.parametrize(("conf", "status"), [("0.25", 0), ("0.9", 1), ("7", 2)])
def test_a_closed_pipe_changes_no_status(raw, exported, scenes, tmp_path, conf, status):
    reader, writer = os.pipe()
    os.close(reader)
    gate = ["verify", raw, exported, "--images", scenes / "000002.png", "--conf", conf]
    assert finished(*gate, "--junit", tmp_path / "a.xml", stdout=writer, stderr=writer)[0] == status
    os.close(writer)
    assert (tmp_path / "a.xml").exists() == (status < 2)


def test_streams_that_are_closed_from_the_start(raw):
    assert finished("inspect", raw, "--strict", prelude="sys.stdout = sys.stderr = None")[0] == 1


def video(path):
    writer = cv2.VideoWriter(path, cv2.VideoWriter.fourcc(*"mp4v"), 5, (64, 64))
    writer.write(np.zeros((64, 64, 3), np.uint8))
    writer.release()


def archive(path):
    with zipfile.ZipFile(path, "w") as file:
        file.writestr("a.txt", "text")


def tar(path):
    with tarfile.open(path, "w") as file:
        file.add(__file__, "a.py")


KINDS = {
    "a.mp4": (video, "an MP4 video"),
    "a.avi": (video, "an AVI video"),
    "a.mkv": (video, "Matroska"),
    "a.pdf": (lambda path: Image.new("1", (8, 8)).save(path), "a PDF document"),
    "a.zip": (archive, "a ZIP archive"),
    "a.tar": (tar, "a tar archive"),
    "a.gz": (lambda path: path.write_bytes(gzip.compress(b"text")), "a compressed archive"),
    "a.npy": (lambda path: np.save(path, [1]), "a NumPy array"),
    "a.json": (lambda path: path.write_text('{"images": []}'), "a JSON file"),
    "a.jpg": (lambda path: path.write_text("<!doctype html><title>404</title>"), "a web page"),
    "a.pt": (lambda path: path.write_text("<html>Sign in"), "a web page"),
}


@pytest.mark.parametrize("name", KINDS)
def test_a_file_of_the_wrong_kind_is_named(cli, exported, tmp_path, name):
    make, kind = KINDS[name]
    make(tmp_path / name)
    for images in (tmp_path / name, tmp_path, tmp_path / "a.*"):
        assert cli("predict", exported, "--images", images).refused(name, kind)
    assert cli("inspect", tmp_path / name).refused(name, kind)


def test_a_model_and_an_image_in_each_others_place(cli, exported, scenes, tmp_path):
    assert cli("inspect", scenes / "000002.png").refused("a PNG image")
    assert cli("predict", exported, "--images", exported).refused("an ONNX model")
    (tmp_path / "m.model").write_bytes(pickle.dumps({}))
    assert cli("inspect", tmp_path / "m.model").refused("checkpoint")


def test_a_model_whose_path_is_not_utf8(cli, raw, scenes, tmp_path):
    onnx.save(onnx.load(raw), tmp_path / "m.onnx", save_as_external_data=True, location="m.data")
    (folder := tmp_path / "caf\udce9").mkdir()
    shutil.move(tmp_path / "m.data", folder)
    model, image = shutil.move(tmp_path / "m.onnx", folder / "\udce9.onnx"), scenes / "000002.png"
    out = deploytool.export(model, folder / "\udce9 out.onnx", optimize=False).path
    recording = deploytool.record(out, image, tmp_path / "r").path
    assert deploytool.verify(model, recording, image).passed
    deploytool.export(model, out, optimize=False, conf=0.5)
    assert cli("verify", model, recording, "--images", image).refused("stale")


def test_odd_class_names_are_read_back(cli, raw, scenes, tmp_path):
    names, image = ['a, "b"\\', "<c>&\x01\n#", "猫\x7f"], scenes / "000002.png"
    (tmp_path / "images").mkdir()
    image = shutil.copy(image, tmp_path / "images" / "caf\udce9 <\x01>.png")
    deploytool.save_predictions(deploytool.predict(raw, image), tmp_path / "labels", "yolo")
    (label,) = tmp_path.glob("labels/*.txt")
    np.savetxt(label, np.loadtxt(label)[:, :5], "%g")
    (tmp_path / "data.yaml").write_text("nc: 3")
    options = {"names": names, "class_group": [[0, 1]], "methods": ["hard"], "ious": [0.5]}
    deploytool.tune(raw, image, tmp_path / "data.yaml", tmp_path / "t.toml", **options)
    assert cli("export", raw, "-o", tmp_path / "m.onnx", "--config", tmp_path / "t.toml").status == 0
    recording = deploytool.record(tmp_path / "m.onnx", image, tmp_path / "r").path
    settings = deploytool.predict(recording, image).settings
    assert (list(settings.names), settings.suppression.class_group) == (names, ((0, 1),))
    deploytool.save_reports(deploytool.verify(raw, recording, image, conf=0.01), junit=tmp_path / "a.xml")
    assert ElementTree.parse(tmp_path / "a.xml").find(".//failure") is not None
    assert cli("inspect", raw, "--names", "caf\udce9,b,c").refused("UTF-8")
