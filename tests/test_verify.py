import shutil

import cv2
import numpy as np
import onnx
import pytest
import torch

import deploytool
from deploytool.graph.select import HeadFacts
from deploytool.runtimes.ort import OnnxModel
from deploytool.spec.suppression import Suppression
from tests import faults
from tests.builders import (
    CONFIG,
    FACTORY,
    Then,
    as_yolov5,
    contract_of,
    edited,
    to_onnx,
    with_contract,
    with_metadata,
    without_metadata,
)
from tests.heads import head_of


def codes(outcome):
    assert outcome.status == 1, outcome.out + outcome.err
    assert not outcome.json["passed"]
    return {finding["code"] for each in outcome.json["comparisons"] for finding in each["findings"]}


def tampered(output, op, operand):
    """Applies `op` to one output."""

    def edit(model):
        for node in model.graph.node:
            node.output[:] = ["honest" if name == output else name for name in node.output]
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(operand), "operand"))
        model.graph.node.append(onnx.helper.make_node(op, ["honest", "operand"], [output]))

    return edit


def test_pytorch_against_onnxruntime(cli, exported, scenes):
    outcome = cli("verify", FACTORY, exported, "--images", scenes, "--config", CONFIG, "--json")
    verdict, (comparison,) = outcome.json, outcome.json["comparisons"]
    assert (outcome.status, outcome.err) == (0, "")
    assert (verdict["passed"], verdict["images"], verdict["runtimes"]) == (
        True,
        18,
        ["pytorch", "onnxruntime"],
    )
    assert comparison["counts"]["matched"] == comparison["counts"]["reference"] > 100
    assert comparison["in_graph"] == {"nms": "hard", "conf": 0.25, "iou": 0.45, "max_det": 300}
    assert comparison["observed_in_candidate"]["lowest_score"] > 0.25
    assert comparison["not_verified"] == ["decoding", "preprocessing"]


def test_the_table_names_each_candidate_and_one_failure_fails_all(cli, raw, exported, scenes):
    outcome = cli("verify", FACTORY, exported, raw, "--images", scenes, "--config", CONFIG)
    assert outcome.status == 1
    assert f"NMS is missing from '{raw}'" in outcome.out
    assert "FAIL: 1 of 2 candidates failed. Ran on PyTorch and ONNX Runtime." in outcome.out


def test_a_contract_does_not_stand_in_for_an_nms(cli, raw, exported, scenes, tmp_path):
    pretender = edited(raw, tmp_path / "m.onnx", with_contract(contract_of(exported)))
    assert codes(cli("verify", raw, pretender, "--images", scenes, "--json")) == {"nms-missing"}


def test_only_the_user_can_waive_nms(cli, raw, scenes, tmp_path):
    deploytool.export(raw, tmp_path / "none.onnx", nms="none")
    arguments = ["verify", raw, tmp_path / "none.onnx", "--images", scenes, "--json"]
    assert codes(cli(*arguments)) == {"nms-missing"}
    assert cli(*arguments, "--nms", "none").status == 0


@pytest.mark.parametrize(
    "flags",
    [
        ["--conf", 0.2501],
        ["--iou", 0.5],
        ["--max-det", 100],
        ["--agnostic"],
        ["--multi-label"],
        ["--preprocess", "stretch"],
        ["--names", "x,y,z"],
    ],
    ids=str,
)
def test_a_contract_that_is_not_what_the_user_expects(cli, raw, exported, scenes, flags):
    assert "contract-differs" in codes(cli("verify", raw, exported, "--images", scenes, "--json", *flags))


@pytest.mark.parametrize(
    ("built_with", "expected"),
    [
        ({"conf": 0.6}, "boxes-differ graph-differs"),
        ({"iou": 0.451}, "graph-differs"),
        ({"iou": 0.95}, "boxes-differ graph-differs"),
        ({"max_det": 5}, "boxes-differ graph-differs"),
        ({"max_candidates": 20}, "boxes-differ graph-differs"),
        ({"agnostic": True}, "boxes-differ"),
    ],
    ids=str,
)
def test_a_graph_that_breaks_its_contract(cli, raw, exported, scenes, tmp_path, built_with, expected):
    deploytool.export(raw, tmp_path / "m.onnx", **built_with)
    liar = edited(tmp_path / "m.onnx", tmp_path / "m.onnx", with_contract(contract_of(exported)))
    assert codes(cli("verify", raw, liar, "--images", scenes, "--json")) == set(expected.split())


