"""Cutting a model at its head, and the scenes that are planted there."""

from typing import get_args

import numpy as np
import onnx
import pytest

import deploytool
from deploytool.boxes.arrays import NUMPY
from deploytool.boxes.decode import decode_batch
from deploytool.boxes.suppress import offers, postprocess
from deploytool.boxes.table import joined, unjoined
from deploytool.graph.strip import sparse_head_in
from deploytool.heads.families import FAMILIES, YOLOV8
from deploytool.heads.probe import choose_shape, photo_like
from deploytool.parity.cutting import split_at_head
from deploytool.release import scenes as made_up
from deploytool.release.scenes import TableForm, borderline, crowd
from deploytool.runtimes.ort import OnnxModel
from deploytool.spec.head import Head
from deploytool.spec.preprocess import PRESETS
from deploytool.spec.suppression import Suppression
from deploytool.spec.targets import Target
from tests.builders import anonymous, contract_of, edited, with_contract
from tests.tails import V8, best_class, per_class, with_tail
from tests.test_caps import TABLE, after_the_detector, among_the_best

SPEC, SIZE = Suppression(max_candidates=3840), (256, 256)
FOREIGN_SPEC = Suppression(conf=0.3, iou=0.6, max_det=50)
PROBE = photo_like((1, 3, *SIZE), PRESETS["yolo"])


def split(source):
    model = OnnxModel("model", source) if isinstance(source, onnx.ModelProto) else OnnxModel.load(source)
    return split_at_head(model, choose_shape(model, None))


def agrees(result, spec):
    anchors, final = result
    expected, actual = postprocess(anchors, spec), final.detections
    return (
        len(expected) == len(actual)
        and np.array_equal(expected.classes, actual.classes)
        and np.allclose(expected.boxes_xyxy, actual.boxes_xyxy, atol=1e-3)
        and np.allclose(expected.scores, actual.scores, atol=1e-5)
    )


