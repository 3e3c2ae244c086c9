"""Trained detectors on COCO photos."""

import pytest

import deploytool
from tests.builders import anonymous, average_precision, edited


@pytest.fixture(scope="module")
def yolov5n(data):
    return data / "models" / "yolov5n" / "yolov5n.onnx"


def test_yolov5n_from_missing_nms_to_proof(cli, data, yolov5n, tmp_path):
    out, scripted = tmp_path / "out.onnx", yolov5n.with_suffix(".torchscript")
    assert cli("export", yolov5n, "-o", out).status == 0
    good = cli("verify", scripted, out, "--images", data / "coco", "--json")
    assert (good.status, good.json["images"]) == (0, 206)
    assert good.json["comparisons"][0]["counts"]["matched"] > 1000
    bad = cli("verify", scripted, yolov5n, "--images", data / "coco" / "00000000*.jpg")
    assert (bad.status, "NMS is missing" in bad.out) == (1, True)


@pytest.mark.parametrize(
    ("method", "expected"),
    [
        (["hard", "--iou", 0.65], (0.3012, 0.4723, 0.3247)),
        (["diou", "--iou", 0.65], (0.3010, 0.4722, 0.3247)),
        (["soft-linear", "--iou", 0.65], (0.3027, 0.4709, 0.3270)),
        (["soft-gaussian", "--sigma", 0.5], (0.2996, 0.4703, 0.3214)),
    ],
    ids=str,
)
def test_yolov5n_keeps_its_average_precision(cli, data, yolov5n, tmp_path, method, expected):
    out, results, labels = tmp_path / "out.onnx", tmp_path / "results.json", data / "coco" / "instances.json"
    cli("export", yolov5n, "-o", out, "--conf", 0.01, "--max-det", 100, "--nms", *method)
    cli("predict", out, "--images", data / "coco", "--labels", labels, "-o", results)
    assert average_precision(labels, results) == pytest.approx(expected, abs=0.0005)


def test_yolov5n_from_torchscript(data, yolov5n, tmp_path):
    done = deploytool.export(
        yolov5n.with_suffix(".torchscript"), tmp_path / "out.onnx", input_shape=[640], dynamic="auto"
    )
    assert done.input.shape == ("batch", 3, 640, 640)
    assert deploytool.verify(yolov5n, done.path, data / "coco" / "0000000[0-4]*.jpg").passed


def test_yolov5n_for_tensorrt_keeps_its_boxes_in_half_precision(data, yolov5n, tmp_path):
    out = deploytool.export(yolov5n, tmp_path / "out.onnx", target="efficientnms", precision="fp16")
    (comparison,) = deploytool.verify(yolov5n, out.path, data / "coco", allow_emulated=True).comparisons
    assert (comparison.precision, comparison.findings) == ("fp16", ())
    assert comparison.counts.matched > 1000


def test_yolov5n_is_recognised_without_names(yolov5n, tmp_path):
    head = deploytool.inspect(edited(yolov5n, tmp_path / "m.onnx", anonymous)).reading.head
    assert (head.name, head.classes) == ("yolov5", 80)
