"""`build` as a command. What needs a builder uses TensorRT-RTX."""

import hashlib
import importlib.util
import json
import os
import shlex
import signal
import subprocess
import sys
from unittest.mock import ANY

import numpy as np
import onnx
import pytest

import deploytool
from deploytool.data.batches import stream
from deploytool.data.images import find_images
from deploytool.graph.strip import as_dense
from deploytool.runtimes.engines import compiler
from deploytool.runtimes.engines.preparation import prepare
from deploytool.runtimes.ort import OnnxModel
from deploytool.spec.preprocess import PRESETS
from tests.builders import (
    FACTORY,
    anonymous,
    contract_of,
    edited,
    parsed,
    with_batch,
    with_contract,
    with_metadata,
)

needs_rtx = pytest.mark.skipif(
    not importlib.util.find_spec("tensorrt_rtx"), reason="TensorRT-RTX is not installed"
)
RTX = ("--backend", "rtx")


@pytest.fixture
def engine(tmp_path):
    return tmp_path / "m.engine"


@needs_rtx
def test_an_engine_is_a_plain_plan_with_its_contract_beside_it(cli, exported, engine):
    done = cli(
        "build",
        exported,
        "-o",
        engine,
        *RTX,
        "--compute-capability",
        7.5,
        "--compute-capability",
        12.0,
        "--json",
    )
    assert (done.status, done.json["lowered_from"], done.json["warnings"]) == (0, "onnxruntime", [])
    assert engine.read_bytes()[1:4] == b"trt"
    beside = json.loads(engine.with_name("m.engine.deploytool.json").read_text())
    assert beside["engine_sha256"] == hashlib.sha256(engine.read_bytes()).hexdigest()
    assert (beside["backend"], beside["compute_capabilities"]) == ("rtx", ["7.5", "12.0"])

    found = cli("inspect", engine, "--json").json
    assert found["contract"] == contract_of(exported) | {"target": "portable"}
    assert (found["nms"]["status"], found["nms"]["settings"]["iou"]) == ("present", 0.45)
    assert "standard TensorRT cannot load it" in cli("inspect", engine).out

    engine.write_bytes(engine.read_bytes() + b"rebuilt")
    assert cli("inspect", engine).refused("contract of another engine")


@needs_rtx
def test_progress_rises_and_a_raw_model_gets_a_warning(raw, engine):
    steps = []
    done = deploytool.build(
        raw, engine, backend="rtx", progress=lambda done, total: steps.append(done / total)
    )
    assert steps == sorted(set(steps))
    assert len(steps) > 5
    assert steps[-1] <= 1
    assert "no NMS" in done.warnings[0]
    assert deploytool.inspect(engine).nms.status == "missing"


@needs_rtx
def test_a_timing_cache_is_written_and_another_file_is_spared(raw, engine, tmp_path):
    cache, notes = tmp_path / "timing.cache", tmp_path / "notes.txt"
    for _ in range(2):
        done = deploytool.build(raw, engine, backend="rtx", timing_cache=cache)
        assert cache.read_bytes()[1:4] == b"trt"
        assert "left as it is" not in str(done.warnings)
    notes.write_text("my notes")
    assert "left as it is" in str(deploytool.build(raw, engine, backend="rtx", timing_cache=notes).warnings)
    assert notes.read_text() == "my notes"


@needs_rtx
@pytest.mark.parametrize(
    ("flags", "batches"),
    [
        (["--max-shape", "2,3,256,256"], [1, 1, 2]),
        (["--input-shape", "16,3,256,256"], [1, 16, 16]),
        (["--min-shape", "4,3,256,256"], [4, 4, 8]),
    ],
)
def test_the_profile_follows_the_flags(cli, exported, engine, flags, batches):
    profile = cli("build", exported, "-o", engine, *RTX, *flags, "--json").json["engine"]["profile"]
    assert [profile[bound][0] for bound in ("min", "opt", "max")] == batches


@needs_rtx
@pytest.mark.skipif(os.name != "posix", reason="signals")
def test_a_builder_that_aborts_is_exit_3_and_the_old_engine_survives(cli, exported, engine, monkeypatch):
    class Aborted(subprocess.Popen):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            self.send_signal(signal.SIGKILL)

    monkeypatch.setattr(compiler.subprocess, "Popen", Aborted)
    engine.write_bytes(b"old")
    assert cli("build", exported, "-o", engine, *RTX).refused("builder died", status=3)
    assert engine.read_bytes() == b"old"


@needs_rtx
def test_a_gpu_that_rtx_does_not_know(cli, exported, engine):
    assert cli("build", exported, "-o", engine, *RTX, "--compute-capability", 6.1).refused("7.5, 8.0")


