"""`EfficientNMS_TRT` on ONNX Runtime, against a plain loop that follows NVIDIA's description and source."""

import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import deploytool
from deploytool.graph.emulate import emulated
from deploytool.graph.select import HeadFacts
from deploytool.graph.splice import postprocessing_alone
from deploytool.spec.suppression import Suppression
from tests.builders import edited
from tests.heads import SCORES, head_of

USUAL = {
    "score_threshold": 0.25,
    "iou_threshold": 0.5,
    "max_output_boxes": 20,
    "background_class": -1,
    "score_activation": 0,
    "box_coding": 0,
}


def in_order(box):
    return np.concatenate([np.minimum(box[:2], box[2:]), np.maximum(box[:2], box[2:])])


def overlap(a, b):
    a, b = in_order(a), in_order(b)
    shared = np.maximum(np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2]), 0).prod()
    return shared and shared / ((a[2:] - a[:2]).prod() + (b[2:] - b[:2]).prod() - shared)


def by_loop(boxes, scores, anchors, a):
    """One image's rows of box, score and class."""
    threshold = a["score_threshold"]
    if a["score_activation"]:
        threshold = np.log(threshold / (1 - threshold))
    pairs = []
    for (anchor, kind), score in np.ndenumerate(scores):
        if score >= np.float32(threshold) and kind != a["background_class"]:
            pairs.append((score, anchor, kind))
        elif a["score_threshold"] < 0.007:
            pairs.append((np.float32(-32768), anchor, kind))
    kept = []
    for score, anchor, kind in sorted(pairs, key=lambda pair: -pair[0])[:5000]:
        box = boxes[anchor, kind] if boxes.ndim == 3 else boxes[anchor]
        if anchors is not None and a["box_coding"]:
            prior = anchors[anchor]
            box = np.concatenate([box[:2] * prior[2:] + prior[:2], prior[2:] * np.exp(box[2:])])
        elif anchors is not None:
            box = in_order(box) + in_order(anchors[anchor])
        if a["box_coding"]:
            box = np.concatenate([box[:2] - box[2:] / 2, box[:2] + box[2:] / 2])
        rivals = (other for other, _, theirs in kept if theirs == kind or a.get("class_agnostic"))
        if len(kept) < a["max_output_boxes"] and all(
            overlap(box, other) < a["iou_threshold"] for other in rivals
        ):
            kept.append((box, (1 + np.tanh(score / 2)) / 2 if a["score_activation"] else score, kind))
    return [[*box, score, kind] for box, score, kind in kept]


def by_emulation(inputs, attributes, opset=13, domain="TRT"):
    """The node as other exporters write it: any domain, and outputs of no known type."""
    names = ["count", "kept_boxes", "kept_scores", "kept_classes"]
    graph = onnx.helper.make_graph(
        [onnx.helper.make_node("EfficientNMS_TRT", list(inputs), names, domain=domain, **attributes)],
        "foreign",
        [
            onnx.helper.make_tensor_value_info(
                name, onnx.helper.np_dtype_to_tensor_dtype(each.dtype), each.shape
            )
            for name, each in inputs.items()
        ],
        [onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["?"]) for name in names],
    )
    model = onnx.helper.make_model_gen_version(graph, opset_imports=[onnx.helper.make_opsetid("", opset)])
    return onnxruntime.InferenceSession(emulated(model).SerializeToString()).run(None, inputs)


@settings(max_examples=250)
@given(
    seed=st.integers(0, 2**32 - 1),
    attributes=st.fixed_dictionaries(
        {
            "score_threshold": st.sampled_from([0.25, 0.5, 0.001]),
            "iou_threshold": st.sampled_from([0.5, 0.25, 1.0]),
            "max_output_boxes": st.sampled_from([20, 3, 100]),
            "background_class": st.sampled_from([-1, 0]),
            "score_activation": st.sampled_from([0, 1]),
            "box_coding": st.sampled_from([0, 1]),
        },
        optional={"class_agnostic": st.sampled_from([0, 1])},
    ),
    per_class=st.booleans(),
    anchor_images=st.sampled_from([0, 1, 2]),
    opset=st.sampled_from([11, 13, 18]),
    domain=st.sampled_from(["TRT", ""]),
)
def test_every_attribute_and_input_form(seed, attributes, per_class, anchor_images, opset, domain):
    rng = np.random.default_rng(seed)
    boxes = rng.integers(0, 5, (2, 12, *[3] * per_class, 4)).astype(np.float32) * 4
    if anchor_images and attributes["box_coding"]:
        boxes = rng.normal(0, 0.5, boxes.shape).astype(np.float32)
    scores = (
        rng.choice(SCORES, (2, 12, 3)) * 4 - 2
        if attributes["score_activation"]
        else rng.choice(SCORES, (2, 12, 3))
    )
    anchors = rng.integers(1, 4, (anchor_images, 12, 4)).astype(np.float32) * 4
    inputs = {"boxes": boxes, "scores": scores} | ({"anchors": anchors} if anchor_images else {})
    counts, *columns = by_emulation(inputs, attributes, opset, domain)
    assert (counts.dtype, columns[2].dtype) == (np.int32, np.int32)
    for image, table in enumerate(np.dstack(columns)):
        rows = by_loop(
            boxes[image], scores[image], anchors[image % anchor_images] if anchor_images else None, attributes
        )
        assert counts[image].tolist() == [len(rows)]
        np.testing.assert_allclose(table, rows + [[0] * 6] * (len(table) - len(rows)), atol=1e-4)


