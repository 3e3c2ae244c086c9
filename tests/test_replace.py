"""`export --replace` and `export --strip`."""

from typing import get_args

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import deploytool
from deploytool.graph.strip import without_postprocessing
from deploytool.heads.probe import probe_tensor
from deploytool.spec.targets import Target
from tests.builders import (
    FACTORY,
    WEIGHTS,
    Then,
    anonymous,
    as_yolov5,
    contract_of,
    edited,
    metadata_of,
    to_onnx,
    with_contract,
    with_metadata,
)
from tests.tails import PLUGIN_OUTPUTS, V5, V8, best_class, corners, efficient_nms, per_class, with_tail

KEPT, TABLE = "int64[M,3] kept", "float[M,7] table"
FREE_BATCH = {"dynamic_axes": {"images": {0: "n"}}}
PROBE = probe_tensor((2, 3, 256, 256))
TO_CORNERS = np.kron([[1, 1], [-0.5, 0.5]], np.eye(2)).astype(np.float32)
IN_CORNERS = V8.replace("centred =", "corners =").replace("corners = Concat", "unused = Concat")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.onnx"


def head_of(path):
    onnx.checker.check_model(path, full_check=True)
    (head,) = onnxruntime.InferenceSession(path).run(None, {"images": PROBE})
    return head


class Only(Then):
    """The detector's own head is no place to cut, because the image has another way to the output."""

    def forward(self, images):
        return super().forward(images) + images.mean() * 0


@pytest.fixture(scope="module")
def heads(raw, tmp_path_factory):
    folder = tmp_path_factory.mktemp("heads")
    layouts = {"v5": as_yolov5, "corners": corners}
    return {"v8": raw} | {
        name: to_onnx(Only(layout), folder / f"{name}.onnx", **FREE_BATCH) for name, layout in layouts.items()
    }


def apart(model):
    """As YOLOv8-TensorRT has it: boxes and scores are never joined."""
    join = next(node for node in model.graph.node if node.output[0] == "head")
    for node in model.graph.node:
        if node.output[0] in ("rows", "scores"):
            source = join.input[-1] if node.output[0] == "scores" else "head"
            node.CopyFrom(onnx.helper.make_node("Transpose", [source], node.output, perm=[0, 2, 1]))
    del join.input[-1]


def without_sigmoid(model):
    next(node for node in reversed(model.graph.node) if node.op_type == "Sigmoid").op_type = "Identity"


# The head, its tail, and whether that is agnostic and multi-label.
FOREIGN = {
    "v7 plugin": (
        "v5",
        [with_tail(PLUGIN_OUTPUTS, f"{V5} {efficient_nms('centred', box_coding=1)}")],
        False,
        True,
    ),
    "v8 plugin": (
        "v8",
        [with_tail(PLUGIN_OUTPUTS, f"{V8} {efficient_nms(class_agnostic=1)}"), apart],
        True,
        False,
    ),
    "logits": (
        "v8",
        [without_sigmoid, with_tail(PLUGIN_OUTPUTS, f"{V8} {efficient_nms(score_activation=1)}"), apart],
        False,
        True,
    ),
    "class offset": ("v5", [with_tail(TABLE, f"{V5} {best_class()}", offset=4096.0)], False, False),
    "corners by a matrix": (
        "v5",
        [
            with_tail(
                TABLE,
                f"{V5} {best_class()}".replace("Concat <axis = 2> (low, high)", "MatMul(centred, matrix)"),
                offset=4096.0,
                matrix=TO_CORNERS,
            )
        ],
        False,
        False,
    ),
    "no offset": ("v8", [with_tail(TABLE, f"{V8} {best_class()}", offset=0.0), anonymous], True, False),
    "corners": ("corners", [with_tail(TABLE, f"{IN_CORNERS} {best_class()}", offset=512.0)], False, False),
    "indices": (
        "v8",
        [with_tail(f"{KEPT}, float[B,N,4] centred", f"{V8} {per_class('centred', centres=1)}")],
        False,
        True,
    ),
}