@pytest.mark.parametrize(
    ("fault", "code"),
    [
        (tampered("det_boxes", "Mul", np.float32(1.01)), "boxes-differ"),
        (tampered("det_scores", "Mul", np.float32(0.99)), "boxes-differ"),
        (tampered("det_classes", "Mul", np.int32(2)), "boxes-differ"),
        (tampered("num_dets", "Mul", np.int32(0)), "boxes-differ"),
        (tampered("num_dets", "Add", np.int32(400)), "malformed-output"),
        (tampered("det_scores", "Mul", np.float32(np.nan)), "malformed-output"),
        (tampered("det_scores", "Mul", np.float32(100)), "malformed-output"),
        (tampered("det_boxes", "Add", np.float32(1e-3)), "malformed-output"),
        (tampered("det_boxes", "Mul", np.float32(np.inf)), "malformed-output"),
    ],
    ids=["scale", "scores", "classes", "empty", "count", "nan", "percent", "padding", "inf"],
)
@pytest.mark.parametrize("final_reference", [False, True])
@pytest.mark.slow
def test_faulty_outputs(cli, raw, exported, scenes, tmp_path, fault, code, final_reference):
    arguments = ["verify", exported if final_reference else raw, edited(exported, tmp_path / "m.onnx", fault)]
    assert code in codes(cli(*arguments, "--images", scenes, "--json"))
    assert cli(*arguments, "--images", scenes).status == 1


def test_a_candidate_that_serves_only_the_first_image_of_a_batch(cli, raw, scenes, tmp_path):
    first_only = Then(lambda head: head * (torch.arange(head.shape[0]) == 0).float()[:, None, None])
    source = to_onnx(first_only, tmp_path / "m.onnx", dynamic_axes={"images": {0: "n"}})
    # deploytool would fix this batch at 1, so the NMS is added as another tool would.
    model = faults.planted()(onnx.load(source), HeadFacts(head_of()), Suppression())
    onnx.save(model, tmp_path / "out.onnx")
    arguments = ["verify", raw, tmp_path / "out.onnx", "--images", scenes, "--json"]
    assert codes(cli(*arguments)) == {"boxes-differ", "batch-dependent"}
    assert codes(cli(*arguments, "--input-shape", "1,3,256,256")) == {"batch-dependent"}


def test_without_a_contract_the_graph_gives_the_settings(cli, raw, scenes, tmp_path):
    deploytool.export(raw, tmp_path / "m.onnx", conf=0.4, iou=0.2, max_det=6)
    arguments = ["verify", raw, edited(tmp_path / "m.onnx", tmp_path / "m.onnx", without_metadata)]
    outcome = cli(*arguments, "--images", scenes, "--json")
    assert outcome.status == 0
    assert outcome.json["comparisons"][0]["settings"]["origins"]["iou"] == "graph"
    assert "graph-differs" in codes(cli(*arguments, "--images", scenes, "--json", "--conf", 0.25))


def test_thresholds_that_nothing_states_are_asked_for(cli, raw, exported, scenes, tmp_path):
    def hide_iou(model):
        (nms,) = (node for node in model.graph.node if node.op_type == "NonMaxSuppression")
        model.graph.node.insert(0, onnx.helper.make_node("Abs", [nms.input[3]], ["hidden"]))
        nms.input[3] = "hidden"

    arguments = [
        "verify",
        raw,
        edited(exported, tmp_path / "m.onnx", without_metadata, hide_iou),
        "--images",
        scenes,
    ]
    assert cli(*arguments).refused("--iou")
    assert cli(*arguments, "--iou", 0.45).status == 0


