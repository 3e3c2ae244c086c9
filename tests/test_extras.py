"""Keypoints, angles and masks follow their boxes, and the gate sees it when they do not."""

import json

import cv2
import numpy as np
import onnx
import onnx_graphsurgeon as gs
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pycocotools import mask as coco_masks

import deploytool
from deploytool.boxes.geometry import iou
from deploytool.boxes.outputs import read_final
from deploytool.graph.builder import Builder, Value
from deploytool.graph.surgery import export_like
from deploytool.heads.families import FAMILIES
from deploytool.spec.suppression import Suppression
from tests.builders import to_onnx
from tests.heads import by_graph, by_reference, raw_heads, specs
from tests.zoo import Speaking, as_plain, oriented, posing, segmenting

TASKS = {"seg": segmenting, "pose": posing, "obb": oriented}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("extras")
    return {task: to_onnx(Speaking(outputs), folder / f"{task}.onnx") for task, outputs in TASKS.items()}


def gaussian_overlap(first, second):
    """From the definition, in float64."""
    means, covariances = [], []
    for x1, y1, x2, y2, angle in np.array([first, second], np.float64):
        turn = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
        means.append(np.array([x1 + x2, y1 + y2]) / 2)
        covariances.append(turn @ np.diag([(x2 - x1) ** 2 / 12, (y2 - y1) ** 2 / 12]) @ turn.T)
    mixed, gap = sum(covariances) / 2, means[0] - means[1]
    shapes = np.log(np.linalg.det(mixed) / np.sqrt(np.prod(np.linalg.det(covariances)))) / 2
    return 1 - np.sqrt(max(0, 1 - np.exp(-gap @ np.linalg.solve(mixed, gap) / 8 - shapes)))


def test_the_overlap_of_oriented_boxes_is_that_of_their_gaussians():
    rng = np.random.default_rng(0)
    low, sides = (
        rng.uniform(590, 610, (500, 2, 2)),
        np.exp(rng.uniform(0, 6, (500, 1, 2))) * rng.uniform(0.7, 1.3, (500, 2, 2)),
    )
    angles = rng.uniform(-4, 4, (500, 1, 1)) + rng.normal(0, 0.2, (500, 2, 1))
    pairs = np.concatenate([low, low + sides, angles], 2, dtype=np.float32)
    expected = [gaussian_overlap(*pair) for pair in pairs]
    assert np.mean(np.array(expected) > 0.2) > 0.1
    np.testing.assert_allclose(iou(pairs[:, 0], pairs[:, 1]), expected, atol=1e-5)


def with_extras(case, role, **counts):
    """A generated head, with channels added that differ for every anchor."""
    head, raw = case

    head = head.changed(parts=[f"{head.parts[0]} {role}"], **counts)
    shape = list(raw.shape)
    shape[head.channel_axis] = head.extra_channels
    extras = np.random.default_rng(0).uniform(-2, 2, shape).astype(np.float32)
    return head, np.concatenate([raw, extras], head.channel_axis)


@pytest.mark.parametrize("target", ["onnxruntime", "tensorrt", "portable", "plugin"])
def test_keypoints_follow_their_boxes_under_every_option(target):
    @settings(max_examples=120)
    @given(case=raw_heads(), spec=specs(["hard", "diou", "none"]), fixed=st.booleans())
    def check(case, spec, fixed):
        head, raw = with_extras(case, "keypoints", keypoints=2, keypoint_values=3)
        count, *_, points = by_graph(raw, head, spec, target, fixed=fixed)
        for image, expected in enumerate(by_reference(raw, head, spec)):
            assert np.array_equal(points[image, : count[image, 0]], expected.extras["keypoints"])
            assert not points[image, count[image, 0] :].any()

    check()


@pytest.mark.parametrize("target", ["onnxruntime", "tensorrt", "portable"])
def test_oriented_suppression_conforms(target):
    @settings(max_examples=120)
    @given(case=raw_heads(), spec=specs(["hard", "soft-linear", "soft-gaussian"], plain=True))
    def check(case, spec):
        head, raw = with_extras(case, "angle")
        spec = spec.model_copy(update={"iou": spec.iou + 0.013, "conf": spec.conf + 0.013})
        names = ("num_dets", "det_boxes", "det_scores", "det_classes", "det_angles")
        results = read_final(dict(zip(names, by_graph(raw, head, spec, target), strict=True)), len(raw))
        for result, expected in zip(results, by_reference(raw, head, spec), strict=True):
            assert not result.defects()
            np.testing.assert_allclose(result.detections.scores, expected.scores, atol=1e-3)
            assert spec.nms != "hard" or np.array_equal(result.detections.shapes, expected.shapes)

    check()


