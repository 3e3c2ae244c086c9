"""The caps that a graph shows."""

from typing import get_args

import numpy as np
import onnx
import pytest

import deploytool
from deploytool.graph.caps import read_caps
from deploytool.graph.select import HeadFacts
from deploytool.graph.splice import postprocessing_alone, splice
from deploytool.heads.asked import Asked
from deploytool.heads.families import YOLOV8
from deploytool.heads.probe import choose_shape
from deploytool.heads.survey import caps_of, declared_rows, survey
from deploytool.runtimes.ort import OnnxModel
from deploytool.spec.suppression import Suppression
from deploytool.spec.targets import Target
from tests.builders import anonymous, edited
from tests.tails import PLUGIN_OUTPUTS, V8, best_class, efficient_nms, per_class, with_tail

HEAD, ANCHORS = YOLOV8.with_classes(3).as_one_table("head"), 1344
TABLE = "float[M,7] table"
UNCAPPED = best_class(limits=", all, iou, conf").replace("table =", "every =")
RANKED = f"{V8} {UNCAPPED} marks = Gather <axis = 1> (every, s6)  n = Shape(marks)"
SORT = "top, order = TopK(marks, k)  table = Gather(every, order)"
BEST = "most = ReduceMax <axes = [2], keepdims = 0> (all_scores)"
WAYS_TO_WRITE_50 = {
    "constant": f"k = Identity(i50) {SORT}",
    "Min": f"k = Min(n, i50) {SORT}",
    "Where": f"more = Less(i50, n)  k = Where(more, i50, n) {SORT}",
    "Where, turned round": f"fewer = Less(n, i50)  k = Where(fewer, n, i50) {SORT}",
    "Clip": f"k = Clip(n, s0, s50) {SORT}",
    "ReduceMin": f"both = Concat <axis = 0> (i50, n)  k = ReduceMin(both) {SORT}",
    "sort and slice": "top, order = TopK(marks, n)  few = Slice(order, i0, i50)  table = Gather(every, few)",
    "slice": "table = Slice(every, i0, i50, i0)",
}
NO_CAPS = {
    "a full sort": f"k = Identity(n) {SORT}",
    "a floor": f"fewer = Less(n, i50)  k = Where(fewer, i50, n) {SORT}",
    "columns": "table = Slice(every, i0, i7, i1)",
}


def caps_in(proto):
    model = OnnxModel("model", proto)
    return read_caps(model.flow, model.outputs)


def after_the_detector(raw, text, outputs=TABLE, **constants):
    model = onnx.load(raw)
    with_tail(outputs, text, offset=4096.0, s6=6, s50=50, **constants)(model)
    return model


def among_the_best(selection):
    """A head whose rows are those at `chosen`, which the selection works out from `most` [1,N]."""
    every = "all_rows = Transpose <perm = [0, 2, 1]> (head)  all_scores = Slice(all_rows, i4, all, i2)"
    rows = "places_ = Unsqueeze(chosen, i2)  rows = GatherND <batch_dims = 1> (all_rows, places_)"
    return V8.replace("rows = Transpose <perm = [0, 2, 1]> (head)", f"{every} {BEST} {selection} {rows}")


@pytest.mark.parametrize("text", WAYS_TO_WRITE_50.values(), ids=WAYS_TO_WRITE_50)
def test_a_cap_after_the_nms_is_read_however_it_is_written(raw, text):
    assert caps_in(after_the_detector(raw, f"{RANKED} {text}")) == {"max_det": 50}


@pytest.mark.parametrize("text", NO_CAPS.values(), ids=NO_CAPS)
def test_what_removes_no_rows_is_no_cap(raw, text):
    assert caps_in(after_the_detector(raw, f"{RANKED} {text}")) == {}


def test_a_sort_for_one_more_output_is_no_cap(raw):
    text = f"{RANKED} table = Identity(every)  top, order = TopK(marks, i1)"
    assert caps_in(after_the_detector(raw, text, f"{TABLE}, float[1] top")) == {}


def test_the_operators_cap_is_per_class_only_with_several(raw):
    assert caps_in(after_the_detector(raw, f"{V8} {per_class()}", "int64[M,3] kept")) == {"max_per_class": 50}
    assert caps_in(after_the_detector(raw, f"{V8} {best_class()}")) == {"max_det": 50}


def test_a_plugins_attributes_are_caps(raw):
    plugin = efficient_nms(max_output_boxes=None, keepTopK=50, topK=20).replace("Efficient", "Batched")
    caps = caps_in(after_the_detector(raw, f"{V8} {plugin}", PLUGIN_OUTPUTS))
    assert caps == {"max_det": 50, "max_per_class": 20}