@pytest.mark.parametrize(("head", "edits", "agnostic", "multi_label"), FOREIGN.values(), ids=FOREIGN)
def test_a_foreign_nms_comes_off_and_its_settings_stay(
    heads, out, tmp_path, head, edits, agnostic, multi_label
):
    source = edited(heads[head], tmp_path / "m.onnx", *edits)
    done = deploytool.export(source, out, replace=True)
    spec = done.contract.suppression
    assert (spec.conf, spec.iou, spec.agnostic, spec.multi_label) == (0.3, 0.6, agnostic, multi_label)
    assert {done.settings.origins[name] for name in ("conf", "iou", "agnostic", "multi_label")} == {"graph"}
    assert not deploytool.inspect(out).findings

    deploytool.export(source, out, strip=True)
    image = next(iter(onnx.load(out).graph.input)).name
    (stripped,) = onnxruntime.InferenceSession(out).run(None, {image: PROBE})
    np.testing.assert_allclose(stripped, head_of(heads["v5" if head == "v5" else "v8"]), atol=1e-4)


def filtered(condition):
    return f"{V8} {condition} passed = Where(mask, scores, nothing)" + best_class(
        limits=", i50, iou, low_conf"
    ).replace("(scores)", "(passed)")


# Each keeps scores from 0.3 on. The second value is whether the graph alone shows that.
FILTERS = {
    "before": (filtered("mask = GreaterOrEqual(scores, conf)"), True),
    "turned round": (filtered("mask = Less(conf, scores)"), True),
    "beside one on size": (
        filtered(
            """side = ReduceMin <axes = [2]> (size)  large = Greater(side, half)
            sure = Greater(scores, conf)  mask = And(large, sure)"""
        ),
        False,
    ),
    "after": (
        f"{V8} {best_class(limits=', i50, iou, low_conf')}".replace("table =", "every =")
        + """ last = Gather <axis = 1> (every, s6)  sure = Greater(last, conf)
            table = Compress <axis = 0> (every, sure)""",
        False,
    ),
}


@pytest.mark.parametrize(("text", "shown"), FILTERS.values(), ids=FILTERS)
def test_the_score_threshold_is_the_one_that_acts(raw, scenes, out, tmp_path, text, shown):
    tail = with_tail(TABLE, text, offset=4096.0, low_conf=0.05, nothing=0.0, s6=6)
    source = edited(raw, tmp_path / "m.onnx", tail)
    assert deploytool.inspect(source).nms.settings.get("conf") == (0.3 if shown else None)
    assert deploytool.export(source, out, replace=True).contract.suppression.conf == 0.3


def test_the_conversion_stays_with_the_network(cli, heads, raw, scenes, out, tmp_path):
    notes = with_metadata(author="Ultralytics", args="{'batch': 1, 'nms': True}")
    source = edited(heads["corners"], tmp_path / "m.onnx", *FOREIGN["corners"][1], notes)
    shown = cli("export", source, "-o", out, "--replace", "--iou", 0.5).out
    assert "corners turned into centres" in shown
    origins = {line.split()[0]: line.split()[1:] for line in shown.splitlines() if line.startswith("--")}
    assert (origins["--iou"], origins["--max-det"]) == (["0.5", "given"], ["50", "graph"])
    assert metadata_of(onnx.load(out))["args"] == "{'batch': 1, 'nms': False}"
    assert deploytool.verify(raw, out, scenes).passed
    # `build` lowers an export again from this.
    onnx.save(
        without_postprocessing(onnx.load(out), deploytool.inspect(out).contract.head), tmp_path / "again.onnx"
    )
    np.testing.assert_allclose(head_of(tmp_path / "again.onnx"), head_of(raw), atol=1e-4)