@pytest.mark.parametrize("target", ["onnxruntime", "portable"])
def test_a_dropped_box_suppresses_nothing_and_crossing_boxes_both_stay(target):
    rows = [
        (100, 100, 80, 20, 0.9, 0.5),
        (112, 106, 80, 20, 0.8, 0.5),
        (124, 112, 80, 20, 0.7, 0.5),
        (100, 100, 80, 20, 0.6, 2.1),
    ]
    head, raw = (
        FAMILIES["yolov8-obb"][0].with_classes(1),
        np.array([rows], np.float32).transpose(0, 2, 1).copy(),
    )
    count, _, scores, _, angles = by_graph(raw, head, Suppression(iou=0.7), target)
    assert scores[0, : count[0, 0]].tolist() == pytest.approx([0.9, 0.7, 0.6])
    assert angles[0, :4].tolist() == pytest.approx([0.5, 0.5, 2.1, 0])


def changed(path, name, change):
    model = onnx.load(path)
    graph = gs.import_onnx(model)
    place = [each.name for each in graph.outputs].index(name)
    old = graph.outputs.pop(place)
    if change:
        old.name = "before"
        new = change(Value(Builder(graph), old, np.dtype(np.float32))).tensor
        new.name, new.dtype, new.shape = name, old.dtype, old.shape
        graph.outputs.insert(place, new)
    onnx.save(export_like(model, graph), path)
    return path


def first_two_swapped(value):
    return value.pick([1, 0, *range(2, 300)], axis=1)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize(
    ("task", "name", "change", "code"),
    [
        ("pose", "det_keypoints", first_two_swapped, "extras-differ"),
        ("pose", "det_keypoints", lambda points: points * [1.1, 1, 1], "extras-differ"),
        ("pose", "det_keypoints", lambda points: points * [1, 1, 0.5], "extras-differ"),
        ("pose", "det_keypoints", None, "extras-missing"),
        ("obb", "det_angles", lambda angles: -angles, "extras-differ"),
        ("obb", "det_angles", None, "extras-missing"),
        ("seg", "det_mask_coefficients", first_two_swapped, "extras-differ"),
        ("seg", "mask_prototypes", lambda maps: maps.transpose(0, 1, 3, 2), "extras-differ"),
        ("seg", "mask_prototypes", None, "extras-missing"),
    ],
)
def test_the_gate_fails_wrong_extras_on_right_boxes(
    models, scenes, tmp_path, task, name, change, code, precision
):
    out = changed(deploytool.export(models[task], tmp_path / "out.onnx").path, name, change)
    (comparison,) = deploytool.verify(models[task], out, scenes, precision=precision).comparisons
    assert [finding.code for finding in comparison.findings] == [code]


def test_oriented_boxes_that_were_suppressed_as_upright_ones_fail(scenes, tmp_path):
    def crosses(s):
        """Neighbouring anchors give thin boxes that cross, and are the same box if the angle is ignored."""
        angle = (torch.arange(s.scores.shape[2]) % 2) * 1.5 + s.angle * 0
        return torch.cat([s.turned * torch.tensor([1, 1, 1, 0.2])[:, None], s.scores, angle], 1)

    model = to_onnx(Speaking(crosses), tmp_path / "m.onnx")
    upright = {
        "parts": ["box classes keypoints"],
        "keypoints": 1,
        "keypoint_values": 2,
        "layout": "channels-first",
    }
    doubled = to_onnx(
        Speaking(lambda s: torch.cat([crosses(s), crosses(s)[:, -1:]], 1)), tmp_path / "twice.onnx"
    )
    out = deploytool.export(doubled, tmp_path / "out.onnx", head=upright).path
    proto = onnx.load(changed(out, "det_keypoints", lambda points: points.pick(0, axis=2).pick(0, axis=2)))
    proto.graph.output[-1].CopyFrom(onnx.helper.make_tensor_value_info("det_angles", 1, [1, 300]))
    proto.graph.node[-1].output[0] = "det_angles"
    onnx.save(proto, out)
    (comparison,) = deploytool.verify(model, out, scenes).comparisons
    assert (comparison.counts.missing > 50, comparison.passed) == (True, False)
    assert deploytool.verify(model, deploytool.export(model, out).path, scenes).passed


@pytest.mark.parametrize(
    ("task", "flags", "reason"),
    [
        ("pose", ["--target", "efficientnms"], "keypoints cannot follow"),
        ("obb", ["--target", "plugin"], "upright boxes only"),
        ("obb", ["--nms", "diou"], "not defined for oriented"),
        ("obb", ["--outputs", "flat"], "no column"),
    ],
)
def test_what_cannot_carry_them_is_refused(cli, models, tmp_path, task, flags, reason):
    assert cli("export", models[task], "-o", tmp_path / "out.onnx", *flags).refused(reason)


