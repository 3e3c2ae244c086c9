import json
import shutil

import cv2
import numpy as np
import pytest

import deploytool
from models.scenes import write_scenes
from tests.builders import WEIGHTS, average_precision


def boxes(model, images, **options):
    return [image.detections for image in deploytool.predict(model, images, **options).images]


def test_the_reference_detector_is_small_and_trained(cli, exported, tmp_path):
    write_scenes(tmp_path, count=100, seed=2)
    labels, results = tmp_path / "instances.json", tmp_path / "results.json"
    assert cli("predict", exported, "--images", tmp_path, "--labels", labels, "-o", results).status == 0
    assert average_precision(labels, results)[0] > 0.75
    assert WEIGHTS.stat().st_size < 600_000


def test_a_raw_model_gets_the_reference_nms_and_none_shows_its_doubles(raw, exported, scenes):
    final = boxes(exported, scenes)
    for ours, theirs in zip(final, boxes(raw, scenes), strict=True):
        np.testing.assert_allclose(ours.boxes_xyxy, theirs.boxes_xyxy, atol=1e-3)
    assert sum(map(len, boxes(raw, scenes, nms="none"))) > 3 * sum(map(len, final))


@pytest.mark.parametrize(
    ("preprocess", "shape"), [("yolo", (300, 900)), ("yolo", (900, 300)), ("stretch", (800, 900))]
)
def test_boxes_come_back_in_the_pixels_of_the_picture(raw, tmp_path, preprocess, shape):
    picture = np.full((*shape, 3), 60, np.uint8)
    cv2.rectangle(picture, (110, 130), (250, 270), (40, 90, 240), cv2.FILLED)
    cv2.imwrite(str(tmp_path / "one.png"), picture)
    (found,) = boxes(raw, tmp_path, preprocess=preprocess)
    np.testing.assert_allclose(found.boxes_xyxy[0], [110, 130, 250, 270], atol=7)


def test_the_formats_hold_the_same_boxes(cli, exported, scenes, tmp_path):
    arguments = ["predict", exported, "--images", scenes / "000002.png"]
    (image,) = cli(*arguments, "--json").json["images"]
    coco = cli(*arguments, "--format", "coco").json
    cli(*arguments, "--format", "yolo", "-o", tmp_path)
    yolo = np.loadtxt(tmp_path / "000002.txt")
    xyxy = np.array([each["xyxy"] for each in image["detections"]])
    sizes = xyxy[:, 2:] - xyxy[:, :2]
    np.testing.assert_allclose([each["bbox"] for each in coco], np.hstack([xyxy[:, :2], sizes]), atol=2e-3)
    np.testing.assert_allclose(yolo[:, 1:5] * 256, np.hstack([xyxy[:, :2] + sizes / 2, sizes]), atol=2e-3)
    assert [each["category_id"] for each in coco] == yolo[:, 0].tolist()
    assert {each["image_id"] for each in coco} == {2}


def test_before_and_after_pictures(cli, raw, exported, scenes, tmp_path):
    cli(
        "predict",
        exported,
        "--images",
        scenes / "000004.png",
        "--before",
        raw,
        "--format",
        "images",
        "-o",
        tmp_path,
    )
    picture = cv2.imread(str(tmp_path / "000004.png"))
    plain = cv2.imread(str(scenes / "000004.png")).repeat(2, 0).repeat(2, 1)
    before, after = ((panel != plain).any(2).sum() for panel in (picture[-512:, :512], picture[-512:, -512:]))
    assert before > after > 1000


def test_pictures_never_replace_their_originals(cli, exported, scenes, tmp_path):
    original = (scenes / "000002.png").read_bytes()
    (tmp_path / "a.png").write_bytes(original)
    assert cli("predict", exported, "--images", tmp_path, "--format", "images", "-o", tmp_path).refused(
        "overwrite"
    )
    assert (tmp_path / "a.png").read_bytes() == original


def test_nested_folders_and_stray_files(exported, scenes, tmp_path):
    for name in ("a [1]/1.PNG", "б/1.png"):
        (tmp_path / name).parent.mkdir()
        shutil.copy(scenes / "000002.png", tmp_path / name)
    for stray in (".DS_Store", "б/._1.png", "б/1.txt"):
        (tmp_path / stray).write_text("not an image")
    assert [image.image_id for image in deploytool.predict(exported, tmp_path).images] == [
        "a [1]/1.PNG",
        "б/1.png",
    ]


def test_ids_come_from_the_labels(cli, raw, exported, scenes, tmp_path):
    categories = [
        {"id": id_, "name": name} for id_, name in ((30, "circle"), (10, "square"), (20, "triangle"))
    ]
    labels = tmp_path / "labels.json"
    labels.write_text(
        json.dumps({"images": [{"id": 77, "file_name": "val/000002.png"}], "categories": categories})
    )
    arguments = ["--images", scenes / "000002.png", "--labels", labels, "--format", "coco"]
    classes = boxes(exported, scenes / "000002.png")[0].classes
    by_name, by_order = cli("predict", exported, *arguments).json, cli("predict", raw, *arguments).json
    assert [each["category_id"] for each in by_name] == [(30, 10, 20)[kind] for kind in classes]
    assert [each["category_id"] for each in by_order] == [(10, 20, 30)[kind] for kind in classes]
    assert by_name[0]["image_id"] == 77
    assert cli("predict", raw, *arguments, "--names", "a,b,c").refused("no category called 'a'")
    assert cli("predict", raw, "--images", scenes, "--labels", labels).refused("000001.png")


def test_built_in_settings_can_be_narrowed_but_not_changed(cli, raw, exported, scenes):
    narrow = {"conf": 0.9, "max_det": 4}
    assert list(map(len, boxes(exported, scenes, **narrow))) == list(map(len, boxes(raw, scenes, **narrow)))
    for flags in (["--conf", 0.1], ["--iou", 0.6], ["--agnostic"], ["--max-det", 500]):
        assert cli("predict", exported, "--images", scenes, *flags).refused("built into")
