"""The probes, the tolerances and the labels of `verify`, on the reference detector."""

import json

import numpy as np
import onnx
import onnx.inliner
import pytest
import torch

import deploytool
from deploytool.boxes.detections import Detections
from deploytool.graph.select import HeadFacts
from deploytool.graph.splice import embed_contract
from deploytool.heads.settings import settle
from deploytool.parity.limits import broken_limits
from deploytool.runtimes.ort import OnnxModel
from deploytool.spec.contract import Contract
from deploytool.spec.frozen import flag
from deploytool.spec.options import parse_options
from deploytool.spec.tolerances import TOLERANCES
from tests import faults
from tests.builders import (
    Then,
    average_precision,
    contract_of,
    edited,
    to_onnx,
    with_batch,
    with_contract,
    with_metadata,
)
from tests.heads import head_of


@pytest.fixture
def planted(raw, exported, tmp_path):
    def write(fault):
        contract = Contract.model_validate(contract_of(exported))
        model = fault(onnx.load(raw), HeadFacts(head_of()), contract.suppression)
        embed_contract(model, contract)
        onnx.save(model, tmp_path / "planted.onnx")
        return tmp_path / "planted.onnx"

    return write


def outcome(*arguments, **options):
    (comparison,) = deploytool.verify(*arguments, **options).comparisons
    return {each.code for each in comparison.findings}, [each.code for each in comparison.diagnosis]


@pytest.mark.parametrize("recorded", [False, True])
def test_one_image_is_enough_to_find_an_unrolled_batch(raw, scenes, planted, recorded, tmp_path):
    model, image = planted(faults.planted(head=faults.first_images(4))), scenes / "000002.png"
    if recorded:
        model = deploytool.record(model, image, tmp_path / "m.rec").path
    assert outcome(raw, model, image) == ({"batch-dependent"}, ["batch-position"])


def test_the_batch_probe_goes_beyond_the_batch_that_was_traced(raw, scenes, planted):
    model = planted(faults.planted(head=faults.first_images(8)))
    assert outcome(raw, model, scenes) == (set(), [])
    assert outcome(raw, edited(model, model, with_metadata(batch="8")), scenes)[0] == {"batch-dependent"}


@pytest.mark.parametrize(("batch", "status"), [(1, "skipped"), (3, "passed")])
def test_a_fixed_batch_is_probed_as_far_as_it_goes(raw, scenes, batch, status, tmp_path):
    out = deploytool.export(edited(raw, tmp_path / "m.onnx", with_batch(batch)), tmp_path / "out.onnx").path
    (comparison,) = deploytool.verify(raw, out, scenes).comparisons
    assert (comparison.passed, [probe.status for probe in comparison.probes]) == (
        True,
        ["passed", status, "passed", "passed", "passed"],
    )


@pytest.mark.parametrize("recorded", [False, True])
def test_a_crash_on_a_blank_image_fails_the_gate(raw, scenes, planted, recorded, tmp_path):
    model, images = planted(faults.planted(nms=faults.maximum_of_no_boxes)), scenes / "00000[2-5].png"
    if recorded:
        model = deploytool.record(model, images, tmp_path / "m.rec").path
    assert outcome(raw, model, images) == ({"blank-image"}, ["empty-image"])


def test_a_crash_in_a_batch_fails_the_gate(raw, scenes, planted):
    model = planted(faults.planted(head=lambda head: head.reshape([1, 7, 1344])))
    findings, causes = outcome(raw, model, scenes)
    assert ({"candidate-crashed", "batch-dependent"} <= findings, causes) == (True, ["batch-position"])


def test_an_nms_of_plain_operators_is_judged_by_its_boxes(raw, scenes, tmp_path):
    out = deploytool.export(raw, tmp_path / "out.onnx", target="portable").path
    onnx.save(onnx.inliner.inline_local_functions(onnx.load(out)), out)
    assert outcome(raw, out, scenes) == (set(), [])


def test_no_nms_does_not_pass_on_images_that_need_none(exported, scenes, planted, tmp_path):
    def best_anchor_only(head):
        scores = head[:, 4:]
        return torch.cat([head[:, :4], scores * (scores == scores.amax((1, 2), keepdim=True))], 1)

    sparse = to_onnx(Then(best_anchor_only), tmp_path / "sparse.onnx", dynamic_axes={"images": {0: "n"}})
    model = planted(faults.planted(network=lambda _: onnx.load(sparse), nms=faults.unchanged))
    assert outcome(sparse, model, scenes)[0] == {"nms-missing", "crowd-differs"}
    recorded = deploytool.record(model, scenes, tmp_path / "m.rec").path
    assert outcome(sparse, recorded, scenes)[0] == {"nms-missing"}