@pytest.mark.parametrize(
    ("selection", "expected"),
    [
        ("top, chosen = TopK(most, i99)", 99),
        ("top, order = TopK(most, anchors)  chosen = Slice(order, i0, i99, i1)", 99),
        ("top, chosen = TopK(most, anchors)", None),
    ],
)
def test_a_sort_before_the_nms_caps_the_candidates_unless_it_takes_all(raw, selection, expected):
    model = after_the_detector(raw, f"{among_the_best(selection)} {best_class()}", anchors=[ANCHORS])
    assert caps_in(model).get("max_candidates") == expected


def test_queries_that_are_selected_before_a_learned_layer_are_no_cap(raw):
    text = among_the_best("top, chosen = TopK(most, i99)").replace(
        "scores = Slice(rows, i4, all, i2)",
        "refined = MatMul(rows, layer)  first = Slice(rows, i4, all, i2)  scores = Add(first, refined)",
    )
    model = after_the_detector(raw, f"{text} {best_class()}", layer=np.ones((7, 3), np.float32))
    assert caps_in(model) == {"max_det": 50}


def test_a_cap_on_each_level_is_none_on_all_candidates(raw):
    levels = """fine, coarse = Split <axis = 1> (most)  top_a, a = TopK(fine, i99)
        top_b, b = TopK(coarse, i99)  chosen = Concat <axis = 1> (a, b)"""
    assert caps_in(after_the_detector(raw, f"{among_the_best(levels)} {best_class()}")) == {"max_det": 50}


@pytest.mark.parametrize("target", get_args(Target))
@pytest.mark.parametrize("anchors", [ANCHORS, 100, None])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"multi_label": True},
        {"agnostic": True, "max_det": 20, "max_candidates": 500},
        {"max_candidates": 30},
        {"nms": "soft-gaussian", "merge_iou": 0.5, "max_candidates": 500},
        {"nms": "diou"},
        {"nms": "none"},
    ],
    ids=str,
)
def test_our_own_caps_are_those_asked_for(target, anchors, settings):
    spec = Suppression(**settings)
    if target == "efficientnms" and spec.nms != "hard":
        return
    model = postprocessing_alone(HeadFacts(HEAD, anchors), target, spec, 17).model
    limit = spec.max_candidates or (None if target == "onnxruntime" else 3840)
    asked = {"max_det": spec.max_det, "max_per_class": spec.max_det, "max_candidates": limit}
    caps = caps_in(model)
    assert caps.items() <= asked.items()
    if spec.nms != "none" and not anchors:
        assert caps.get("max_candidates") == limit


@pytest.mark.parametrize("target", get_args(Target))
def test_a_sort_of_every_anchor_of_ours_is_no_cap_without_its_names(raw, target):
    source = onnx.load(raw)
    facts = HeadFacts(HEAD.as_one_table(source.graph.output[0].name), ANCHORS)
    model = splice(source, facts, target, Suppression()).model
    anonymous(model)
    caps = caps_in(model)
    assert (caps["max_det"], caps.get("max_candidates", 3840)) == (300, 3840)


def surveyed(path):
    model = OnnxModel.load(path)
    return survey(model, choose_shape(model, None), Asked())


def test_rows_are_a_cap_only_where_they_are_declared(raw, exported, tmp_path):
    assert declared_rows(surveyed(exported)) == 300
    text = f"""{V8} {UNCAPPED} six = Gather <axis = 1> (every, columns_)
        padded = Concat <axis = 0> (six, dummy)  dets = Unsqueeze(padded, i0)"""
    constants = {"offset": 4096.0, "columns_": [1, 2, 3, 4, 6, 5], "dummy": np.zeros((1, 6), np.float32)}
    growing = surveyed(edited(raw, tmp_path / "m.onnx", with_tail("float[1,M,6] dets", text, **constants)))
    assert growing.refusal is None
    assert caps_of(growing) == {}


def test_replace_keeps_a_cap_that_is_written_with_where(raw, tmp_path):
    onnx.save(after_the_detector(raw, f"{RANKED} {WAYS_TO_WRITE_50['Where']}"), tmp_path / "m.onnx")
    done = deploytool.export(tmp_path / "m.onnx", tmp_path / "out.onnx", replace=True)
    assert done.contract.suppression.max_det == 50


@pytest.mark.parametrize(("cap", "max_det"), [("i5000", 3840), ("all", 3840), ("i50", 300)])
def test_replace_cuts_no_crowd_that_a_cap_per_class_allowed(raw, cap, max_det, tmp_path):
    tail = with_tail("int64[M,3] kept", f"{V8} {per_class(limits=f', {cap}, iou, conf')}")
    done = deploytool.export(
        edited(raw, tmp_path / "m.onnx", tail), tmp_path / "out.onnx", replace=True, target="tensorrt"
    )
    assert done.contract.suppression.max_det == max_det