def test_implausible_boxes_fail_although_both_sides_agree(cli, scenes, tmp_path):
    source = to_onnx(Then(lambda head: torch.cat([head[:, :4] / 256, head[:, 4:]], 1)), tmp_path / "m.onnx")
    deploytool.export(source, tmp_path / "out.onnx", head="yolov8")
    gate = "verify", source, tmp_path / "out.onnx", "--images", scenes, "--json"
    outcome = cli(*gate, "--head", "yolov8")
    assert codes(outcome) == {"implausible-boxes"}
    assert outcome.json["comparisons"][0]["counts"]["matched"] > 100
    assert cli(*gate).json["comparisons"][0]["diagnosis"][0]["code"] == "head-differs"


def test_a_contract_cannot_pick_another_head(cli, scenes, tmp_path):
    source = to_onnx(Then(as_yolov5), tmp_path / "m.onnx")
    deploytool.export(source, tmp_path / "out.onnx", head="yolov8-transposed")
    assert "head-differs" in codes(cli("verify", source, tmp_path / "out.onnx", "--images", scenes, "--json"))


def test_a_head_that_had_to_be_named_needs_no_flag_again(scenes, tmp_path):
    source = to_onnx(Then(lambda head: head.transpose(1, 2)), tmp_path / "m.onnx")
    deploytool.export(source, tmp_path / "out.onnx", head="yolov8-transposed")
    assert deploytool.verify(source, tmp_path / "out.onnx", scenes).passed


OWN_NMS = """
import cv2, torch
from deploytool.graph.select import HeadFacts
from deploytool.spec.suppression import Suppression
from tests import faults
from tests.heads import head_of
from tests.builders import Then

def finish(head):
    rows = head[0].T
    scores, labels = rows[:, 4:].max(1)
    low = rows[:, :2] - rows[:, 2:4] / 2 + SHIFT
    xywh = torch.cat([low, rows[:, 2:4]], 1).double().numpy()
    kept = list(cv2.dnn.NMSBoxesBatched(xywh, scores.numpy(), labels.numpy(), 0.25, 0.45))
    boxes = torch.cat([low, low + rows[:, 2:4]], 1)
    return [{"boxes": boxes[kept], "labels": labels[kept], "scores": scores[kept]}]

def make():
    return Then(finish)

def raw():
    return Then(lambda head: head)
"""


@pytest.mark.parametrize(("shift", "passes"), [(0, True), (1, False)])
def test_a_reference_with_its_own_postprocessing_verifies_decoding(exported, scenes, tmp_path, shift, passes):
    (tmp_path / "own.py").write_text(OWN_NMS.replace("SHIFT", str(shift)))
    (comparison,) = deploytool.verify(f"{tmp_path / 'own.py'}:make", exported, scenes).comparisons
    assert (comparison.passed, comparison.not_verified) == (passes, ("preprocessing",))


def test_two_factories_in_one_file_are_two_models(cli, scenes, tmp_path):
    (tmp_path / "own.py").write_text(OWN_NMS.replace("SHIFT", "0"))
    raw, final = (f"{tmp_path / 'own.py'}:{name}" for name in ("raw", "make"))
    flags = ["--images", scenes, "--input-shape", 256, "--conf", 0.25, "--iou", 0.45]
    assert cli("verify", raw, final, *flags).status == 0
    assert cli("verify", final, final, *flags).refused("reference itself")


def test_too_few_boxes_is_no_pass(cli, raw, exported, scenes, tmp_path):
    cv2.imwrite(str(tmp_path / "blank.png"), np.zeros((256, 256, 3), np.uint8))
    assert cli("verify", raw, exported, "--images", tmp_path).refused("found 0 boxes")
    assert cli("verify", raw, exported, "--images", tmp_path, "--min-boxes", 0).refused("no pass")
    assert cli("verify", raw, exported, "--images", scenes, "--min-boxes", 9999).refused("9999")


def test_a_model_is_not_its_own_reference(cli, exported, scenes, tmp_path):
    copy = shutil.copy(exported, tmp_path / "copy.onnx")
    assert cli("verify", exported, copy, "--images", scenes).refused("reference itself")


def test_a_required_runtime_must_have_run(cli, raw, exported, scenes):
    arguments = ["verify", raw, exported, "--images", scenes, "--require"]
    assert cli(*arguments, "tensorrt").refused("--require tensorrt", status=3)
    assert cli(*arguments, "pytorch").refused("--require pytorch", status=3)
    assert cli(*arguments, "onnxruntime").status == 0


