"""Each rule, on a graph that has the fault and on a twin that has not."""

from typing import get_args

import numpy as np
import onnx
import pytest
from onnxruntime.quantization import CalibrationDataReader, QuantFormat, quantize_static

import deploytool
from deploytool.audit.rules import CODES, audit
from deploytool.heads.survey import nms_in_graph
from deploytool.runtimes.ort import OnnxModel
from deploytool.spec.targets import Target
from tests.builders import ROOT, contract_of, edited, with_contract, without_metadata
from tests.tails import PLUGIN_OUTPUTS, V8, best_class, efficient_nms, graph_of, per_class

KEPT, TABLE = "int64[M,3] kept", "float[M,7] table"
FIRST_IMAGE = """own = Gather(corners, s0)  one = Unsqueeze(own, i0)  best = ReduceMax <axes = [2]> (scores)
    marks = Gather(best, s0)  row = Unsqueeze(marks, i01)
    kept = NonMaxSuppression(one, row, i50, iou, conf)"""
SECOND_IMAGE = """own2 = Gather(corners, s1)  one2 = Unsqueeze(own2, i0)  marks2 = Gather(best, s1)
    row2 = Unsqueeze(marks2, i01)  kept2 = NonMaxSuppression(one2, row2, i50, iou, conf)"""
FILTERED = "passed = GreaterOrEqual(scores, conf)  on = Cast <to = 1> (passed)  left = Mul(scores, on)"
PAIRS = """flat = Flatten(scores)  top, pair = TopK(flat, i50)  kept = Mod(pair, classes)"""
ANCHORS = """best = ReduceMax <axes = [2], keepdims = 0> (scores)  top, kept = TopK(best, k)"""
HALF = "boxes16 = Cast <to = 10> (corners)  scores16 = Cast <to = 10> (scores)"


def tail(text, outputs=KEPT, batch=1, channels=84, anchors=8400, **constants):
    return graph_of(f"float[{batch},{channels},{anchors}] head", outputs, f"{V8} {text}", **constants)


def plugin(op="EfficientNMS_TRT", **changes):
    text = f"{HALF} {efficient_nms(**changes)}".replace("EfficientNMS_TRT", op)
    return tail(text, PLUGIN_OUTPUTS)


def offset(size, channels=84):
    return tail(best_class(), TABLE, channels=channels, offset=size)


def twice(second_input):
    text = f"""{per_class()}  anchor = Gather <axis = 1> (kept, s2)  few = Gather <axis = 1> (corners, anchor)
        again = NonMaxSuppression({second_input}, by_class, i50, iou, conf)"""
    return tail(text, f"{KEPT}, int64[N,3] again")


def findings(model):
    found = audit(nms_in_graph(OnnxModel("m", model)), None, model)
    return {each.code: each for each in found}


