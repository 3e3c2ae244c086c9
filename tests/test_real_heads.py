"""Trained detectors with heads of their own, against decodings that share no code with deploytool's."""

import cv2
import numpy as np
import onnxruntime
import pytest

import deploytool
from tests.builders import ROOT, anonymous, average_precision, edited

FILES = {
    "yolox": "yolox_nano/yolox_nano.onnx",
    "yunet": "yunet/yunet_n_640_640.onnx",
    "ssd": "ultraface/version-RFB-320.onnx",
    "ultraface-priors": "ultraface/version-RFB-320_without_postprocessing.onnx",
    "fastestdet": "fastestdet/FastestDet.onnx",
}
FASTESTDET = ROOT / "docs" / "fastestdet.toml"
SOME = "0000000[0-9]*.jpg"


@pytest.fixture(scope="module")
def model(data):
    return lambda name: data / "models" / FILES[name]


def run(session, pixels):
    return session.run(
        None, {session.get_inputs()[0].name: pixels.transpose(2, 0, 1)[None].astype(np.float32)}
    )


def in_a_corner(bgr, side, grey):
    scale = side / max(bgr.shape[:2])
    resized = cv2.resize(bgr, (round(bgr.shape[1] * scale), round(bgr.shape[0] * scale)))
    canvas = np.full((side, side, 3), grey, np.uint8)
    canvas[: len(resized), : resized.shape[1]] = resized
    return canvas, np.divide(bgr.shape[1::-1], resized.shape[1::-1])


def corners(middles, sizes):
    return np.hstack([middles - sizes / 2, middles + sizes / 2])


def yolox(session, bgr):
    canvas, back = in_a_corner(bgr, 416, 114)
    (rows,) = run(session, canvas)[0]
    cells = np.array([(x, y, step) for step in (8, 16, 32) for y, x in np.ndindex(416 // step, 416 // step)])
    boxes = corners((rows[:, :2] + cells[:, :2]) * cells[:, 2:], np.exp(rows[:, 2:4]) * cells[:, 2:])
    return boxes * np.tile(back, 2), rows[:, 4:5] * rows[:, 5:]


def ultraface(session, bgr):
    (scores,), (boxes,) = run(session, (cv2.resize(bgr, (320, 240))[..., ::-1] - 127.0) / 128)
    return boxes * (bgr.shape[1::-1] * 2), scores * [0, 1]


def fastestdet(session, bgr):
    rows = run(session, cv2.resize(bgr, (352, 352)) / 255)[0].reshape(85, -1).T
    cells = np.array([(x, y) for y, x in np.ndindex(22, 22)])
    boxes = corners((np.tanh(rows[:, 1:3]) + cells) / 22, 1 / (1 + np.exp(-rows[:, 3:5])))
    return boxes * (bgr.shape[1::-1] * 2), rows[:, :1].clip(0) ** 0.6 * rows[:, 5:] ** 0.4


@pytest.mark.parametrize(
    ("name", "decoder", "decoded_from"),
    [
        ("yolox", yolox, "yolox"),
        ("ssd", ultraface, "ssd"),
        ("ultraface-priors", ultraface, "ssd"),
        ("fastestdet", fastestdet, "fastestdet"),
    ],
)
def test_the_boxes_are_those_of_an_independent_decoding(
    cli, data, model, tmp_path, name, decoder, decoded_from
):
    source, out = edited(model(name), tmp_path / "m.onnx", anonymous), tmp_path / "out.onnx"
    config = ["--config", FASTESTDET] * (name == "fastestdet")
    assert cli("export", source, "-o", out, *config, "--json").json["reading"]["head"]["name"] == name
    session, compared = onnxruntime.InferenceSession(model(decoded_from)), 0
    for image in deploytool.predict(out, data / "coco" / SOME).images:
        boxes, scores = decoder(session, cv2.imread(str(image.file.path)))
        best, classes = scores.max(1), scores.argmax(1)
        kept = list(
            cv2.dnn.NMSBoxesBatched(
                np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]]), best, classes, 0.25, 0.45
            )
        )
        np.testing.assert_allclose(image.detections.scores, best[kept], atol=1e-4)
        np.testing.assert_allclose(
            image.detections.boxes_xyxy, boxes[kept].clip(0, [image.width, image.height] * 2), atol=0.05
        )
        assert image.detections.classes.tolist() == classes[kept].tolist()
        compared += len(kept)
    assert compared > 40
    assert cli("verify", model(name), out, "--images", data / "coco" / SOME).status == 0


