"""Faults that the sample's boxes do not show, and what the report says it could not see."""

import numpy as np
import onnx
import pytest
import torch

import deploytool
from benchmarks.rounding import quantised
from deploytool.data.batches import stream
from deploytool.data.images import find_images
from deploytool.spec.preprocess import PRESETS
from tests import faults
from tests.builders import FACTORY, WEIGHTS, Then, edited, to_onnx, with_metadata, without_metadata
from tests.test_gate import outcome


@pytest.fixture
def plant(raw, tmp_path):
    contract = deploytool.export(raw, tmp_path / "planted.onnx", optimize=False).contract

    def write(fault, network=raw):
        proto = onnx.load(network)
        named = contract.model_copy(update={"head": contract.head.as_one_table(proto.graph.output[0].name)})
        return faults.write(fault, proto, named, contract.suppression, tmp_path / "planted.onnx")

    return write


def changed_network(function, folder, **options):
    return deploytool.export(
        to_onnx(Then(function), folder / "other.onnx"), folder / "out.onnx", **options
    ).path


def on_the_coarsest_level(values):
    """No scene has a box on the 64 anchors of stride 32 whose score is above 0.9."""
    mask = torch.ones(7, 1344)
    mask[:, -64:] = torch.tensor(values)[:, None]
    return lambda head: head * mask


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize(
    ("function", "phrase"),
    [
        (
            lambda head: torch.cat([head[:, :4], head[:, 4:] * (head[:, 4:] > 0.012)], 1),
            "3 classes (0, 1, 2) differ",
        ),
        (on_the_coarsest_level([1, 1, 1, 1, 1, 0.01, 1]), "class 1 differ at stride 32"),
        (on_the_coarsest_level([1, 1, 2, 2, 1, 1, 1]), "boxes at stride 32 differ"),
    ],
    ids=["faint scores", "one class on one level", "boxes on one level"],
)
def test_raw_heads_are_compared_under_the_threshold(raw, scenes, function, phrase, precision, tmp_path):
    model = changed_network(function, tmp_path, conf=0.95, precision=precision, head="yolov8")
    (comparison,) = deploytool.verify(raw, model, scenes).comparisons
    (finding,) = comparison.findings
    assert (finding.code, phrase in finding.message) == ("raw-outputs-differ", True), finding
    assert (comparison.fault_in, [cause.code for cause in comparison.diagnosis]) == (
        ("network",),
        ["network-drift"],
    )


def test_an_export_as_the_reference_gives_its_raw_head_too(exported, scenes, tmp_path):
    model = changed_network(
        lambda head: torch.cat([head[:, :4], head[:, 4:] * (head[:, 4:] > 0.012)], 1), tmp_path
    )
    assert outcome(exported, model, scenes)[0] == {"raw-outputs-differ"}


def test_another_order_of_the_anchors_is_no_difference(raw, scenes, tmp_path):
    model = changed_network(lambda head: head.flip(2), tmp_path, head="yolov8")
    (comparison,) = deploytool.verify(raw, model, scenes).comparisons
    assert (comparison.findings, {probe.name: probe.status for probe in comparison.probes}["heads"]) == (
        (),
        "passed",
    )


def test_without_raw_heads_the_report_says_what_the_sample_never_showed(cli, raw, scenes, tmp_path):
    model, image = (
        deploytool.export(raw, tmp_path / "m.onnx", max_det=1, names="a,b,c").path,
        scenes / "000002.png",
    )
    recording = deploytool.record(model, image, tmp_path / "m.rec").path
    (seen,) = deploytool.predict(model, image).images[0].detections.classes
    (comparison,) = deploytool.verify(raw, recording, image).comparisons
    assert (set(comparison.unexercised.classes), len(comparison.unexercised.sizes)) == ({0, 1, 2} - {seen}, 4)
    assert "not exercised" in cli("verify", raw, recording, "--images", image).out
    assert "not exercised" not in cli("verify", raw, model, "--images", image).out


@pytest.mark.parametrize(
    ("fault", "pinned", "cause"),
    [
        (faults.capped_per_class(20), {"max_det": 300}, "max-per-class"),
        (faults.planted(max_candidates=1000), {"max_candidates": 3840}, "max-candidates"),
        (faults.planted(max_candidates=200), {"max_det": 300}, "max-candidates"),
    ],
)
def test_a_cap_in_another_tool_s_graph_is_held_to_the_stated_ones(raw, scenes, plant, fault, pinned, cause):
    model = plant(fault)
    edited(model, model, without_metadata)
    assert outcome(raw, model, scenes) == (set(), [])
    assert outcome(raw, model, scenes, **pinned) == ({"graph-differs"}, [cause])