SOUND = tail(per_class())
LIMITS_AS_INPUTS = graph_of(
    "float[1,84,99] head, float low_score, float overlap",
    KEPT,
    f"{V8} {per_class(limits=', i50, overlap, low_score')}",
)
CASES = {
    "baked": ("baked-thresholds", "--conf 0.3 --iou 0.6", SOUND, LIMITS_AS_INPUTS),
    "no conf": ("no-score-threshold", "no score threshold", tail(per_class(limits=", i50, iou")), SOUND),
    "conf 0": (
        "no-score-threshold",
        "threshold of 0",
        tail(per_class(), conf=0.0),
        tail(f"{FILTERED} {per_class(limits=', i50, iou').replace('(scores)', '(left)')}"),
    ),
    "no iou": ("no-iou-threshold", "means 0", tail(per_class(limits=", i50")), LIMITS_AS_INPUTS),
    "iou 1": ("no-iou-threshold", "is 1", tail(per_class(), iou=1.0), SOUND),
    "cap 0": ("no-cap", "no box is ever selected", tail(per_class(limits="")), SOUND),
    "no cap": (
        "no-cap",
        "9.22e+18",
        tail(per_class(limits=", all, iou, conf")),
        tail(f"{per_class(limits=', all, iou, conf')} few = Slice(kept, i0, i50, i0)", "int64[M,3] few"),
    ),
    "first image": ("unrolled-batch", "first image", tail(FIRST_IMAGE, batch="B"), tail(FIRST_IMAGE)),
    "a copy per image": (
        "unrolled-batch",
        "each of 2 images",
        tail(f"{FIRST_IMAGE} {SECOND_IMAGE}", f"{KEPT}, int64[N,3] kept2", batch=2),
        tail(per_class(), batch="B"),
    ),
    "flat": ("no-batch-axis", "[M,7]", offset(0.0), plugin()),
    "overflow": ("class-offset-fp16", "from class 9 on", offset(7680.0), offset(7680.0, channels=5)),
    "coarse": ("class-offset-fp16", "steps of 32 px", offset(640.0), offset(640.0, channels=7)),
    "normalised": ("class-offset-fp16", "steps of 50 px", offset(0.0125), offset(0.0)),
    "fp16": ("nms-in-fp16", "float16", plugin(boxes="boxes16", scores="scores16"), plugin()),
    "topk": ("topk-limit", "K is 3841", tail(ANCHORS, k=[3841]), tail(ANCHORS, k=[3840])),
    "pairs": ("candidate-limit", "672000", plugin(score_threshold=0.001), plugin()),
    "anchors": (
        "candidate-limit",
        "5001",
        tail(best_class(), TABLE, anchors=5001, conf=0.001, offset=0.0),
        tail(best_class(), TABLE, anchors=5000, conf=0.001, offset=0.0),
    ),
    "plugin": ("plugin-only", "EfficientNMS_TRT", plugin(), SOUND),
    "removed": ("removed-operator", "BatchedNMS_TRT", plugin("BatchedNMS_TRT"), plugin()),
    "dense path": (
        "efficientnms-low-threshold",
        "0.006",
        plugin(score_threshold=0.006),
        plugin(score_threshold=0.007),
    ),
    "sticky": ("efficientnms-no-class-agnostic", "left out", plugin(class_agnostic=None), plugin()),
    "twice": ("double-nms", "NonMaxSuppression at kept", twice("few"), twice("corners")),
    "repeated boxes": ("topk-over-pairs", "80 classes", tail(PAIRS, classes=80), tail(ANCHORS, k=[50])),
}


@pytest.mark.parametrize(("code", "phrase", "faulty", "twin"), CASES.values(), ids=CASES)
def test_a_rule_finds_its_fault_and_spares_the_twin(code, phrase, faulty, twin):
    finding = findings(faulty)[code]
    assert phrase in finding.message
    assert finding.location in {name for node in faulty.graph.node for name in node.output}
    assert code not in findings(twin)


@pytest.mark.parametrize("limits", [", i50, iou", ", i50, iou, zero"])
@pytest.mark.parametrize(
    ("compared", "is_score"),
    [
        ("value = ReduceMin <axes = [2]> (size)", False),
        ("w = Slice(rows, i2, i3, i2)  h = Slice(rows, i3, i4, i2)  value = Mul(w, h)", False),
        ("a = Slice(corners, i0, i1, i2)  b = Slice(corners, i2, i3, i2)  value = Sub(b, a)", False),
        ("value = ReduceMax <axes = [2]> (scores)", True),
        ("value = Slice(rows, i4, i5, i2)", True),
        ("side = ReduceMin <axes = [2]> (size)  value = Mul(side, scores)", True),
    ],
)
def test_a_filter_on_size_is_no_score_threshold(compared, is_score, limits):
    masked = f"{compared}  passed = Greater(value, half)  on = Cast <to = 1> (passed)  left = Mul(scores, on)"
    model = tail(f"{masked} {per_class(limits=limits).replace('(scores)', '(left)')}", zero=0.0)
    assert ("no-score-threshold" in findings(model)) != is_score


