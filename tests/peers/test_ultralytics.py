"""Real Ultralytics and torchvision graphs. Their models are built from their descriptions, untrained."""

import shutil
from functools import partial

import cv2
import numpy as np
import onnx
import pytest
import torch
import torchvision
from torchvision.models import detection
from ultralytics import YOLO

import deploytool
from deploytool.runtimes.sources import open_models
from deploytool.spec.options import Request
from models.detector import Detector

pytestmark = pytest.mark.filterwarnings("ignore")
SIDE = 256


@pytest.fixture(scope="module")
def checkpoint(checkpoint_of):
    return checkpoint_of("yolo11n")


def their_export(source, path, **options):
    return shutil.move(YOLO(source).export(format="onnx", imgsz=SIDE, **options), path)


def stripped(path):
    model = onnx.load(path)
    del model.metadata_props[:]
    onnx.save(model, path)
    return path


@pytest.mark.parametrize(
    "options", [{}, {"dynamic": "all", "multi_label": True}, {"agnostic": True}], ids=str
)
def test_a_checkpoint_gives_the_boxes_of_their_own_postprocessing(checkpoint, scenes, tmp_path, options):
    source = f"ultralytics:{checkpoint}"
    done = deploytool.export(source, tmp_path / "out.onnx", input_shape=[SIDE], **options)
    assert (done.contract.suppression.iou, len(done.contract.names), done.dropped_outputs) == (0.7, 80, ())
    (comparison,) = deploytool.verify(source, done.path, scenes).comparisons
    assert (comparison.findings, comparison.not_verified) == ((), ("preprocessing",))
    assert comparison.counts.matched > 20


def test_predict_agrees_with_theirs_on_a_picture_that_is_not_square(checkpoint, scenes, tmp_path):
    picture = tmp_path / "wide.png"
    cv2.imwrite(str(picture), cv2.resize(cv2.imread(str(scenes / "000004.png")), (701, 433)))
    raw = their_export(checkpoint, tmp_path / "raw.onnx")
    deploytool.export(raw, tmp_path / "out.onnx", conf=0.02)
    ours = deploytool.predict(tmp_path / "out.onnx", picture).images[0].detections
    theirs = YOLO(raw, task="detect").predict(picture, conf=0.02)[0].boxes
    assert len(ours) == len(theirs) > 3
    np.testing.assert_allclose(ours.scores, theirs.conf, atol=1e-4)
    np.testing.assert_allclose(ours.boxes_xyxy, theirs.xyxy, atol=1)


@pytest.mark.parametrize("opset", [9, 17])
def test_their_raw_export_is_recognised_without_metadata(checkpoint, scenes, tmp_path, opset):
    raw = stripped(their_export(checkpoint, tmp_path / "raw.onnx", opset=opset))
    assert deploytool.export(raw, tmp_path / "out.onnx").contract.head.name == "yolov8"
    assert deploytool.verify(f"ultralytics:{checkpoint}", tmp_path / "out.onnx", scenes).passed


def test_their_embedded_nms_is_found_and_verified(checkpoint, scenes, tmp_path):
    theirs = their_export(checkpoint, tmp_path / "nms.onnx", nms=True, conf=0.2, iou=0.6)
    nms = deploytool.inspect(theirs).nms
    assert (nms.status, nms.settings["conf"], nms.settings["iou"]) == ("present", 0.2, 0.6)
    assert deploytool.verify(f"ultralytics:{checkpoint}", theirs, scenes).passed
    with pytest.raises(deploytool.InputError, match="already has NMS"):
        deploytool.export(theirs, tmp_path / "out.onnx")


@pytest.mark.parametrize(
    ("options", "codes"),
    [
        ({}, {"class-offset-fp16"}),
        ({"half": True}, {"class-offset-fp16"}),
        ({"dynamic": True, "simplify": False}, {"class-offset-fp16", "unrolled-batch"}),
        ({"dynamic": True, "batch": 2}, {"class-offset-fp16", "unrolled-batch"}),
        ({"batch": 3, "agnostic_nms": True}, {"unrolled-batch"}),
    ],
    ids=str,
)
def test_their_embedded_nms_is_audited_and_replaced(checkpoint, scenes, tmp_path, options, codes):
    theirs = their_export(
        checkpoint, tmp_path / "nms.onnx", nms=True, conf=0.2, iou=0.6, max_det=99, opset=18, **options
    )
    found = {finding.code for finding in deploytool.inspect(theirs).findings}
    assert found == {"baked-thresholds", "tensorrt-misreads", *codes}
    done = deploytool.export(theirs, tmp_path / "out.onnx", replace=True)
    spec = done.contract.suppression
    assert (spec.conf, spec.iou, spec.max_det, spec.agnostic) == (0.2, 0.6, 99, "agnostic_nms" in options)
    assert not deploytool.inspect(done.path).findings
    # Half precision alone moves an untrained network's boxes too far.
    reference = (
        their_export(checkpoint, tmp_path / "raw.onnx", half=True)
        if "half" in options
        else f"ultralytics:{checkpoint}"
    )
    (comparison,) = deploytool.verify(reference, done.path, scenes).comparisons
    assert (comparison.findings, comparison.counts.matched > 20) == ((), True)