def test_rtx_is_never_chosen_silently(cli, exported, engine, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    assert cli("build", exported, "-o", engine).refused(
        "not installed", ".[tensorrt]", "--backend rtx", status=3
    )
    assert not engine.exists()


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        (["--backend", "cuda"], "tensorrt, rtx"),
        (["--compute-capability", 8.9], "for --backend rtx"),
        ([*RTX, "--target", "plugin"], "--target portable"),
        (["--target", "onnxruntime"], "cannot build"),
        (["--precision", "int8"], "Q/DQ"),
        (["--max-shape", 512], "has fixed"),
        (["--min-shape", "0,3,256,256"], "--min-shape"),
        (["--min-shape", "4,3,256,256", "--max-shape", "2,3,256,256"], "rising order"),
        (["--input-shape", "4,3,256,256", "--max-shape", "2,3,256,256"], "rising order"),
    ],
)
def test_bad_options_are_refused_before_any_builder_is_needed(cli, exported, engine, flags, phrase):
    assert cli("build", exported, "-o", engine, *flags).refused(phrase)


def test_bad_files_are_refused(cli, exported, raw, engine, tmp_path):
    assert cli("build", FACTORY, "-o", engine).refused("takes an ONNX file", "deploytool export")
    assert cli("build", exported, "-o", tmp_path / "m.onnx").refused("not named as an engine")
    assert cli("build", exported, "-o", engine, "--timing-cache", exported).refused("overwrite an input")
    assert cli("build", exported, "-o", engine, "--timing-cache", engine).refused("a file of its own")
    assert cli("build", exported, "-o", exported / "m.engine").refused("cannot write")
    assert cli("build", raw, "-o", engine, "--target", "plugin").refused("needs a contract")
    engine.write_bytes(b"ftrt")
    assert cli("export", engine, "-o", tmp_path / "m.onnx").refused("is an engine")


@pytest.mark.parametrize("batch", [1, "n"])
@pytest.mark.parametrize("first", ["onnxruntime", "efficientnms", "plugin"])
@pytest.mark.parametrize("second", ["tensorrt", "portable"])
def test_lowering_again_keeps_the_boxes(raw, scenes, first, second, batch, tmp_path):
    source = edited(raw, tmp_path / "raw.onnx", with_batch(batch), with_metadata(author="me"))
    out = deploytool.export(source, tmp_path / "out.onnx", target=first, conf=0.1, iou=0.7, merge_iou=0.5)
    before = OnnxModel.load(out.path, allow_emulated=True)
    after = prepare(before, "tensorrt", second).graph
    onnx.checker.check_model(after.proto, full_check=True)
    assert after.metadata["author"] == "me"
    assert [each.name for each in after.proto.functions] == ["HardNMS", "MergeBoxes"][second == "tensorrt" :]
    (images,) = stream(find_images(scenes)[:1], (256, 256), PRESETS["yolo"], 1, None)
    dense = OnnxModel("dense", as_dense(before.proto), allow_emulated=True)
    expected, actual = dense.run(images.tensor), after.run(images.tensor)
    assert expected["num_dets"].min() > 2
    np.testing.assert_equal(actual, expected)


def test_what_cannot_be_lowered_again_gets_a_command_that_works(cli, raw, engine, tmp_path):
    out = tmp_path / "my model.onnx"
    settings = ["--class-group", "0,1", "--nms", "diou", "--preprocess", "stretch", "--names", "a,b,c"]
    cli("export", raw, "-o", out, "--max-candidates", 5000, "--precision", "fp16", *settings)
    before, result = contract_of(out), cli("build", out, "-o", engine)
    assert result.refused("--max-candidates is above")
    done = cli(*shlex.split(result.err.partition("try: deploytool ")[2]), "--json").json
    before["suppression"]["max_candidates"], before["head"]["outputs"] = 3840, ANY
    assert done["contract"] == before | {"target": "tensorrt", "source_sha256": ANY}
    assert (done["precision"], done["path"]) == ("fp16", str(tmp_path / "my model-tensorrt.onnx"))


@pytest.mark.parametrize(
    ("part", "change"),
    [
        ("suppression", {"iou": 0.6}),
        ("suppression", {"agnostic": True}),
        ("suppression", {"multi_label": True}),
        ("suppression", {"max_det": 299}),
        ("head", {"classes": 2, "objectness": True}),
        ("head", {"classes": 2}),
    ],
    ids=str,
)
def test_an_edited_contract_is_not_lowered_again(cli, exported, engine, part, change, tmp_path):
    contract = contract_of(exported)
    contract[part] |= change
    model = edited(exported, tmp_path / "m.onnx", with_contract(contract))
    assert cli("build", model, "-o", engine).refused("was edited", "--replace")


def test_an_edited_graph_is_not_lowered_again(cli, exported, engine, tmp_path):
    def rename_an_output(model):
        for node in model.graph.node:
            node.output[:] = ["my_classes" if name == "det_classes" else name for name in node.output]
        model.graph.output[3].name = "my_classes"

    for edits in ([rename_an_output], [anonymous, with_contract(contract_of(exported))]):
        assert cli("build", edited(exported, tmp_path / "m.onnx", *edits), "-o", engine).refused("was edited")


@needs_rtx
def test_an_engine_remembers_that_its_model_needs_no_nms(engine, tmp_path):
    text = "g (float[1,300,6] x) => (float[1,300,6] y) { y = Sigmoid(x) }"
    model = edited(parsed(tmp_path / "m.onnx", text), tmp_path / "m.onnx", with_metadata(end2end="True"))
    assert deploytool.build(model, engine, backend="rtx").warnings == ()
    assert deploytool.inspect(engine).nms.status == "not-needed"
