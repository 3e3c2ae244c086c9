"""Ultralytics' other tasks and heads, untrained, against its own post-processing."""

import shutil

import cv2
import numpy as np
import onnx
import pytest
import torch
from ultralytics import RTDETR, YOLO
from ultralytics.utils.metrics import batch_probiou

import deploytool
from deploytool.boxes.geometry import iou

pytestmark = pytest.mark.filterwarnings("ignore")
SIDE, CONF, SHARE = 256, 0.1, 0.05
HEADS = {
    "yolo11n": "yolov8",
    "yolo11n-seg": "yolov8-seg",
    "yolo11n-pose": "yolov8-pose",
    "yolo11n-obb": "yolov8-obb",
}


@pytest.fixture(scope="module")
def picture(scenes, tmp_path_factory):
    path = tmp_path_factory.mktemp("picture") / "wide.png"
    cv2.imwrite(str(path), cv2.imread(str(scenes / "000004.png"))[32:224].repeat(2, 0).repeat(2, 1))
    return path


@pytest.fixture(scope="module")
def exported(checkpoint_of, tmp_path_factory):
    made = {}

    def export(name, **options):
        if (key := (name, str(options))) not in made:
            theirs = YOLO(checkpoint_of(name, SHARE)).export(
                format="onnx", imgsz=SIDE, simplify=False, **options
            )
            made[key] = shutil.move(theirs, tmp_path_factory.mktemp("theirs") / "m.onnx")
        return made[key]

    return export


def anonymous(source, path):
    model = onnx.load(source)
    del model.metadata_props[:]
    onnx.save(model, path)
    return path


def assert_same_as_theirs(ours, theirs):
    found = ours.detections
    if theirs.obb is not None:
        table = theirs.obb.data.numpy()
        # In their one pass, a box that was dropped still suppresses others.
        rows = [np.abs(found.scores - score).argmin() for score in table[:, 5]]
        assert 0.7 * len(found) <= len(set(rows)) == len(table) > 3
        x1, y1, x2, y2, angle = found.shapes[rows].T
        np.testing.assert_allclose(
            np.c_[(x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1, angle], table[:, :5], atol=0.05
        )
        np.testing.assert_allclose(
            iou(found.shapes[rows, None], found.shapes[rows[1:]])[0],
            batch_probiou(table[:1, :5], table[1:, :5])[0],
            atol=1e-3,
        )
        return
    if theirs.masks is not None:  # they leave out a box whose mask is empty
        rows = [np.abs(found.scores - score).argmin() for score in theirs.boxes.conf.numpy()]
        masks = np.array([mask.pixels() for mask in ours.masks])
        assert np.delete(masks, rows, 0).sum() < 0.01 * masks.sum()
        found, own, other = found[rows], masks[rows], theirs.masks.data.numpy() > 0
        assert (own & other).sum() / (own | other).sum() > 0.95
    assert len(found) == len(theirs.boxes) > 3
    np.testing.assert_allclose(
        np.c_[found.boxes_xyxy / 500, found.scores, found.classes],
        theirs.boxes.data / torch.tensor([500] * 4 + [1, 1]),
        atol=2e-4,
    )
    if theirs.keypoints is not None:  # they clip them to the picture
        np.testing.assert_allclose(
            found.extras["keypoints"].clip(0, [512, 384, 1]), theirs.keypoints.data, atol=0.05
        )


@pytest.mark.parametrize("name", HEADS)
def test_their_export_gives_their_results_and_they_read_ours(exported, picture, tmp_path, name):
    raw, packed = exported(name), tmp_path / "out.onnx"
    bare = anonymous(raw, tmp_path / "bare.onnx")
    assert (
        deploytool.export(bare, tmp_path / "four.onnx", conf=CONF, iou=0.7).contract.head.name == HEADS[name]
    )
    (ours,) = deploytool.predict(tmp_path / "four.onnx", picture).images
    options = {"conf": CONF, "retina_masks": True}
    assert_same_as_theirs(ours, YOLO(raw, task=YOLO(f"{name}.yaml").task).predict(picture, **options)[0])
    for source in (raw, bare):
        deploytool.export(source, packed, conf=CONF, iou=0.7, outputs="packed")
        (theirs,) = YOLO(packed).predict(picture, **options)
        assert_same_as_theirs(ours, theirs)
        assert theirs.obb is None or len(theirs.obb) == len(ours.detections)


@pytest.mark.parametrize("name", [*HEADS][1:])
def test_a_checkpoint_with_extras_passes_the_gate(checkpoint_of, exported, scenes, tmp_path, name):
    source = f"ultralytics:{checkpoint_of(name, SHARE)}"
    done = deploytool.export(source, tmp_path / "out.onnx", input_shape=[SIDE], dynamic="all")
    # Their own embedded NMS for oriented boxes is the approximation.
    theirs = [] if "obb" in name else [exported(name, nms=True)]
    for comparison in deploytool.verify(source, [done.path, *theirs], scenes, input_shape=[SIDE]).comparisons:
        assert (comparison.findings, comparison.counts.matched > 20) == ((), True)
        assert comparison.not_verified == (*["decoding"] * ("obb" in name), "preprocessing")


@pytest.mark.parametrize("task", ["", "-seg", "-pose", "-obb"])
def test_an_end_to_end_head_gives_their_results_without_nms(exported, picture, tmp_path, task):
    raw = exported(f"yolo26n{task}", nms=False)
    done = deploytool.export(raw, tmp_path / "out.onnx", conf=CONF)
    assert (done.contract.head.name, done.contract.suppression.nms) == (f"yolov10{task}", "none")
    assert deploytool.inspect(anonymous(raw, tmp_path / "bare.onnx")).reading.head == done.contract.head
    (theirs,) = YOLO(raw, task=YOLO(f"yolo26n{task}.yaml").task).predict(
        picture, conf=CONF, retina_masks=True
    )
    assert_same_as_theirs(deploytool.predict(done.path, picture).images[0], theirs)


def test_their_rt_detr_gives_their_results(picture, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    raw = RTDETR("rtdetr-l.yaml").export(format="onnx", imgsz=SIDE, simplify=False)
    done = deploytool.export(raw, tmp_path / "out.onnx", conf=0.01)
    assert (done.contract.head.name, done.contract.preprocess.resize) == ("rtdetr", "stretch")
    theirs = YOLO(raw, task="detect").predict(picture, conf=0.01)[0].boxes.data.numpy()
    ours = deploytool.predict(done.path, picture).images[0].detections
    assert len(ours) == len(theirs) > 3
    np.testing.assert_allclose(ours.scores, theirs[:, 4], atol=1e-4)
    assert (iou(ours.boxes_xyxy[:, None], theirs[:, :4].clip(0, [512, 384] * 2)).max(1) > 0.99).mean() > 0.9