def has_the_head_of(raw, parts):
    (expected,) = OnnxModel.load(raw).run(PROBE).values()
    actual = joined(parts.network.run(PROBE), parts.head, NUMPY)
    return actual.shape == expected.shape and np.allclose(actual, expected, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize(
    "options",
    [
        *({"target": target} for target in get_args(Target)),
        {"outputs": "flat", "nms": "soft-gaussian", "conf": 0.01},
        {"outputs": "packed", "embed_preprocess": True, "multi_label": True},
    ],
    ids=str,
)
def test_our_exports_split_and_give_the_references_boxes(raw, tmp_path, options):
    done = deploytool.export(raw, tmp_path / "m.onnx", **options)
    parts, spec = split(done.path), done.contract.suppression
    assert has_the_head_of(raw, parts)
    assert agrees(parts.run_scene(made_up.crowd, spec), spec)
    assert agrees(parts.run_scene(made_up.borderline, spec), spec)


def test_a_node_added_after_export_is_part_of_the_post_processing(exported, tmp_path):
    def doubled(model):
        next(node for node in model.graph.node if "det_boxes" in node.output).output[0] = "before"
        model.graph.node.append(onnx.helper.make_node("Add", ["before", "before"], ["det_boxes"]))

    anchors, final = split(edited(exported, tmp_path / "m.onnx", doubled)).run_scene(made_up.crowd, SPEC)
    assert np.array_equal(final.detections.boxes_xyxy, 2 * postprocess(anchors, SPEC).boxes_xyxy)


def test_an_export_without_its_names_is_cut_by_proof(raw, exported, tmp_path):
    parts = split(edited(exported, tmp_path / "m.onnx", anonymous))
    assert has_the_head_of(raw, parts)
    assert agrees(parts.run_scene(made_up.crowd, SPEC), SPEC)


def test_a_head_that_the_contract_misdescribes_is_cut_by_proof(exported, tmp_path):
    contract = contract_of(exported)
    contract["head"]["classes"] = 5
    assert split(edited(exported, tmp_path / "m.onnx", with_contract(contract))).head.classes == 3


def test_a_sparse_head_is_cut_in_its_dense_branch(data, tmp_path):
    path = deploytool.export(data / "models/yolox_nano/yolox_nano.onnx", tmp_path / "m.onnx").path
    assert sparse_head_in(onnx.load(path)) is not None
    parts = split(path)
    assert sparse_head_in(parts.network.proto) is None
    assert agrees(parts.run_scene(made_up.crowd, SPEC), SPEC)


def test_weights_in_another_file_stay_there(raw, exported, tmp_path, monkeypatch):
    onnx.save(onnx.load(exported), tmp_path / "m.onnx", save_as_external_data=True)
    monkeypatch.setattr("deploytool.graph.external.ONE_FILE_BYTES", 0)
    monkeypatch.setattr("deploytool.graph.external.SMALLEST_OUTSIDE_BYTES", 8192)
    parts = split(tmp_path / "m.onnx")
    assert any(tensor.external_data for tensor in parts.network.proto.graph.initializer)
    assert has_the_head_of(raw, parts)
    assert agrees(parts.run_scene(made_up.crowd, SPEC), SPEC)


@pytest.mark.parametrize(("candidates", "same"), [(1344, True), (1300, False), (4, False)])
def test_the_crowd_shows_a_foreign_cap_on_candidates(raw, candidates, same):
    text = f"{among_the_best('top, chosen = TopK(most, k)')} {best_class()}"
    parts = split(after_the_detector(raw, text, k=[candidates]))
    assert agrees(parts.run_scene(made_up.crowd, FOREIGN_SPEC), FOREIGN_SPEC) == same


ROWS_BY_CLASS = """places = Gather <axis = 1> (kept, i02)  numbers = Cast <to = 1> (kept)
    image = Gather <axis = 1> (numbers, i0)  label = Gather <axis = 1> (numbers, i1)
    picked = GatherND(corners, places)  marks = GatherND(by_class, kept)  mark = Unsqueeze(marks, i1)
    table = Concat <axis = 1> (image, picked, mark, label)"""


@pytest.mark.parametrize("cap", [1, 40])
def test_the_crowd_shows_a_foreign_cap_per_class(raw, cap):
    parts = split(
        after_the_detector(raw, f"{V8} {per_class(limits=', k, iou, conf')} {ROWS_BY_CLASS}", k=[cap])
    )
    assert np.bincount(parts.run_scene(made_up.crowd, FOREIGN_SPEC)[1].detections.classes).max() == cap


def test_a_tail_without_a_threshold_gives_little_background(raw):
    parts = split(after_the_detector(raw, f"{V8} {best_class(limits=', all, iou')}"))
    assert (parts.run_scene(made_up.borderline, FOREIGN_SPEC)[1].detections.scores == 0).sum() <= 1


def test_scores_are_taken_from_before_their_mask(raw):
    model = onnx.load(raw)
    join = next(node for node in model.graph.node if node.output[0] == model.graph.output[0].name)
    text = V8.replace("scores = Slice(rows, i4, all, i2)", "open = Transpose <perm = [0, 2, 1]> (classes_)")
    masked = "sure = Greater(open, conf)  scores = Where(sure, open, nothing)"
    with_tail(TABLE, f"{text} {masked} {best_class()}", offset=4096.0, nothing=0.0)(model)
    next(node for node in model.graph.node if node.input[:] == ["classes_"]).input[0] = join.input.pop()
    assert has_the_head_of(raw, split(model))


def test_what_cannot_be_cut_gives_none(raw):
    assert split(raw) is None
    rescaled = f"{V8} {best_class()}".replace("table =", "every =") + " table = Mul(every, half)"
    assert split(after_the_detector(raw, rescaled)) is None


def heads():
    """Each with its number of anchors."""
    yield YOLOV8.with_classes(80), 8400
    for name in (
        "yolov7",
        "yolox",
        "yunet",
        "yolov8-levels",
        "yolov8-obb-levels",
        "retinaface",
        "deepstream",
    ):
        family = FAMILIES[name][0]
        widths = {"keypoints": 5} if "keypoints" in family.roles else {}
        head = Head.model_validate(
            dict(family)
            | widths
            | {
                "layout": "channels-last",
                "classes": family.classes or 3,
                "bins": family.bins or 16,
                "scores": family.scores or ("softmax" if family.background == 0 else "sigmoid"),
                "strides": (8, 16, 32),
                "axes": ("BNC",) * len(family.parts),
            }
        )
        yield head, sum(head.anchors_by_level((640, 640)))


HEADS = {head.name: (head, anchors) for head, anchors in heads()}


def decoded(scene, head, anchors, dtype=np.float32):
    table = scene(TableForm(head, anchors, (640, 640), np.dtype(dtype)), SPEC).astype(dtype)
    return decode_batch(table[None], head, (640, 640))[0]


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize(("head", "anchors"), HEADS.values(), ids=HEADS)
def test_the_crowd_needs_nearly_every_candidate_on_any_head(head, anchors, dtype):
    planted = decoded(crowd, head, anchors, dtype)
    boxes = postprocess(planted, SPEC)
    assert len(set(boxes.scores)) == SPEC.max_det
    assert np.bincount(boxes.classes).max() > 0.9 * SPEC.max_det
    assert 0 <= boxes.boxes_xyxy.min() < boxes.boxes_xyxy.max() <= 640
    assert len(offers(planted, SPEC)[0]) <= SPEC.max_candidates
    assert len(postprocess(planted, Suppression(max_det=1000))) > SPEC.max_det
    # With bins, only the anchors inside a box can repeat it.
    lower = Suppression(max_candidates=3700 if head.bins == 1 else 2000)
    assert len(postprocess(planted, lower)) < SPEC.max_det


@pytest.mark.parametrize(
    "shifted", [{"conf": 0.246}, {"conf": 0.254}, {"iou": 0.435}, {"iou": 0.465}], ids=str
)
@pytest.mark.parametrize("name", ["yolov8", "yolov7", "yolox", "yolov8-levels", "retinaface"])
def test_a_slightly_shifted_threshold_changes_the_borderline_boxes(name, shifted):
    planted = decoded(borderline, *HEADS[name])
    assert len(postprocess(planted, Suppression(**shifted))) != len(postprocess(planted, SPEC))


def test_a_table_is_parted_into_the_outputs_that_join_into_it():
    head = HEADS["yolox"][0].changed(
        parts=["classes", "box objectness"], outputs=[["a", "b"], ["c", "d"]], axes=("BCHW", "BHWC")
    )
    shapes = {"a": (2, 3, 4, 4), "b": (2, 3, 2, 2), "c": (2, 4, 4, 5), "d": (2, 2, 2, 5)}
    table = np.random.default_rng(0).random((20, 8), np.float32)
    assert np.array_equal(joined(unjoined(table, head, shapes), head, NUMPY), [table, table])