def test_the_crowd_shows_a_cap_that_the_graph_hides(raw, scenes, plant):
    def first_rows(scores, **outputs):
        kept = scores.builder.constant(np.arange(300)) < 50
        return {
            "count": outputs["count"].minimum(50),
            "boxes": outputs["boxes"].where(kept.reshape([1, -1, 1])),
            "scores": scores.where(kept),
            "classes": outputs["classes"].where(kept),
        }

    (comparison,) = deploytool.verify(raw, plant(faults.planted(outputs=first_rows)), scenes).comparisons
    assert ([finding.code for finding in comparison.findings], comparison.counts.missing) == (
        ["crowd-differs"],
        0,
    )
    assert [(cause.code, cause.value) for cause in comparison.diagnosis] == [("max-det", 50)]


@pytest.fixture(scope="module")
def any_size(tmp_path_factory):
    path = tmp_path_factory.mktemp("any") / "out.onnx"
    deploytool.export(FACTORY, path, weights=WEIGHTS, input_shape=[256], dynamic="size")
    return deploytool.export(path, path.with_name("raw.onnx"), strip=True, input_shape=[256]).path


@pytest.mark.parametrize(
    ("fault", "findings"),
    [
        (faults.planted(), set()),
        (faults.planted(head=lambda head: head.reshape([1, 7, 1344])), {"size-dependent"}),
        (faults.valid_rows("boxes", lambda boxes: boxes.minimum(640)), {"size-dependent"}),
    ],
    ids=["honest", "a baked grid", "a baked clip"],
)
def test_a_free_size_is_tried_at_other_sizes(any_size, scenes, plant, fault, findings):
    model = edited(plant(fault, any_size), any_size.with_name("m.onnx"), without_metadata)
    (comparison,) = deploytool.verify(any_size, model, scenes, input_shape=[256]).comparisons
    assert {finding.code for finding in comparison.findings} == findings
    (probe,) = (probe for probe in comparison.probes if probe.name == "sizes")
    assert findings or probe.detail == "192x192, 192x384, 768x768"


def test_a_recording_holds_a_crash_at_another_size(raw, any_size, scenes, plant, tmp_path):
    model = plant(faults.planted(head=lambda head: head.reshape([1, 7, 1344])), any_size)
    recording = deploytool.record(model, scenes, tmp_path / "m.rec").path
    assert outcome(raw, recording, scenes) == ({"size-dependent"}, ["baked-size"])


@pytest.mark.parametrize("recorded", [False, True])
def test_one_image_fills_the_batch_probe_with_distinct_ones(raw, scenes, plant, recorded, tmp_path):
    model, image = plant(faults.planted(outputs=faults.wrapped_batch)), scenes / "000002.png"
    model = deploytool.record(model, image, tmp_path / "m.rec").path if recorded else model
    assert outcome(raw, model, image) == ({"batch-dependent"}, ["batch-position"])


@pytest.mark.parametrize("options", [{"iou": 0.99}, {"nms": "soft-linear", "iou": 0.99}], ids=str)
def test_mostly_duplicates_fail_unless_the_command_pins_the_threshold(raw, scenes, options, tmp_path):
    model = deploytool.export(raw, tmp_path / "m.onnx", **options).path
    assert outcome(raw, model, scenes, nms=options.get("nms"))[0] == {"mostly-duplicates"}
    assert outcome(raw, model, scenes, **options)[0] == set()


def test_the_reference_s_precision_counts_too(raw, exported, scenes, tmp_path):
    onnx.save(faults.rounded_to_half(onnx.load(raw)), tmp_path / "half.onnx")
    (comparison,) = deploytool.verify(tmp_path / "half.onnx", exported, scenes).comparisons
    assert (comparison.precision, comparison.findings) == ("fp16", ())
    assert not deploytool.verify(tmp_path / "half.onnx", exported, scenes, precision="fp32").passed


@pytest.mark.parametrize(("precision", "px"), [("bf16", 1.5), ("int8", 1.5)])
def test_a_coarse_precision_passes_its_rounding_and_fails_a_shift(
    raw, scenes, plant, precision, px, tmp_path
):
    files, network = find_images(scenes), onnx.load(raw)
    if precision == "bf16":
        network = faults.rounded_to_half(network, onnx.TensorProto.BFLOAT16)
    else:
        network = quantised(
            network, (batch.tensor for batch in stream(files, (256, 256), PRESETS["yolo"], 1, None))
        )
    onnx.save(network, tmp_path / "coarse.onnx")
    (comparison,) = deploytool.verify(
        raw, plant(faults.planted(), tmp_path / "coarse.onnx"), scenes
    ).comparisons
    assert (comparison.precision, comparison.findings) == (precision, ())
    shifted = plant(faults.valid_rows("boxes", lambda boxes: boxes + px), tmp_path / "coarse.onnx")
    recording = faults.as_boxes_alone(shifted, scenes, tmp_path / "m.rec")
    assert outcome(raw, recording, scenes)[1] == ["box-offset"]


