"""Every method and option, on every target and in the GPU kernel, gives the reference's result."""

from itertools import product
from typing import get_args

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from deploytool.boxes.decode import decode_batch
from deploytool.boxes.detections import Detections
from deploytool.compare.validity import is_valid_suppression
from deploytool.data.batches import stream
from deploytool.data.images import find_images
from deploytool.errors import InputError
from deploytool.graph.select import HeadFacts
from deploytool.graph.splice import postprocessing_alone
from deploytool.heads.families import DECODINGS, YOLOV5
from deploytool.runtimes.ort import OnnxModel
from deploytool.spec.preprocess import PRESETS
from deploytool.spec.suppression import Suppression
from deploytool.spec.targets import Target
from deploytool.spec.tolerances import LAST_BITS
from tests.heads import METHODS, by_graph, by_reference, head_of, lay_out, raw_heads, single, specs

OPTIONS = [
    {},
    {"iou": 0.5, "conf": 0.5, "sigma": 0.1, "diou_beta": 0.6},
    {"iou": 0, "conf": 0},
    {"agnostic": True, "iou": 0.25},
    {"class_group": [[0, 2]]},
    {"multi_label": True},
    {"multi_label": True, "max_candidates": 5},
    {"max_candidates": 5, "max_det": 3},
    {"small_box": 12, "small_box_iou": 0.125},
    {"pixel_offset": True},
    {"min_area": 64},
    {"merge_iou": 0.25, "iou": 0.75},
]
BEYOND_EFFICIENTNMS = {"class_group", "small_box", "pixel_offset"}
TARGETS = get_args(Target)
LOWERINGS = [*TARGETS, "kernel"]


def can(target, method="hard", options=()):
    return target != "efficientnms" or (method == "hard" and BEYOND_EFFICIENTNMS.isdisjoint(options))


def has_its_own_graph(target, method):
    """The others are those of `portable`, and `test_options_in_combination` still draws them."""
    return method == "hard" or (
        target != "tensorrt" and (method != "none" or target not in ("plugin", "kernel"))
    )


def each_of(targets=LOWERINGS, methods=METHODS):
    return pytest.mark.parametrize(
        ("target", "method"), [case for case in product(targets, methods) if can(*case)]
    )


every_target = pytest.mark.parametrize("target", LOWERINGS)
every_method = pytest.mark.parametrize("method", METHODS)
every_option = pytest.mark.parametrize(
    ("target", "method", "options"),
    [case for case in product(LOWERINGS, METHODS, OPTIONS) if can(*case) and has_its_own_graph(*case[:2])],
    ids=str,
)