def test_they_read_a_stripped_export_as_their_own_raw_one(checkpoint, scenes, tmp_path):
    deploytool.export(
        their_export(checkpoint, tmp_path / "nms.onnx", nms=True), tmp_path / "cut.onnx", strip=True
    )
    ours, theirs = (
        YOLO(path, task="detect").predict(scenes / "000004.png", conf=0.02)[0].boxes.data
        for path in (tmp_path / "cut.onnx", their_export(checkpoint, tmp_path / "raw.onnx"))
    )
    assert len(ours) > 3
    np.testing.assert_allclose(ours, theirs, atol=1e-3)


@pytest.mark.parametrize("task", ["seg", "pose", "obb"])
def test_an_nms_with_extras_is_not_taken_off(tmp_path, monkeypatch, task):
    monkeypatch.chdir(tmp_path)
    theirs = their_export(f"yolov8n-{task}.yaml", tmp_path / "m.onnx", nms=True)
    with pytest.raises(deploytool.InputError, match=f"its task is {task}"):
        deploytool.export(theirs, tmp_path / "out.onnx", strip=True)
    with pytest.raises(deploytool.InputError, match="take"):
        deploytool.export(stripped(theirs), tmp_path / "out.onnx", strip=True)


def test_faster_rcnn_has_one_nms_for_proposals_and_a_final_one(tmp_path):
    model = torchvision.models.detection.fasterrcnn_mobilenet_v3_large_320_fpn(
        weights=None, weights_backbone=None
    )
    torch.onnx.export(model.eval(), (torch.rand(1, 3, SIDE, SIDE),), tmp_path / "m.onnx", dynamo=False)
    nms = deploytool.inspect(tmp_path / "m.onnx").nms
    assert (nms.status, nms.settings["conf"], nms.settings["iou"]) == ("present", 0.05, 0.5)
    assert {node.final for node in nms.nodes} == {False, True}
    assert "double-nms" not in {each.code for each in deploytool.inspect(tmp_path / "m.onnx").findings}
    with pytest.raises(deploytool.InputError, match="two stages"):
        deploytool.export(tmp_path / "m.onnx", tmp_path / "out.onnx", replace=True)


def ssdlite():
    """At its own initial weights, every score is the same."""
    model = detection.ssdlite320_mobilenet_v3_large(
        weights_backbone=None, num_classes=4, detections_per_img=20
    )
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
            layer.weight.data.fill_(0.5)
    with torch.no_grad():
        model.head(list(model.backbone(torch.randn(4, 3, 320, 320)).values()))
    return model


SMALL = {"min_size": 128, "max_size": 128, "rpn_post_nms_top_n_test": 20, "box_detections_per_img": 4}
mask_rcnn = partial(detection.maskrcnn_resnet50_fpn, weights_backbone=None, **SMALL)
keypoint_rcnn = partial(detection.keypointrcnn_resnet50_fpn, weights_backbone=None, **SMALL)


@pytest.mark.parametrize("name", ["ssdlite", "mask_rcnn", "keypoint_rcnn"])
def test_a_torchvision_model_with_its_own_nms_is_verified(scenes, tmp_path, name):
    source, path = f"{__file__}:{name}", tmp_path / "m.onnx"
    (opened,) = open_models([source], Request())
    torch.onnx.export(opened.module, (torch.rand(1, 3, SIDE, SIDE),), path, dynamo=False)
    assert deploytool.inspect(path).nms.status == "present"
    (comparison,) = deploytool.verify(source, path, scenes / "00000[12].png").comparisons
    assert (comparison.findings, comparison.counts.matched > 3) == ((), True)


def test_a_torchvision_nms_with_as_many_rows_as_boxes(scenes, tmp_path):
    class WithNms(Detector):
        def forward(self, images):
            rows = super().forward(images)[0].T
            scores, classes = rows[:, 4:].max(1)
            boxes = torchvision.ops.box_convert(rows[:, :4], "cxcywh", "xyxy")
            table = torch.cat([boxes, scores[:, None], classes[:, None]], 1)[scores > 0.25]
            kept = torchvision.ops.nms(table[:, :4] + table[:, 5:] * 512, table[:, 4], 0.45)
            return table[kept.flip(0)][None]  # not every exporter ranks its rows

    model = WithNms().eval()
    model.load_state_dict(torch.load("models/weights.pt"))
    names = {"output_names": ["rows"], "dynamic_axes": {"rows": {1: "boxes"}}}
    torch.onnx.export(model, (torch.rand(1, 3, SIDE, SIDE),), tmp_path / "m.onnx", dynamo=False, **names)
    verdict = deploytool.verify(
        "models.detector:Detector", tmp_path / "m.onnx", scenes, weights="models/weights.pt"
    )
    assert verdict.passed
    deploytool.export(tmp_path / "m.onnx", tmp_path / "out.onnx", replace=True)
    assert deploytool.verify(tmp_path / "m.onnx", tmp_path / "out.onnx", scenes).passed