def test_scores_that_are_halved_before_the_threshold_are_one_cause(raw, scenes, plant):
    model = plant(faults.planted(head=lambda head: head * np.float32([1, 1, 1, 1, 0.3, 0.3, 0.3])[:, None]))
    assert outcome(raw, model, scenes)[1] == ["scores-changed"]


def test_network_drift_is_not_named_without_raw_outputs(raw, scenes, plant, tmp_path):
    model = plant(faults.planted(network=faults.noisy_weights(0.02)))
    assert outcome(raw, model, scenes)[1] == ["network-drift"]
    assert outcome(raw, faults.as_boxes_alone(model, scenes, tmp_path / "m.rec"), scenes)[1] == [
        "values-differ"
    ]


CONVERTS_BADLY = """
import torch
from tests.builders import Then
from tests.test_sets import FORMS, Transformer

def faint_scores():
    def finish(head):
        lowest = 0.012 if torch.onnx.is_in_onnx_export() else 0
        return torch.cat([head[:, :4], head[:, 4:] * (head[:, 4:] > lowest)], 1)
    return Then(finish)

def one_box():
    def finish(boxes, scores):
        boxes = boxes * 0 + 0.3 if torch.onnx.is_in_onnx_export() else boxes
        return FORMS["DETR"][1](boxes, scores)
    return Transformer(finish)
"""


@pytest.mark.parametrize(
    ("factory", "phrase"), [("faint_scores", "the scores of"), ("one_box", "the boxes differ")]
)
def test_export_holds_a_conversion_to_the_same_comparison(cli, factory, phrase, tmp_path):
    (tmp_path / "bad.py").write_text(CONVERTS_BADLY)
    head = {"faint_scores": "yolov8", "one_box": "detr"}[factory]
    flags = ["-o", tmp_path / "out.onnx", "--input-shape", 256, "--head", head]
    assert cli("export", f"{tmp_path / 'bad.py'}:{factory}", *flags).refused(phrase, status=1)


def test_a_pinned_iou_does_not_accept_duplicates_that_another_setting_keeps(raw, scenes, tmp_path):
    model = deploytool.export(raw, tmp_path / "m.onnx", small_box=1000, small_box_iou=0.99).path
    assert outcome(raw, model, scenes, iou=0.45)[0] == {"mostly-duplicates"}


def large(boxes, **_):
    return boxes.pick(2, axis=2) - boxes.pick(0, axis=2) > 128


def test_the_post_processing_is_tried_on_sizes_that_the_sample_lacks(raw, scenes, plant):
    model = plant(faults.some_rows("boxes", large, lambda boxes: boxes + 40))
    assert outcome(raw, model, scenes)[0] == {"crowd-differs"}


def test_the_post_processing_is_tried_on_every_class(scenes, plant, tmp_path):
    many = to_onnx(
        Then(lambda head: torch.cat([head, *[head[:, 4:] * 0.01] * 20], 1)), tmp_path / "many.onnx"
    )
    contract = deploytool.export(many, tmp_path / "m.onnx", head="yolov8").contract
    fault = faults.some_rows("classes", lambda classes, **_: classes.equals(41), lambda classes: classes - 1)
    model = faults.write(fault, onnx.load(many), contract, contract.suppression, tmp_path / "m.onnx")
    assert outcome(many, model, scenes, head="yolov8")[0] == {"crowd-differs"}


def test_what_the_reference_s_own_post_processing_does_too_is_no_fault(raw, scenes, plant, tmp_path):
    model = plant(faults.valid_rows("boxes", lambda boxes: boxes.apply("Round")))
    twin = edited(model, tmp_path / "twin.onnx", with_metadata(note="another file"))
    (comparison,) = deploytool.verify(twin, model, scenes).comparisons
    assert (comparison.findings, comparison.probes[-1].status) == ((), "inconclusive")


def test_one_class_s_scores_are_named_on_a_single_image(raw, scenes, plant, tmp_path):
    image = scenes / "000002.png"
    model = faults.as_boxes_alone(
        plant(faults.planted(nms=faults.lower_first_class)), image, tmp_path / "m.rec"
    )
    (cause,) = deploytool.verify(raw, model, image).comparisons[0].diagnosis
    assert cause.message == "its scores of class 0 are multiplied by 0.98"


def test_predict_is_right_for_a_model_that_serves_only_the_first_image_of_a_batch(raw, scenes, plant):
    def counts(model, **options):
        return [len(image.detections) for image in deploytool.predict(model, scenes, **options).images]

    model = plant(faults.planted(head=faults.first_images(1)))
    assert counts(model) == counts(raw) != counts(model, input_shape=[4, 3, 256, 256])


def test_predict_refuses_a_count_that_is_no_number_of_rows(cli, scenes, plant):
    model = plant(faults.planted(outputs=lambda count, **_: {"count": count + 1000}))
    assert cli("predict", model, "--images", scenes).refused("num_dets")