def apart(count):
    return (np.arange(count, dtype=np.float32)[:, None] * 2 + np.float32([0, 0, 1, 1]))[None]


def test_only_the_best_5000_pairs_enter():
    scores = np.linspace(1, 0.5, 6000, dtype=np.float32).reshape(1, 3000, 2)
    counts, *_ = by_emulation({"boxes": apart(3000), "scores": scores}, USUAL | {"max_output_boxes": 6000})
    assert counts.item() == 5000


def test_half_precision_in_and_out_and_attributes_written_as_lists():
    inputs = {"boxes": apart(2).astype(np.float16), "scores": np.float16([[[0.3], [0.1]]])}
    counts, boxes, scores, _ = by_emulation(
        inputs, USUAL | {"background_class": [-1], "score_threshold": 0.30006}
    )
    assert (counts.item(), boxes.dtype, scores[0, 0]) == (1, np.float16, np.float16(0.3))


@pytest.mark.parametrize(
    "fault", [{"box_coding": None}, {"iou_threshold": 0.0}, {"score_threshold": 0}], ids=str
)
def test_a_node_that_tensorrt_would_reject_is_not_emulated(fault):
    with pytest.raises(deploytool.InputError, match=next(iter(fault))):
        by_emulation({"boxes": apart(2), "scores": np.ones((1, 2, 1), np.float32)}, USUAL | fault)


@pytest.mark.parametrize("threshold", [0, 0.3])
def test_our_node_has_every_attribute_with_the_type_that_the_plugin_checks(threshold):
    spec = Suppression(conf=threshold, iou=threshold)
    graph = postprocessing_alone(HeadFacts(head_of()), "efficientnms", spec, 17).model.graph
    (node,) = (node for node in graph.node if node.op_type == "EfficientNMS_TRT")
    attributes = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
    assert {name: type(value) for name, value in attributes.items()} == {
        name: type(value) for name, value in (USUAL | {"class_agnostic": 0, "plugin_version": b"1"}).items()
    }
    for name in ("score_threshold", "iou_threshold"):
        assert max(np.float32(threshold), 1e-38) < attributes[name] < threshold + 1e-7


@pytest.fixture(scope="module")
def ours(raw, tmp_path_factory):
    return deploytool.export(raw, tmp_path_factory.mktemp("plugin") / "out.onnx", target="efficientnms").path


def test_emulation_needs_leave_is_named_and_is_no_tensorrt_result(cli, raw, ours, scenes):
    gate = ["verify", raw, ours, "--images", scenes]
    assert cli(*gate).refused("--allow-emulated", status=3)
    assert cli(*gate, "--allow-emulated", "--require", "tensorrt").refused("--require tensorrt", status=3)
    assert "Ran on ONNX Runtime, with EfficientNMS_TRT emulated" in cli(*gate, "--allow-emulated").out
    verdict = cli(*gate, "--allow-emulated", "--conf", 0.25, "--json").json
    assert (verdict["passed"], verdict["runtimes"]) == (True, ["onnxruntime"])
    assert verdict["comparisons"][0]["candidate"]["emulated"]
    assert verdict["comparisons"][0]["in_graph"]["conf"] == 0.25

    assert cli("predict", ours, "--images", scenes).refused("--allow-emulated", status=3)
    found = cli("predict", ours, "--images", scenes, "--allow-emulated", "--iou", 0.45)
    assert (found.status, "emulated" in found.err) == (0, True)


def as_others_export(**attributes):
    """The plugin straight after the head, with every class's score."""

    def edit(model):
        tail = onnx.parser.parse_graph(
            f"""tail () => (int32[n,1] num, float[n,20,4] boxes, float[n,20] scores, int32[n,20] labels) {{
                rows = Transpose<perm=[0,2,1]>({model.graph.output[0].name.join('""')})
                sizes = Constant<value_ints=[4,3]>()
                centred, probabilities = Split<axis=2>(rows, sizes)
            }}"""
        )
        names = [output.name for output in tail.output]
        values = USUAL | {"box_coding": 1, "max_output_boxes": 300} | attributes
        model.graph.node.extend(
            [
                *tail.node,
                onnx.helper.make_node("EfficientNMS_TRT", ["centred", "probabilities"], names, **values),
            ]
        )
        del model.graph.output[:]
        model.graph.output.extend(tail.output)

    return edit


def test_anyone_s_file_is_verified_and_its_faults_are_found(raw, scenes, tmp_path):
    def codes(options, **attributes):
        foreign = edited(raw, tmp_path / "foreign.onnx", as_others_export(**attributes))
        (comparison,) = deploytool.verify(raw, foreign, scenes, allow_emulated=True, **options).comparisons
        return {finding.code for finding in comparison.findings}

    assert codes({"multi_label": True}) == set()
    assert codes({}, score_threshold=0.05) == {"boxes-differ"}  # the plugin is multi-label
    assert "graph-differs" in codes({"multi_label": True, "agnostic": False}, class_agnostic=1)
    assert "malformed-output" in codes({"multi_label": True}, score_threshold=0.006)