def test_yunet_gives_the_faces_and_landmarks_of_opencv(data, model, tmp_path):
    # OpenCV rounds boxes to whole pixels for its NMS, so both sides keep every box.
    out = deploytool.export(model("yunet"), tmp_path / "out.onnx", nms="none", conf=0.6).path
    theirs, compared = cv2.FaceDetectorYN.create(str(model("yunet")), "", (640, 640), 0.6, 1.0), 0
    for image in deploytool.predict(out, data / "coco" / SOME).images:
        canvas, back = in_a_corner(cv2.imread(str(image.file.path)), 640, 0)
        faces, ours = theirs.detect(canvas)[1], image.detections
        faces = np.empty((0, 15)) if faces is None else faces
        assert len(faces) == len(ours)
        for face in faces:
            points = face[4:14].reshape(5, 2) * back
            row = np.abs(ours.extras["keypoints"] - points).sum((1, 2)).argmin()
            box = (np.r_[face[:2], face[:2] + face[2:4]] * np.tile(back, 2)).clip(
                0, [image.width, image.height] * 2
            )
            np.testing.assert_allclose(ours.extras["keypoints"][row], points, atol=0.05)
            np.testing.assert_allclose(
                [*ours.boxes_xyxy[row] / 100, ours.scores[row]], [*box / 100, face[14]], atol=5e-4
            )
        compared += len(faces)
    assert compared > 100


@pytest.mark.parametrize(
    ("method", "expected"),
    [
        (["hard", "--iou", 0.65], (0.2841, 0.4429, 0.2980)),
        (["diou", "--iou", 0.65], (0.2841, 0.4425, 0.2985)),
        (["soft-linear", "--iou", 0.65], (0.2853, 0.4394, 0.3003)),
        (["soft-gaussian"], (0.2840, 0.4360, 0.2999)),
    ],
    ids=str,
)
@pytest.mark.slow
def test_yolox_keeps_its_average_precision(cli, data, model, tmp_path, method, expected):
    out, results, labels = tmp_path / "out.onnx", tmp_path / "results.json", data / "coco" / "instances.json"
    cli("export", model("yolox"), "-o", out, "--conf", 0.01, "--max-det", 100, "--nms", *method)
    cli("predict", out, "--images", data / "coco", "--labels", labels, "-o", results)
    assert average_precision(labels, results) == pytest.approx(expected, abs=0.001)


def test_yolox_read_as_yolov5_never_passes(data, model, tmp_path):
    out = deploytool.export(model("yolox"), tmp_path / "out.onnx", head="yolov5", preprocess="yolox").path
    images = data / "coco" / "00000000*.jpg"
    (agreed,) = deploytool.verify(model("yolox"), out, images, head="yolov5").comparisons
    assert [finding.code for finding in agreed.findings] == ["implausible-boxes"]
    (recognised,) = deploytool.verify(model("yolox"), out, images).comparisons
    assert (recognised.passed, recognised.diagnosis[0].code) == (False, "head-differs")


def test_fastestdet_is_not_guessed_and_gets_a_description_to_start_from(cli, model, tmp_path):
    found = deploytool.inspect(model("fastestdet"))
    assert (found.nms.status, found.reading) == ("missing", None)
    assert 'parts = ["objectness box classes"]' in found.description
    assert found.description in cli("inspect", model("fastestdet")).out
    config = tmp_path / "start.toml"
    config.write_text(found.description)
    export = "export", model("fastestdet"), "-o", tmp_path / "out.onnx", "--config", config
    assert cli(*export).refused("[head] centre")
    config.write_text(
        found.description.replace('"?"', '"(tanh(t) + cell) * stride"', 1).replace(
            '"?"', '"sigmoid(t) * image"'
        )
    )
    assert cli(*export).status == 0


@pytest.mark.parametrize(("given", "doubted"), [("yolo", True), ("yolox", False)])
def test_the_images_show_which_preprocessing_yolox_takes(data, model, given, doubted):
    found = deploytool.inspect(model("yolox"), images=data / "coco", preprocess=given)
    best = found.tryout.tried[0].preprocess
    assert (best.mean, best.std) == ((0, 0, 0), (1, 1, 1))
    assert ("preprocess-doubtful" in {each.code for each in found.findings}) == doubted


def test_boxes_that_a_network_sees_in_a_blank_image_are_no_false_alarm(cli, data, tmp_path):
    source, out = data / "models" / "fastestdet" / "FastestDet.onnx", tmp_path / "out.onnx"
    options = ["--config", FASTESTDET, "--conf", 0.01]
    assert cli("export", source, "-o", out, "--precision", "fp16", *options).status == 0
    assert cli("verify", source, out, "--images", data / "coco" / "00000000[0-3]*.jpg", *options).status == 0