@pytest.fixture(scope="module")
def picture(scenes, tmp_path_factory):
    """At twice the input's size, and letterboxed with 32 pixels above it."""
    path = tmp_path_factory.mktemp("picture") / "wide.png"
    cv2.imwrite(str(path), cv2.imread(str(scenes / "000002.png"))[32:224].repeat(2, 0).repeat(2, 1))
    return path


def seen_in(picture, outputs):
    canvas = np.full((256, 256, 3), 114, np.float32)
    canvas[32:224] = cv2.imread(str(picture))[::2, ::2, ::-1]
    return Speaking(outputs)(torch.from_numpy(canvas).permute(2, 0, 1)[None] / 255)


def predicted(cli, model, picture, tmp_path):
    """As JSON, as COCO results and as YOLO's text."""
    out = deploytool.export(model, tmp_path / "out.onnx", optimize=False).path
    found = cli("predict", out, "--images", picture, "--json").json["images"][0]["detections"]
    assert found == cli("predict", model, "--images", picture, "--json").json["images"][0]["detections"]
    assert len(found) > 3
    for form in ("yolo", "images"):
        assert cli("predict", out, "--images", picture, "--format", form, "-o", tmp_path).status == 0
    coco = json.loads(cli("predict", out, "--images", picture, "--format", "coco").out)
    lines = [np.array(line.split(), float) for line in (tmp_path / "wide.txt").read_text().splitlines()]
    return zip(found, coco, lines, strict=True)


def anchor_of(head, found):
    return head[0, :, (head[0, 4:7].amax(0) - found["score"]).abs().argmin()].numpy()


def test_keypoints_come_out_in_the_picture_s_pixels(cli, models, picture, tmp_path):
    head = seen_in(picture, posing)
    for found, coco, line in predicted(cli, models["pose"], picture, tmp_path):
        expected = (anchor_of(head, found)[7:].reshape(5, 3) - [0, 32, 0]) * [2, 2, 1]
        for points in (found["keypoints"], coco["keypoints"], line[5:-1].reshape(5, 3) * [512, 384, 1]):
            np.testing.assert_allclose(np.reshape(points, (5, 3)), expected, atol=0.01)


def test_oriented_boxes_come_out_as_opencv_would_draw_them(cli, models, picture, tmp_path):
    head = seen_in(picture, oriented)
    for found, coco, line in predicted(cli, models["obb"], picture, tmp_path):
        x, y, width, height, *_, angle = anchor_of(head, found).tolist()
        expected = np.roll(
            cv2.boxPoints(((2 * x, 2 * y - 64), (2 * width, 2 * height), np.degrees(angle))), -1, 0
        )
        assert found["angle"] == pytest.approx(angle, abs=1e-4)
        np.testing.assert_allclose(np.reshape(coco["segmentation"], (4, 2)), expected, atol=0.01)
        np.testing.assert_allclose(line[1:-1].reshape(4, 2) * [512, 384], expected, atol=0.01)
        np.testing.assert_allclose(coco["bbox"], [*expected.min(0), *np.ptp(expected, 0)], atol=0.01)


def test_masks_are_the_prototypes_weighted_enlarged_and_cropped(cli, models, picture, tmp_path):
    head, prototypes = seen_in(picture, segmenting)
    filled = []
    for found, coco, line in predicted(cli, models["seg"], picture, tmp_path):
        logits = torch.einsum("p,phw->hw", torch.from_numpy(anchor_of(head, found)[7:]), prototypes[0])
        whole = (
            torch.nn.functional.interpolate(logits[None, None], (512, 512), mode="bilinear")[0, 0, 64:448] > 0
        )
        (x1, y1, x2, y2), (y, x) = found["xyxy"], np.indices((384, 512)) + 0.5
        inside = (x >= x1) & (x < x2) & (y >= y1) & (y < y2)
        ours = coco_masks.decode(coco_masks.frPyObjects(coco["segmentation"], 384, 512))
        assert (ours != (whole.numpy() & inside)).sum() <= 0.01 * inside.sum()
        assert found["mask"] == coco["segmentation"]
        assert len(line) >= 8
        filled.append(ours.sum() / inside.sum())
    assert 0.1 < np.mean(filled) < 0.95


def test_extras_that_only_one_side_has_are_said_not_to_be_verified(models, scenes, tmp_path):
    plain = to_onnx(Speaking(as_plain), tmp_path / "plain.onnx")
    with_points = deploytool.export(models["pose"], tmp_path / "out.onnx").path
    flat = deploytool.export(models["pose"], tmp_path / "flat.onnx", outputs="flat")
    assert flat.warnings == ("--outputs flat has no columns for the keypoints",)
    for pair in ((plain, with_points), (models["pose"], flat.path)):
        (comparison,) = deploytool.verify(*pair, scenes).comparisons
        assert (comparison.passed, comparison.not_verified[-1]) == (True, "keypoints")