def test_a_damaged_image_stops_the_gate(cli, raw, exported, scenes, tmp_path):
    shutil.copy(scenes / "000002.png", tmp_path)
    whole = cv2.imencode(".jpg", cv2.imread(str(scenes / "000003.png")))[1].tobytes()
    (tmp_path / "cut.jpg").write_bytes(whole[: len(whole) // 2])
    assert cli("verify", raw, exported, "--images", tmp_path).refused("cut.jpg")


def test_progress_is_reported(raw, exported, scenes):
    seen = []
    deploytool.verify(raw, [exported], scenes, progress=lambda *step: seen.append(step))
    assert seen == [(4, 18), (8, 18), (12, 18), (16, 18), (18, 18)]


def test_an_iou_of_1_is_no_nms_unless_asked_for(cli, raw, scenes, tmp_path):
    deploytool.export(raw, tmp_path / "m.onnx", iou=1)
    arguments = ["verify", raw, tmp_path / "m.onnx", "--images", scenes, "--json"]
    assert codes(cli(*arguments)) == {"nms-missing"}
    assert cli(*arguments, "--iou", 1).status == 0


def test_a_stricter_filter_in_front_of_the_nms_is_found(cli, raw, exported, scenes, tmp_path):
    def tighten(model):
        conf = [each.name for each in model.graph.initializer if each.raw_data == np.float32(0.25).tobytes()]
        (step,) = (node for node in model.graph.node if node.op_type == "Greater" and node.input[1] in conf)
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(0.2505), "tighter"))
        step.input[1] = "tighter"

    assert codes(
        cli("verify", raw, edited(exported, tmp_path / "m.onnx", tighten), "--images", scenes, "--json")
    ) == {"graph-differs"}


def test_excuses_that_lean_one_way_are_a_shifted_threshold(scenes, tmp_path):
    def squeezed(lowest):
        """Scores so close together that every fifth box or so lies between the two thresholds."""

        def function(head):
            scores = head[:, 4:]
            return torch.cat(
                [head[:, :4], torch.where(scores > 0.85, scores, (scores > 0.3) * (lowest + scores / 500))], 1
            )

        return to_onnx(Then(function), tmp_path / f"{lowest}.onnx")

    deploytool.export(squeezed(0.245), tmp_path / "out.onnx")
    (comparison,) = deploytool.verify(
        squeezed(0.255), tmp_path / "out.onnx", scenes, precision="int8"
    ).comparisons
    assert [finding.code for finding in comparison.findings] == ["excuses-lean"]


def test_one_quantised_layer_does_not_loosen_the_tolerances(raw, tmp_path):
    def quantise(layers):
        def edit(model):
            model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(0.01), "step"))
            for index, conv in enumerate(
                [node for node in model.graph.node if node.op_type == "Conv"][:layers]
            ):
                model.graph.node.insert(
                    0, onnx.helper.make_node("DequantizeLinear", [f"q{index}", "step"], [f"d{index}"])
                )
                model.graph.node.insert(
                    0, onnx.helper.make_node("QuantizeLinear", [conv.input[1], "step"], [f"q{index}"])
                )
                conv.input[1] = f"d{index}"

        return OnnxModel.load(edited(raw, tmp_path / "m.onnx", edit)).precision

    assert (quantise(1), quantise(99)) == ("fp32", "int8")


@pytest.mark.parametrize(("names", "passes"), [("b,a,c", False), ("a,bee,c", True)])
def test_classes_may_be_renamed_but_not_reordered(raw, scenes, tmp_path, names, passes):
    named = edited(raw, tmp_path / "m.onnx", with_metadata(names="['a', 'b', 'c']"))
    deploytool.export(named, tmp_path / "out.onnx", names=names)
    assert deploytool.verify(named, tmp_path / "out.onnx", scenes).passed == passes


def test_another_candidates_failure_does_not_hide_an_empty_comparison(cli, raw, scenes, tmp_path):
    deploytool.export(raw, tmp_path / "m.onnx", conf=0.9999)
    assert cli("verify", raw, tmp_path / "m.onnx", raw, "--images", scenes).refused("found 0 boxes")
