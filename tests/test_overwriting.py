"""A command replaces its own earlier output, and nothing else."""

import json
import shutil

import cv2
import pytest

import deploytool
from deploytool.release.earlier import require_replaceable_engine


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def photos(scenes, tmp_path):
    (tmp_path / "photos" / "more").mkdir(parents=True)
    for name, number in (("a.jpg", 1), ("more/b.jpg", 2)):
        cv2.imwrite(tmp_path / "photos" / name, cv2.imread(scenes / f"00000{number}.png"))
    return tmp_path / "photos"


@pytest.mark.parametrize("form", ["yolo", "images"])
@pytest.mark.parametrize("output", ["out", "photos", "photos/out"])
def test_predict_runs_again(cli, exported, photos, tmp_path, form, output):
    command = ["predict", exported, "--images", photos, "--format", form, "-o", tmp_path / output]
    assert cli(*command, "--conf", 0.9999).status == 0
    without_boxes = contents(tmp_path)
    assert cli(*command).status == 0
    first = contents(tmp_path)
    assert (first.keys() == without_boxes.keys(), first == without_boxes) == (True, False)
    assert (cli(*command).status, contents(tmp_path)) == (0, first)


@pytest.mark.parametrize(
    "label", ["0 0.5 0.5 0.2 0.2 7\n", "0 0.500000 0.500000 0.200000 0.200000 0.900000\n", ""]
)
@pytest.mark.parametrize("edited", [False, True])
def test_labels_are_refused_before_the_model_is_opened(cli, exported, photos, tmp_path, label, edited):
    found, out = deploytool.predict(exported, photos), tmp_path / "out"
    (out / "more").mkdir(parents=True)
    if edited:
        deploytool.save_predictions(found, out, "yolo")
    (out / "more" / "b.txt").write_text(label)
    before = contents(tmp_path)
    assert cli("predict", "absent.onnx", "--images", photos, "--format", "yolo", "-o", out).refused("b.txt")
    with pytest.raises(deploytool.InputError, match="did not write"):
        deploytool.save_predictions(found, out, "yolo")
    assert contents(tmp_path) == before


def test_a_mask_is_not_drawn_over(cli, exported, scenes, tmp_path):
    mask = shutil.copy(scenes / "000003.png", tmp_path / "000001.png")
    assert cli("predict", exported, "--images", scenes, "--format", "images", "-o", tmp_path).refused(
        "000001.png"
    )
    assert contents(tmp_path) == {mask: (scenes / "000003.png").read_bytes()}


def test_a_folder_that_is_filled_in_parts_and_moved(cli, exported, scenes, tmp_path):
    def predict(images, folder):
        return cli(
            "predict", exported, "--images", scenes / images, "--format", "yolo", "-o", tmp_path / folder
        )

    assert "earlier run" not in predict("000001.png", "out").err
    assert "1 file of an earlier run" in predict("000002.png", "out").err
    (tmp_path / "out").rename(tmp_path / "moved")
    again = predict("00000[12].png", "moved")
    assert (again.status, again.err) == (0, "")


def test_two_images_with_one_stem(cli, photos, tmp_path):
    shutil.copy(photos / "a.jpg", photos / "a.png")
    assert cli("predict", "absent.onnx", "--images", photos, "--format", "yolo", "-o", tmp_path).refused(
        "both"
    )


@pytest.fixture
def writers(raw, exported, scenes, tmp_path):
    """Each output's name, and a command that takes its path last."""
    images = ["--images", scenes / "00000[12].png"]
    gate, tuned = (
        ["verify", raw, exported, *images],
        ["--labels", scenes / "instances.json", "--methods", "hard", "--ious", 0.5],
    )
    deploytool.save_predictions(deploytool.predict(exported, images[1]), tmp_path / "in.json")
    return {
        "results.json": ["predict", exported, *images, "-o"],
        "fused.json": ["fuse", tmp_path / "in.json", "-o"],
        "tuned.toml": ["tune", raw, *images, *tuned, "-o"],
        "config.pbtxt": ["export", raw, "--no-optimize", "-o", tmp_path / "m.onnx", "--triton-config"],
        "run.rec": ["record", exported, *images, "-o"],
        "verify.html": [*gate, "--html"],
        "tune.html": ["tune", raw, *images, *tuned, "--html"],
        "diagnose.html": ["diagnose", raw, *images, "--html"],
        "junit.xml": [*gate, "--junit"],
        "README.md": [*gate, "--markdown"],
        "stripped.onnx": ["export", exported, "--strip", "-o"],
    }


USERS_FILES = {
    "results.json": b'[{"image_id": 1, "category_id": 0, "bbox": [1.0, 2.0, 3.0, 4.0], "score": 0.5}]',
    "fused.json": b'{"name": "a package"}',
    "tuned.toml": b"conf = 0.3\n",
    "config.pbtxt": b'platform: "onnxruntime_onnx"\n',
    "run.rec": b"\x0a\x23\xd7\xce\0\0\0\0",
    "verify.html": b"<!DOCTYPE html><title>Home</title>",
    "tune.html": b"<html>",
    "diagnose.html": b"<html>",
    "junit.xml": b"<annotation><filename>a.jpg</filename></annotation>",
    "README.md": b"## About\n",
    "stripped.onnx": None,
}


@pytest.mark.parametrize("name", USERS_FILES)
def test_each_output_replaces_only_its_own(cli, raw, writers, tmp_path, name):
    path = tmp_path / name
    path.write_bytes(USERS_FILES[name] or raw.read_bytes())
    before = contents(tmp_path)
    assert cli(*writers[name], path).refused("would overwrite", name)
    assert contents(tmp_path) == before
    path.write_bytes(b"")
    assert [cli(*writers[name], path).status for _ in range(2)] == [0, 0]
    if path.suffix in (".toml", ".pbtxt", ".json"):
        own = path.read_bytes()
        path.write_bytes(own.replace(b"\n", b"\r\n"))
        assert cli(*writers[name], path).status == 0
        path.write_bytes(own.replace(b"0", b"1", 1))
        assert cli(*writers[name], path).refused("unedited")


def test_results_stay_plain_json(cli, exported, scenes, tmp_path):
    command = ["predict", exported, "--images", scenes / "000002.png", "--format", "coco"]
    cli(*command, "-o", tmp_path / "r.json")
    assert json.loads((tmp_path / "r.json").read_text()) == cli(*command).json != []


def test_another_tools_engine(cli, exported, tmp_path):
    (engine := tmp_path / "m.engine").write_bytes(b"ftrt\0\0\0\0")
    assert cli("build", exported, "-o", engine).refused("would overwrite a TensorRT engine")
    engine.write_text("version https://git-lfs.github.com/spec/v1\n")
    require_replaceable_engine(engine)