def test_a_sound_foreign_nms_only_lacks_a_contract():
    assert set(findings(SOUND)) == {"baked-thresholds"}
    assert not findings(LIMITS_AS_INPUTS)


def test_nodes_out_of_order_hide_nothing():
    shuffled = offset(7680.0)
    shuffled.graph.node.reverse()
    assert findings(shuffled) == findings(offset(7680.0))


@pytest.mark.parametrize("form", [QuantFormat.QDQ, QuantFormat.QOperator])
def test_a_raw_head_under_one_int8_scale(raw, tmp_path, form):
    class Noise(CalibrationDataReader):
        def __init__(self):
            self.feeds = iter([{"images": np.random.default_rng(0).random((1, 3, 256, 256), np.float32)}])

        def get_next(self):
            return next(self.feeds, None)

    def codes(**options):
        quantize_static(raw, tmp_path / "m.onnx", Noise(), form, **options)
        return [each.code for each in deploytool.inspect(tmp_path / "m.onnx").findings]

    assert codes() == ["nms-missing", "shared-int8-scale"]
    assert codes(op_types_to_quantize=["Conv"]) == ["nms-missing"]


@pytest.mark.parametrize("target", get_args(Target))
@pytest.mark.parametrize(
    "options", [{}, {"conf": 0.001, "multi_label": True, "max_candidates": 99, "precision": "fp16"}], ids=len
)
def test_our_exports_pass_strict(cli, raw, tmp_path, target, options):
    deploytool.export(raw, tmp_path / "m.onnx", target=target, **options)
    shown = cli("inspect", tmp_path / "m.onnx", "--strict", "--json")
    assert (shown.status, shown.json["findings"]) == (0, [])


@pytest.mark.parametrize(("name", "value"), [("iou", 0.5), ("conf", 0.3), ("max_det", 100), ("nms", "diou")])
def test_a_graph_that_differs_from_its_contract(exported, tmp_path, name, value):
    contract = contract_of(exported)
    contract["suppression"][name] = value
    (finding,) = deploytool.inspect(edited(exported, tmp_path / "m.onnx", with_contract(contract))).findings
    assert finding.code == "graph-differs"
    assert f"{value}, but the graph has" in finding.message


def test_strict_decides_only_the_exit_status(cli, exported, tmp_path):
    model = edited(exported, tmp_path / "m.onnx", without_metadata)
    lenient, strict = cli("inspect", model), cli("inspect", model, "--strict")
    assert (lenient.status, strict.status, lenient.out) == (0, 1, strict.out)
    assert "baked-thresholds at deploytool/NonMaxSuppression" in strict.out
    (finding,) = cli("inspect", model, "--json").json["findings"]
    assert list(finding) == ["code", "location", "message", "fix"]


def test_a_missing_nms_fails_strict_unless_it_is_ignored(cli, raw):
    assert cli("inspect", raw, "--strict").status == 1
    assert cli("inspect", raw, "--strict", "--ignore", "nms-missing").status == 0
    assert cli("inspect", raw, "--ignore", "nms-mising").refused("--ignore", "nms-missing")


@pytest.mark.parametrize("op", ["NonMaxSuppression", "EfficientNMS_TRT", "TopK", "Slice", "Mul", "Split"])
def test_a_node_without_its_inputs_is_no_crash(op):
    model = tail(best_class(), TABLE, batch="B", offset=7680.0)
    for node in model.graph.node:
        if node.output[0] in ("shift", "row"):
            node.CopyFrom(onnx.helper.make_node(op, [], node.output))
    assert "baked-thresholds" in findings(model)


def test_the_manual_lists_every_code():
    manual = (ROOT / "docs" / "audit.md").read_text()
    assert [code for code in CODES if f"| `{code}` |" not in manual] == []