def examples(count, target):
    """Triton's interpreter is a hundred times as slow as ONNX Runtime."""
    return settings(max_examples=count // 4 if target == "kernel" else count)


def assert_conforms(raw, head, spec, target, **lowering):
    counts, boxes, scores, classes = outputs = by_graph(raw, head, spec, target, **lowering)
    assert [each.dtype for each in outputs] == ["int32", "float32", "float32", "int32"]
    assert (counts.shape, boxes.shape) == ((len(raw), 1), (len(raw), spec.max_det, 4))
    # Products of several decays, and Exp, round differently. Nothing else may.
    gap = 1e-6 if spec.nms.startswith("soft") else 0
    for image, expected in enumerate(by_reference(raw, head, spec)):
        count = counts[image, 0]
        assert not any(each[image, count:].any() for each in outputs[1:])
        actual = Detections(boxes[image], scores[image], classes[image].astype(np.intp))[:count]
        if not actual.same_as(expected, gap):
            assert gap, (actual, expected)
            assert_differs_only_in_a_near_tie(actual, expected, decode_batch(raw, head)[image], spec)
    return counts[:, 0].tolist()


def assert_differs_only_in_a_near_tie(actual, expected, anchors, spec):
    shared = min(len(actual), len(expected))
    row = next((row for row in range(shared) if not actual[[row]].same_as(expected[[row]], 1e-6)), shared)
    ours, theirs = (np.append(side.scores, spec.conf)[row] for side in (actual, expected))
    assert ours == pytest.approx(theirs, abs=1e-6)
    assert spec.merge_iou is not None or is_valid_suppression(actual, anchors, spec, LAST_BITS)


def busy(head, anchors, spread=640, seed=0):
    rng = np.random.default_rng(seed)
    boxes = np.concatenate([rng.uniform(0, spread, (1, anchors, 2)), rng.uniform(8, 120, (1, anchors, 2))], 2)
    return lay_out(head, boxes, rng.random((1, anchors, head.classes)) ** 4)


@pytest.fixture(scope="module")
def real_heads(data):
    network = OnnxModel.load(data / "models" / "yolov5n" / "yolov5n.onnx")
    (batch,) = stream(find_images(data / "coco")[::35], (640, 640), PRESETS["yolo"], 8, None)
    return network.run(batch.tensor)["output0"]


@every_option
@pytest.mark.slow
def test_each_option_on_generated_heads(options, method, target):
    @examples(40, target)
    @given(case=raw_heads())
    def check(case):
        head, raw = case
        assert_conforms(raw, head, Suppression(nms=method, **options), target)

    check()


@every_target
def test_options_in_combination(target):
    @examples(400, target)
    @given(case=raw_heads(), spec=specs(METHODS if can(target, "diou") else ["hard"]), fixed=st.booleans())
    def check(case, spec, fixed):
        head, raw = case
        if not can(target, spec.nms, spec.in_effect()):
            with pytest.raises(InputError, match="--target tensorrt"):
                by_graph(raw, head, spec, target)
            spec = Suppression(**spec.model_dump(exclude={*BEYOND_EFFICIENTNMS, "small_box_iou"}))
        assert_conforms(raw, head, spec, target, fixed=fixed)

    check()


@every_option
@pytest.mark.slow
def test_each_option_on_real_heads(real_heads, options, method, target):
    spec = Suppression(nms=method, **options | {"conf": 0.01})
    heads = real_heads[2:4] if target == "kernel" else real_heads
    assert sum(assert_conforms(heads, head_of(YOLOV5, 80), spec, target, fixed=True)) > 2


@each_of(TARGETS, METHODS[:4])
@pytest.mark.parametrize("opset", [12, 13, 17, 18, 23])
@pytest.mark.slow
def test_every_opset_is_valid_and_conforms(opset, method, target):
    extras = {"multi_label": True, "merge_iou": 0.3, "min_area": 99}
    extras |= {"small_box": 30, "small_box_iou": 0.2} if can(target, method, ["small_box"]) else {}
    for family, options in zip(DECODINGS, ({}, {}, extras, extras), strict=True):
        head, spec = head_of(family), Suppression(nms=method, **options)
        model = postprocessing_alone(HeadFacts(head), target, spec, opset).model
        onnx.checker.check_model(model, full_check=True)
        assert assert_conforms(busy(head, 200), head, spec, target, opset=opset) > [20]


@each_of()
@pytest.mark.parametrize("position", range(3))
@pytest.mark.slow
def test_a_busy_image_beside_empty_ones(position, method, target):
    head = head_of(classes=80)
    raw = np.zeros((3, 84, 8400), np.float32)
    raw[position] = busy(head, 8400)
    assert assert_conforms(raw, head, Suppression(nms=method), target) == [
        300 * (image == position) for image in range(3)
    ]


@each_of()
@pytest.mark.parametrize("falling", [True, False])
@pytest.mark.slow
def test_a_long_chain_of_boxes_that_each_overlap_only_the_next(falling, method, target):
    scores = np.linspace(0.99, 0.6, 700) if falling else np.full(700, 0.9)
    raw = single(*[(6 * link, 0, 6 * link + 10, 10, score, 0) for link, score in enumerate(scores)])
    (count,) = assert_conforms(raw, head_of(), Suppression(nms=method, iou=0.05, max_det=1000), target)
    assert count == (350 if method in ("hard", "diou") else 700)


@each_of()
def test_thousands_of_boxes_in_one_cluster(method, target):
    head = head_of(classes=1)
    spec = Suppression(nms=method, conf=0.001, max_candidates=None if target == "onnxruntime" else 3840)
    assert assert_conforms(busy(head, 9000, spread=12), head, spec, target) > [5]


@every_target
def test_small_twins_of_a_high_class_keep_their_precision(target):
    # Their IoU is just above 0.5, which a shift by class would round away.
    raw = single((600, 600, 604, 604, 0.9, 1202), (600, 600, 604, 602.01, 0.8, 1202), classes=1203)
    assert assert_conforms(raw, head_of(classes=1203), Suppression(iou=0.5), target) == [1]


@each_of()
def test_a_box_too_large_for_float32_harms_no_other(method, target):
    raw = single((0, 0, 1e30, 1e30, 0.9, 0), (0, 0, 1e30, 1e30, 0.8, 0), (0, 0, 9, 9, 0.5, 0))
    assert assert_conforms(raw, head_of(), Suppression(nms=method), target) == [1]


@pytest.mark.parametrize("conf", [0.001, 0.1, 0.25, 0.3, 0.999])
def test_the_prefilter_keeps_a_score_just_above_the_threshold(conf):
    above = np.nextafter(np.float32(conf), np.float32(1))
    raw = single((0, 0, 4, 4, conf, 0), (8, 8, 12, 12, above, 79), (20, 20, 24, 24, 0, 0), classes=80)
    raw[0, 4:83, 1] = -6e-8  # ONNX Runtime's sigmoid can dip this far below zero
    assert assert_conforms(raw, head_of(classes=80), Suppression(conf=conf), "onnxruntime") == [1]


def every_node(nodes):
    for node in nodes:
        yield node
        for attribute in node.attribute:
            yield from every_node(attribute.g.node)


@every_method
@pytest.mark.parametrize("anchors", [8400, None])
def test_portable_has_fixed_shapes_and_operators_that_tensorrt_builds(method, anchors):
    spec = Suppression(nms=method, multi_label=True, merge_iou=0.3)
    model = postprocessing_alone(HeadFacts(head_of(classes=80), anchors), "portable", spec, 17).model
    nodes = [node for graph in (model.graph, *model.functions) for node in every_node(graph.node)]
    assert not {node.op_type for node in nodes} & {"NonMaxSuppression", "NonZero", "Compress", "Unique", "If"}
    constants = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    assert all(constants[node.input[1]] <= 3840 for node in nodes if node.op_type == "TopK")
    for loop in (node for node in nodes if node.op_type == "Loop"):
        assert len(loop.output) == len(loop.input) - 2  # state only: early exit leaves stacked rows unsized


@pytest.mark.parametrize("target", ["onnxruntime", "tensorrt", "portable", "plugin"])
@pytest.mark.parametrize(
    ("method", "name"),
    [("diou", "DIoUNMS"), ("soft-linear", "SoftNMSLinear"), ("soft-gaussian", "SoftNMSGaussian")],
)
def test_each_custom_operator_is_one_named_function(method, name, target):
    model = postprocessing_alone(
        HeadFacts(head_of()), target, Suppression(nms=method, merge_iou=0.3), 17
    ).model
    calls = [(node.domain, node.op_type) for node in model.graph.node if node.domain]
    assert (
        calls
        == [(each.domain, each.name) for each in model.functions]
        == [("deploytool", "Fused" * (target == "plugin") + name), ("deploytool", "MergeBoxes")]
    )
    assert not any(node.domain for each in model.functions for node in every_node(each.node))