@pytest.mark.parametrize("fault", [{"conf": 0.02}, {"iou": 0.95}, {"max_det": 300}], ids=str)
def test_a_fault_that_both_sides_share_is_shown_by_the_boxes(raw, scenes, fault, tmp_path):

    stated = {"conf": 0.8, "iou": 0.45, "max_det": 12}
    honest = deploytool.export(raw, tmp_path / "honest.onnx", target="portable", **stated).path
    twin = deploytool.export(raw, tmp_path / "twin.onnx", **stated).path
    assert outcome(honest, twin, scenes) == (set(), [])
    both = [
        edited(path, path, with_contract(contract_of(honest)))
        for path in (
            deploytool.export(raw, tmp_path / f"{target}.onnx", target=target, **stated | fault).path
            for target in ("portable", "onnxruntime")
        )
    ]
    (comparison,) = deploytool.verify(*both, scenes).comparisons
    (broken,) = (each.message for each in comparison.findings if each.code == "limit-broken")
    assert (comparison.counts.differing_images, broken.split()[0]) == (0, flag(*fault))


def test_boxes_that_were_clipped_may_overlap_more(exported):
    def broken(*boxes):
        found = Detections(np.array(boxes, np.float32), np.float32([0.9, 0.8]), np.zeros(2, np.intp))
        return [name for name, _ in broken_limits(found, settings, TOLERANCES["fp32"], (200, 300))]

    contract = Contract.model_validate(contract_of(exported))
    settings = settle(parse_options({}), OnnxModel.load(exported), contract.head, contract, [])
    assert broken((250, 10, 300, 50), (255, 10, 300, 50)) == []
    assert broken((240, 10, 290, 50), (245, 10, 290, 50)) == ["iou"]


def test_final_boxes_with_other_settings_do_not_blame_the_network(raw, exported, scenes, tmp_path):
    strict = deploytool.export(raw, tmp_path / "strict.onnx", conf=0.8).path
    (comparison,) = deploytool.verify(exported, strict, scenes).comparisons
    assert [each.message for each in comparison.diagnosis] == ["the reference has --conf 0.25, not 0.8"]
    assert "network" not in comparison.fault_in


def test_each_tolerance_can_be_overridden(cli, raw, scenes, planted):
    def status(*flags):
        return cli("verify", raw, model, "--images", scenes, *flags).status

    model = planted(faults.valid_rows("boxes", lambda boxes: boxes + 0.5))
    assert [status(), status("--box-tolerance", 0.6), status("--box-share-tolerance", 0.2)] == [1, 0, 0]
    model = planted(faults.valid_rows("scores", lambda scores: scores * 0.995))
    assert [status(), status("--score-tolerance", 0.01)] == [1, 0]
    assert (
        "fp32, overridden: score 0.01"
        in cli("verify", raw, model, "--images", scenes, "--score-tolerance", 0.01).out
    )


@pytest.mark.parametrize(
    ("flag", "value"),
    [("--score-tolerance", 1), ("--iou-tolerance", -0.1), ("--max-excused", 1), ("--box-tolerance", "nan")],
)
def test_a_tolerance_cannot_switch_the_gate_off(cli, raw, exported, scenes, flag, value):
    assert cli("verify", raw, exported, "--images", scenes, flag, value).refused(flag)


def test_labels_give_the_ap_that_pycocotools_gives(cli, raw, scenes, planted, exported, tmp_path):
    labels, shifted = scenes / "instances.json", planted(faults.valid_rows("boxes", lambda boxes: boxes + 1))
    gate = ["verify", raw, exported, shifted, "--images", scenes, "--labels", labels, "--box-tolerance", 2]
    result = cli(*gate, "--json")
    good, bad = result.json["comparisons"]
    for model, comparison in ((exported, good), (shifted, bad)):
        cli("predict", model, "--images", scenes, "--labels", labels, "-o", tmp_path / "results.json")
        expected = average_precision(labels, tmp_path / "results.json")
        assert tuple(comparison["accuracy"]["candidate"].values()) == pytest.approx(expected, abs=1e-4)
    assert bad["accuracy"]["reference"] == good["accuracy"]["reference"]
    assert (result.err, good["passed"], [each["code"] for each in bad["findings"]]) == ("", True, ["ap-drop"])
    assert cli(*gate, "--max-ap-drop", 0.9).status == 0


def test_labels_that_do_not_fit(cli, raw, exported, scenes, tmp_path):
    def verify(*flags, **changes):
        (tmp_path / "labels.json").write_text(json.dumps(labels | changes))
        return cli("verify", raw, exported, "--images", scenes, "--labels", tmp_path / "labels.json", *flags)

    labels = json.loads((scenes / "instances.json").read_text())
    assert verify(annotations=[]).refused("no boxes on these images")
    assert verify(categories=[each | {"id": 1} for each in labels["categories"]]).refused("same id")
    assert verify(annotations=[each | {"iscrowd": None} for each in labels["annotations"]]).status == 0
    assert verify(images=labels["images"][1:]).refused("no entry")
    assert verify("--max-ap-drop", 5).refused("from 0 to 1")
    normalised = verify(annotations=[each | {"bbox": [0.1] * 4} for each in labels["annotations"]])
    assert (normalised.status, "labels-mismatch" in normalised.out) == (1, True)
    assert cli("verify", raw, exported, "--images", scenes, "--max-ap-drop", 0.1).refused("--labels")
