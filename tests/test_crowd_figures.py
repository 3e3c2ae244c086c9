"""The figures of `tune` and `verify --labels` on an image with more objects than COCO counts."""

import json
import tracemalloc

import cv2
import numpy as np
import pytest

import deploytool
from deploytool.boxes.detections import Detections
from deploytool.boxes.hits import Objects, find_hits
from deploytool.boxes.precision import Sample
from tests.builders import FACTORY, WEIGHTS, average_precision

TILES, FEW = 8, {"methods": ["hard"], "ious": [0.45]}


@pytest.fixture(scope="module")
def crowd(scenes, tmp_path_factory):
    """A model, a folder with one mosaic of scenes, and its labels."""
    folder, coco = tmp_path_factory.mktemp("crowd"), json.loads((scenes / "instances.json").read_text())
    picture, objects = np.zeros((256 * TILES, 256 * TILES, 3), np.uint8), []
    for place, (row, column) in enumerate(np.ndindex(TILES, TILES)):
        image, left, top = coco["images"][place % len(coco["images"])], 256 * column, 256 * row
        picture[top : top + 256, left : left + 256] = cv2.imread(scenes / image["file_name"])
        objects += [
            own | {"image_id": 1, "bbox": np.add(own["bbox"], [left, top, 0, 0]).tolist()}
            for own in coco["annotations"]
            if own["image_id"] == image["id"]
        ]
    cv2.imwrite(folder / "1.png", picture)
    coco |= {
        "images": [{"id": 1, "file_name": "1.png"}],
        "annotations": [own | {"id": id_} for id_, own in enumerate(objects, 1)],
    }
    (folder / "labels.json").write_text(json.dumps(coco))
    model = deploytool.export(FACTORY, folder / "out.onnx", weights=WEIGHTS, input_shape=[256 * TILES]).path
    return model, folder, folder / "labels.json"


def by_pycocotools(model, crowd, max_dets, path):
    deploytool.save_predictions(deploytool.predict(model, crowd[1], labels=crowd[2]), path)
    return average_precision(crowd[2], path, max_dets)


def test_the_default_limit_is_raised_and_every_box_counts(cli, crowd, tmp_path):
    model, images, labels = crowd
    done = deploytool.tune(*crowd, **FEW)
    best, objects = done.recommended, len(json.loads(labels.read_text())["annotations"])
    assert done.ap_max_dets == done.config["max_det"] > objects == done.most_objects > 300
    assert done.current_point.boxes == 300 < best.chosen.boxes
    out = deploytool.export(model, tmp_path / "out.onnx", replace=True, **done.config | {"conf": 0.001}).path
    expected = by_pycocotools(out, crowd, done.ap_max_dets, tmp_path / "r.json")
    assert (best.ap, best.ap50, best.ap75) == pytest.approx(expected, abs=1e-6)
    assert best.ap50 > average_precision(labels, tmp_path / "r.json", 100)[1] + 0.05

    deploytool.save_reports(done, html=tmp_path / "t.html")
    page = (tmp_path / "t.html").read_text()
    assert f"maxDets={done.ap_max_dets}, not its default 100" in page
    assert f"--max-det {done.ap_max_dets}</h1>" in page

    deploytool.export(model, tmp_path / "raw.onnx", strip=True)
    accuracy = cli(
        "verify", tmp_path / "raw.onnx", out, "--images", images, "--labels", labels, "--json"
    ).json["comparisons"][0]["accuracy"]
    assert accuracy["ap_max_dets"] == done.ap_max_dets
    assert tuple(accuracy["candidate"].values()) == pytest.approx(expected, abs=1e-6)


def test_a_stated_limit_is_kept_and_its_loss_is_said(crowd):
    done = deploytool.tune(*crowd, max_det=300, **FEW)
    assert done.ap_max_dets == done.config["max_det"] == 300
    assert any("--max-det 300 loses boxes" in warning for warning in done.warnings)


def test_ordinary_labels_are_counted_as_coco_does(raw, scenes):
    done = deploytool.tune(raw, scenes / "000001.png", scenes / "instances.json", max_det=2000, **FEW)
    assert done.ap_max_dets == 100


def test_memory_grows_with_the_objects_and_not_with_their_pairs():
    corners = 20.0 * np.array(list(np.ndindex(100, 100)))
    boxes, one = np.hstack([corners, corners + 15]), np.zeros(1, np.intp)
    classes = np.zeros(len(boxes), np.intp)
    objects = [Objects(boxes, classes, classes > 0)]
    found = Detections(boxes.astype(np.float32), np.linspace(1, 0.5, len(boxes), dtype=np.float32), classes)
    tracemalloc.start()
    hits = find_hits([found], objects, one, one)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert Sample(objects, one, one, max_det=len(boxes)).average_precisions(hits) == pytest.approx(1)
    assert peak < 100e6  # one number for each pair would take 800 MB