@pytest.mark.parametrize(
    "options",
    [
        *({"target": target} for target in get_args(Target)),
        {"nms": "soft-linear", "merge_iou": 0.4, "min_area": 9000, "max_det": 2, "conf": 0.99},
        {"nms": "none"},
    ],
    ids=str,
)
@pytest.mark.slow
def test_our_own_nms_comes_off_and_its_contract_stays(raw, out, tmp_path, options):
    first = deploytool.export(raw, tmp_path / "m.onnx", names="a,b,c", preprocess="stretch", **options)
    again = deploytool.export(first.path, out, replace=True, max_candidates=99)
    of_the_file = {"source_sha256": True, "head": {"outputs"}}
    kept = first.contract.model_dump(exclude=of_the_file)
    kept["suppression"]["max_candidates"] = 99
    assert (again.contract.model_dump(exclude=of_the_file), again.warnings) == (kept, ())
    assert again.settings.origins["conf"] == "contract"

    deploytool.export(first.path, out, strip=True)
    assert np.array_equal(head_of(out), head_of(raw))
    assert not onnx.load(out).functions
    found = deploytool.inspect(out)
    assert (found.contract, found.names, found.nms.status) == (None, ("a", "b", "c"), "missing")


def test_our_own_nms_comes_off_after_another_tool_renamed_it(exported, out, tmp_path):
    done = deploytool.export(edited(exported, tmp_path / "m.onnx", anonymous), out, replace=True)
    assert done.contract.suppression == deploytool.inspect(exported).contract.suppression


def test_half_precision_and_free_sizes_stay(out, tmp_path):
    first = deploytool.export(
        FACTORY, tmp_path / "m.onnx", weights=WEIGHTS, input_shape=[256], dynamic="all", precision="fp16"
    )
    done = deploytool.export(first.path, out, strip=True)
    assert (done.precision, done.input, done.outputs[0].shape) == (
        "fp16",
        first.input,
        ("batch", 7, "anchors"),
    )
    assert deploytool.export(out, tmp_path / "again.onnx").contract.input_size == (256, 256)


def test_nodes_out_of_order_are_put_in_order(raw, out, tmp_path):
    def reverse(model):
        model.graph.node.reverse()

    source = edited(raw, tmp_path / "m.onnx", *FOREIGN["v8 plugin"][1], reverse)
    deploytool.export(source, out, strip=True)
    np.testing.assert_allclose(head_of(out), head_of(raw), atol=1e-4)
    deploytool.export(edited(raw, source, reverse), out)
    onnx.checker.check_model(out)


def test_a_contract_is_not_taken_on_trust(exported, out, tmp_path):
    contract = contract_of(exported)
    contract["suppression"]["iou"] = 0.9
    contract["head"] |= {"name": "yolov5-transposed", "parts": ["box objectness classes"], "classes": 2}
    done = deploytool.export(
        edited(exported, tmp_path / "m.onnx", with_contract(contract)), out, replace=True
    )
    assert (done.contract.head.name, done.contract.head.classes) == ("yolov8", 3)
    assert done.warnings == ("the old graph had --iou 0.45, but its contract's value is used",)


def test_an_nms_in_fp16_without_a_threshold_is_repaired(raw, out, tmp_path):
    text = f"""{V8} boxes16 = Cast <to = 10> (corners)  scores16 = Cast <to = 10> (scores)
        {per_class("boxes16", ", i50, iou").replace("(scores)", "(scores16)")}"""
    done = deploytool.export(edited(raw, tmp_path / "m.onnx", with_tail(KEPT, text)), out, replace=True)
    assert "no usable --conf" in done.warnings[0]
    assert not deploytool.inspect(out).findings


def changed(old, new, **constants):
    assert old in best_class()
    return with_tail(TABLE, f"{V8} {best_class().replace(old, new)}", offset=512.0, **constants)


