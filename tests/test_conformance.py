"""Every graph gives the reference's result."""

import numpy as np
import onnx
import pytest
from hypothesis import given, settings

from deploytool.graph.splice import postprocessing_alone
from deploytool.heads.families import DECODINGS
from deploytool.spec.suppression import Suppression
from tests.heads import by_graph, by_reference, head_of, lay_out, raw_heads, single

SPECS = [
    {},
    {"iou": 0.5, "conf": 0.5},
    {"iou": 0, "conf": 0},
    {"agnostic": True, "iou": 0.25},
    {"multi_label": True},
    {"multi_label": True, "agnostic": True, "max_det": 4},
    {"multi_label": True, "max_candidates": 5},
    {"max_det": 1},
    {"max_candidates": 5, "max_det": 3},
    {"nms": "none", "max_det": 6},
    {"nms": "none", "multi_label": True},
]


def assert_conforms(raw, head, spec, **lowering):
    counts, boxes, scores, classes = by_graph(raw, head, spec, **lowering)
    assert [each.dtype for each in (counts, boxes, scores, classes)] == [
        "int32",
        "float32",
        "float32",
        "int32",
    ]
    assert (counts.shape, boxes.shape) == ((len(raw), 1), (len(raw), spec.max_det, 4))
    expected = by_reference(raw, head, spec)
    assert counts[:, 0].tolist() == [len(found) for found in expected]
    for image, found in enumerate(expected):
        padding = (0, spec.max_det - len(found))
        np.testing.assert_array_equal(boxes[image], np.pad(found.boxes_xyxy, (padding, (0, 0))))
        np.testing.assert_array_equal(scores[image], np.pad(found.scores, padding))
        np.testing.assert_array_equal(classes[image], np.pad(found.classes, padding))
    return counts[:, 0].tolist()


def busy(head, anchors, seed=0):
    rng = np.random.default_rng(seed)
    boxes = np.concatenate([rng.uniform(0, 640, (1, anchors, 2)), rng.uniform(8, 120, (1, anchors, 2))], 2)
    return lay_out(head, boxes, rng.random((1, anchors, head.classes)) ** 4)


@pytest.mark.parametrize("options", SPECS, ids=str)
@settings(max_examples=120)
@given(case=raw_heads())
def test_generated_heads(case, options):
    head, raw = case
    assert_conforms(raw, head, Suppression(**options))


@pytest.mark.parametrize("opset", range(11, 24))
@pytest.mark.parametrize("multi_label", [False, True])
def test_every_opset_is_valid_and_conforms(opset, multi_label):
    spec = Suppression(multi_label=multi_label)
    for head in map(head_of, DECODINGS):
        onnx.checker.check_model(
            postprocessing_alone(head, spec, "onnxruntime", opset).model, full_check=True
        )
        assert assert_conforms(busy(head, 200), head, spec, opset=opset) > [20]


@pytest.mark.parametrize("family", DECODINGS, ids=lambda family: family.name)
@pytest.mark.parametrize("position", range(4))
def test_a_busy_image_beside_empty_ones(family, position):
    head = head_of(family, classes=80)
    raw = np.repeat(busy(head, 8400) * 0, 4, axis=0)
    raw[position] = busy(head, 8400)
    assert assert_conforms(raw, head, Suppression()) == [300 * (image == position) for image in range(4)]


def test_small_twins_of_a_high_class_keep_their_precision():
    # Their IoU is just above 0.5, which a shift by class would round away.
    raw = single((600, 600, 604, 604, 0.9, 1202), (600, 600, 604, 602.01, 0.8, 1202), classes=1203)
    assert assert_conforms(raw, head_of(classes=1203), Suppression(iou=0.5)) == [1]


@pytest.mark.parametrize("conf", [0.001, 0.1, 0.25, 0.3, 0.999])
def test_the_prefilter_keeps_a_score_just_above_the_threshold(conf):
    above = np.nextafter(np.float32(conf), np.float32(1))
    raw = single((0, 0, 4, 4, conf, 0), (8, 8, 12, 12, above, 79), (20, 20, 24, 24, 0, 0), classes=80)
    raw[0, 4:83, 1] = -6e-8  # ONNX Runtime's sigmoid can dip this far below zero
    assert assert_conforms(raw, head_of(classes=80), Suppression(conf=conf)) == [1]
