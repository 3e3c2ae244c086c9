"""`record`, and recordings in place of models."""

import json
import shutil
import sys
import zipfile
from pathlib import Path

import cv2
import numpy as np
import pytest

import deploytool
from deploytool.data import batches
from deploytool.reports.documents import to_json
from tests.builders import CONFIG, FACTORY, WEIGHTS, contract_of, edited, with_contract

RELEASED = Path(__file__).parent / "recordings"


@pytest.fixture(scope="module")
def recordings(exported, scenes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("recordings")
    reference = deploytool.record(FACTORY, scenes, folder / "torch.rec", weights=WEIGHTS, input_shape=[256])
    return reference.path, deploytool.record(exported, scenes, folder / "ort.rec").path


def test_recordings_give_the_very_verdict_of_the_models(recordings, exported, scenes):
    def comparison(*arguments, **options):
        (found,) = json.loads(to_json(deploytool.verify(*arguments, **options)))["comparisons"]
        # These two probes take a model apart, so a recording skips them and lists what went unseen.
        found["probes"] = [probe for probe in found["probes"] if probe["name"] not in ("heads", "crowd")]
        return {key: value for key, value in found.items() if key not in ("candidate", "unexercised")}

    live = comparison(FACTORY, exported, scenes, weights=WEIGHTS)
    assert live["passed"]
    assert comparison(recordings[0], exported, scenes) == live
    assert comparison(FACTORY, recordings[1], scenes, weights=WEIGHTS) == live
    assert comparison(*recordings, scenes) == comparison(*recordings) == live


def test_the_verdict_names_what_ran_when_it_was_recorded(cli, recordings):
    outcome = cli("verify", *recordings, "--require", "pytorch")
    assert (outcome.status, f"a recording of {FACTORY} on PyTorch" in outcome.out) == (0, True)
    assert cli("verify", *recordings, "--require", "tensorrt").refused(status=3)


def test_results_can_be_judged_again(cli, recordings, raw, scenes, tmp_path):
    half = deploytool.export(
        raw, tmp_path / "half.onnx", precision="fp16", nms="soft-gaussian", conf=0.15
    ).path
    gate = ["verify", recordings[0], deploytool.record(half, scenes, tmp_path / "half.rec").path]
    half.unlink()
    assert cli(*gate).status == 0
    assert cli(*gate, "--score-tolerance", 1e-6).status == 1
    assert cli(*gate, "--conf", 0.25).status == 1


@pytest.mark.parametrize("option", [["--conf", 0.5], ["--iou", 0.7], ["--max-det", 5], ["--head", "yolov5"]])
def test_an_option_that_final_boxes_would_not_show_is_refused(cli, exported, scenes, option, tmp_path):
    record = ["record", exported, "--images", scenes, "-o", tmp_path / "m.rec"]
    assert cli(*record, *option).refused(f"{option[0]} is built into")
    assert not (tmp_path / "m.rec").exists()


def test_options_that_agree_with_final_boxes_are_taken(exported, scenes, tmp_path):
    assert deploytool.record(exported, scenes, tmp_path / "m.rec", conf=0.25, iou=0.45).images == 18


def test_a_recording_is_small_repeatable_and_plain(cli, recordings, scenes, tmp_path):
    done = cli("record", FACTORY, "--config", CONFIG, "--images", scenes, "-o", tmp_path / "a.rec")
    assert "its raw head, for --conf 0.1 or more" in done.out
    cli("record", FACTORY, "--config", CONFIG, "--images", scenes, "-o", tmp_path / "b.rec")
    assert (tmp_path / "a.rec").read_bytes() == (tmp_path / "b.rec").read_bytes()
    assert recordings[0].stat().st_size < 18 * 7 * 1344 * 4 / 8
    assert {Path(name).suffix for name in zipfile.ZipFile(recordings[0]).namelist()} == {".json", ".bin"}


def test_predict_takes_a_recording(recordings, exported, scenes):
    live = deploytool.predict(exported, scenes).images
    for recording in recordings:
        for ours, theirs in zip(deploytool.predict(recording, scenes).images, live, strict=True):
            np.testing.assert_allclose(ours.detections.boxes_xyxy, theirs.detections.boxes_xyxy, atol=0.01)


def test_images_may_move_but_not_change(cli, recordings, exported, scenes, tmp_path):
    moved = shutil.copytree(scenes, tmp_path / "moved")
    gate = ["verify", recordings[0], exported, "--images", moved]
    (moved / "000001.png").rename(moved / "zebra.png")
    assert cli(*gate).status == 0
    (moved / "000002.png").unlink()
    assert cli(*gate).refused("stale", "'000002.png' was recorded")
    cv2.imwrite(str(moved / "000002.png"), cv2.imread(str(scenes / "000002.png"))[::-1])
    assert cli(*gate).refused("stale", "'000002.png' is new or has changed")


def test_two_recordings_of_other_images(cli, recordings, exported, scenes, tmp_path):
    few = deploytool.record(exported, scenes / "00000[1-4].png", tmp_path / "few.rec").path
    assert cli("verify", recordings[0], few).refused("stale")


def test_another_tensor_from_the_same_file(cli, recordings, exported, scenes, monkeypatch):
    read = batches.read_bgr
    monkeypatch.setattr(batches, "read_bgr", lambda *given: read(*given) ^ 1)
    assert cli("verify", recordings[0], exported, "--images", scenes).refused("another tensor", "OpenCV")


def test_a_model_that_changed_since_makes_its_recording_stale(cli, recordings, raw, scenes, tmp_path):
    model = deploytool.export(raw, tmp_path / "out.onnx").path
    recording = deploytool.record(model, scenes, tmp_path / "runs" / "out.rec").path
    assert cli("verify", recordings[0], recording).status == 0
    deploytool.export(raw, model, iou=0.9)
    assert cli("verify", recordings[0], recording).refused("stale", "../out.onnx")
    assert "may have changed" not in cli("verify", *recordings).out
    model.unlink()
    assert "may have changed" in cli("verify", recordings[0], recording).out


def test_a_module_that_the_factory_imports_makes_it_stale(cli, exported, scenes, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    layers = shutil.copy(FACTORY.rpartition(":")[0], tmp_path / "imported_layers.py")
    (tmp_path / "make.py").write_text("from imported_layers import Detector")
    deploytool.record(
        f"{tmp_path}/make.py:Detector", scenes, tmp_path / "r", weights=WEIGHTS, input_shape=[256]
    )
    gate = ["verify", tmp_path / "r", exported, "--images", scenes]
    assert cli(*gate).status == 0
    layers.write_text("")
    assert cli(*gate).refused("stale", "imported_layers.py")


def test_an_emulated_run_stays_emulated(cli, recordings, raw, scenes, tmp_path):
    model = deploytool.export(raw, tmp_path / "m.onnx", target="efficientnms").path
    recording = deploytool.record(model, scenes, tmp_path / "r", allow_emulated=True).path
    assert cli("verify", recordings[0], recording).refused("--allow-emulated", status=3)
    assert cli("verify", recordings[0], recording, "--allow-emulated").status == 0


@pytest.mark.parametrize("command", ["record", "predict"])
def test_an_output_meant_for_export_is_not_overwritten(cli, raw, scenes, command, tmp_path):
    model = shutil.copy(raw, tmp_path / "out.onnx")
    (tmp_path / "all.toml").write_text('output = "out.onnx"\nformat = "coco"')
    assert cli(command, raw, "--images", scenes, "--config", tmp_path / "all.toml").refused("for a model")
    assert model.read_bytes() == raw.read_bytes()


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
def test_an_image_whose_name_is_not_utf8(cli, raw, exported, scenes, tmp_path):
    image = shutil.copy(scenes / "000002.png", tmp_path / "caf\udce9.png")
    recording = deploytool.record(raw, image, tmp_path / "r").path
    assert deploytool.verify(recording, exported, image).passed


def test_a_model_is_not_compared_with_its_own_recording(cli, recordings, exported, scenes, tmp_path):
    copy = shutil.copy(recordings[1], tmp_path / "copy.rec")
    for pair in ([recordings[1], exported], [exported, recordings[1]], [recordings[1], copy]):
        assert cli("verify", *pair, "--images", scenes).refused("reference itself")


def test_what_a_recording_cannot_serve(cli, recordings, raw, exported, scenes, tmp_path):
    def verify(candidate, *flags):
        return cli("verify", recordings[0], candidate, "--images", scenes, *flags)

    assert verify(deploytool.export(raw, tmp_path / "m.onnx", conf=0.01).path).refused("with --conf 0.01")
    assert verify(deploytool.export(raw, tmp_path / "m.onnx", preprocess="stretch").path).refused(
        "--preprocess stretch"
    )
    assert verify(recordings[1], "--input-shape", 320).refused("--input-shape 320,320")
    assert cli("verify", recordings[0], exported).refused("--images")
    assert cli("verify", recordings[0], tmp_path / "typo.rec").refused("No such file")
    assert cli("export", recordings[0], "-o", tmp_path / "m.onnx").refused("is a recording")
    assert cli("record", recordings[0], "--images", scenes, "-o", tmp_path / "r").refused("already")
    assert cli("record", raw, "--images", scenes, "-o", raw).refused("overwrite an input")


def test_a_recorded_fault_stays_a_fault(recordings, raw, exported, scenes, tmp_path):
    agnostic = deploytool.export(raw, tmp_path / "m.onnx", iou=0.95).path
    liar = deploytool.record(
        edited(agnostic, agnostic, with_contract(contract_of(exported))), scenes, tmp_path / "a"
    )
    unsuppressed = deploytool.record(raw, scenes, tmp_path / "b")
    first, second = deploytool.verify(recordings[0], [liar.path, unsuppressed.path]).comparisons
    assert ([each.code for each in first.diagnosis], second.findings[0].code) == (
        ["iou-threshold"],
        "nms-missing",
    )


@pytest.mark.parametrize(
    ("member", "change", "cause"),
    [
        (
            "recording.json",
            lambda content: content.replace(b'"format_version":3,"model"', b'"format_version":4,"model"'),
            "upgrade",
        ),
        ("recording.json", lambda content: content[:-9], "damaged"),
        ("recording.json", lambda content: content.replace(b'"classes":3', b'"classes":1'), "damaged"),
        ("0.bin", lambda content: content[:-1], "damaged"),
        ("0.bin", lambda _: None, "damaged"),
    ],
)
def test_a_damaged_recording(cli, recordings, member, change, cause, tmp_path):
    with zipfile.ZipFile(recordings[0]) as source, zipfile.ZipFile(tmp_path / "r", "w") as damaged:
        for name in source.namelist():
            if (content := change(source.read(name)) if name == member else source.read(name)) is not None:
                damaged.writestr(name, content)
    assert cli("verify", tmp_path / "r", recordings[1]).refused(cause)


def test_a_recording_that_is_cut_short(cli, recordings, scenes, tmp_path):
    (tmp_path / "r").write_bytes(recordings[0].read_bytes()[:-500])
    assert cli("verify", tmp_path / "r", recordings[1], "--images", scenes).refused("cut short")


@pytest.mark.parametrize("version", [1, 2, 3])
def test_each_format_opens_whole(version):
    verdict = deploytool.verify(
        RELEASED / f"format-{version}-raw.rec", RELEASED / f"format-{version}-final.rec"
    )
    (comparison,) = verdict.comparisons
    assert (verdict.passed, verdict.images, verdict.runtimes) == (True, 2, ("pytorch", "onnxruntime"))
    assert comparison.counts.matched == comparison.counts.reference > 5
    sizes = ["inconclusive"] * (version == 3)
    assert [probe.status for probe in comparison.probes] == ["passed", "passed", *sizes, "skipped", "skipped"]