COLUMNS = "columns = Concat <axis = 2> (corners, label, best)"
MAPS = "float[B,1,H,W] masks"
REFUSED = {
    "other classes": (
        changed(COLUMNS, "next = Add(label, one) " + COLUMNS.replace("label", "next"), one=1.0),
        "no reading of",
    ),
    "other scores": (
        changed(COLUMNS, "root = Sqrt(best) " + COLUMNS.replace("best", "root")),
        "no reading of",
    ),
    "other units": (
        changed(COLUMNS, "small = Mul(corners, half) " + COLUMNS.replace("corners", "small")),
        "no reading of",
    ),
    "background": (with_tail(PLUGIN_OUTPUTS, f"{V8} {efficient_nms(background_class=0)}"), "no reading of"),
    "centres as corners": (
        with_tail(PLUGIN_OUTPUTS, f"{V8} {efficient_nms('centred')}"),
        "not a decoded head",
    ),
    "masks": (
        with_tail(f"{KEPT}, {MAPS}", f"{V8} {per_class()} masks = ReduceMean <axes = [1]> (images)"),
        "masks and keypoints",
    ),
    "malformed": (
        with_tail(KEPT, f"{V8} {per_class()}".replace("Concat <axis = 2>", "Concat")),
        "cannot load",
    ),
    "cycle": (changed("Mul(label,", "Mul(picked,"), "cannot load"),
    "old plugin": (
        with_tail(PLUGIN_OUTPUTS, f"{V8} {efficient_nms().replace('EfficientNMS', 'BatchedNMS')}"),
        "BatchedNMS_TRT cannot be run",
    ),
    "two stages": (
        with_tail(
            "float[M,4] refined",
            f"{V8} {best_class()} refined = MatMul(table, layer)",
            offset=0.0,
            layer=np.ones((7, 4), np.float32),
        ),
        "two stages",
    ),
}


@pytest.mark.parametrize(("edit", "cause"), REFUSED.values(), ids=REFUSED)
def test_a_cut_that_cannot_be_proved_is_refused(cli, raw, out, tmp_path, edit, cause):
    assert cli("export", edited(raw, tmp_path / "m.onnx", edit), "-o", out, "--strip").refused(cause)
    assert not out.exists()


@pytest.mark.parametrize(
    ("layout", "cause"),
    [
        (lambda head: head[:, [1, 0, 3, 2, 4, 5, 6]], "y came before x"),
        (lambda head: torch.cat([head[:, :4] / 256, head[:, 4:]], 1), "normalised"),
    ],
    ids=["yx", "0..1"],
)
def test_what_the_old_nms_passed_through_unseen_is_refused(cli, out, tmp_path, layout, cause):
    source = to_onnx(Only(layout), tmp_path / "m.onnx", **FREE_BATCH)
    edited(source, source, with_tail(PLUGIN_OUTPUTS, f"{V8} {efficient_nms()}"))
    assert cli("export", source, "-o", out, "--replace").refused(cause)


def test_a_network_that_takes_only_the_first_image_is_refused(cli, out, tmp_path):
    network = Then(lambda head: head)
    network.register_forward_pre_hook(lambda _, inputs: inputs[0][:1])
    source = to_onnx(network, tmp_path / "m.onnx", **FREE_BATCH)
    edited(source, source, with_tail(PLUGIN_OUTPUTS, f"{V8} {efficient_nms()}"))
    assert cli("export", source, "-o", out, "--replace").refused("1 of the 2 images")


@pytest.mark.parametrize(
    "flags", [["--conf", 0], ["--class-group", "0,1"], ["--target", "portable"], ["--replace"]], ids=str
)
def test_strip_refuses_options_without_effect(cli, exported, out, flags):
    assert cli("export", exported, "-o", out, "--strip", *flags).refused(f"{flags[0]} has no effect")


def test_the_command_line(cli, raw, exported, out):
    assert cli("export", exported, "-o", out).refused("already has NMS", "--replace")
    assert cli("export", exported, "-o", out, "--replace", "--head", "yolov5").refused("its head is yolov8")
    assert cli("export", raw, "-o", out, "--strip").refused("no NMS to take off")
    assert "no NMS to replace" in cli("export", raw, "-o", out, "--replace").out
    assert "raw head" in cli("export", exported, "-o", out, "--strip").out
    assert cli("export", exported, "-o", out, "--strip", "--json").json["outputs"][0]["shape"] == [
        "batch",
        7,
        1344,
    ]
