"""What deploytool does around an engine. TensorRT is a stand-in here, so none of this shows that it works."""

import json
import sys

import onnx
import pytest

import deploytool
from deploytool.release import build
from deploytool.runtimes import cuda
from deploytool.runtimes.engines import compiler, models
from tests import stand_in
from tests.builders import FACTORY, WEIGHTS, edited, with_batch
from tests.stand_in import plan_of

pytestmark = pytest.mark.skipif(bool(cuda.compute_capability()), reason="a real GPU is at hand")
ONE, TWO = (1, 3, 256, 256), (2, 3, 256, 256)


@pytest.fixture(autouse=True)
def builds(monkeypatch):
    """The graphs that were built."""
    graphs = []

    def compile_engine(graph, _backend, profile, *_):
        graphs.append(graph)
        return compiler.Compiled(
            plan_of(graph.proto, profile.min, profile.opt, profile.max), "10.9.0", ("8.9",), None, ()
        )

    monkeypatch.setitem(sys.modules, "tensorrt", stand_in.tensorrt)
    monkeypatch.setattr(cuda, "compute_capability", lambda: "8.9")
    pytest.importorskip("polygraphy.cuda.cuda").G_CUDA = stand_in.Cuda()
    for module in (build, models):
        monkeypatch.setattr(module, "compile_engine", compile_engine)
    return graphs


def test_one_call_compares_three_runtimes(cli, exported, scenes, builds, tmp_path):
    engine = deploytool.build(exported, tmp_path / "m.engine", precision="fp16", max_shape=TWO).path
    result = cli(
        "verify",
        FACTORY,
        exported,
        engine,
        f"trt:{exported}",
        "--weights",
        WEIGHTS,
        "--images",
        scenes,
        "--require",
        "tensorrt",
        "--json",
    )
    assert (result.status, result.json["runtimes"]) == (0, ["pytorch", "onnxruntime", "tensorrt"])
    assert [each["precision"] for each in result.json["comparisons"]] == ["fp32", "fp16", "fp32"]
    assert all(each["counts"]["matched"] > 100 for each in result.json["comparisons"])
    assert [json.loads(graph.metadata["deploytool.contract"])["target"] for graph in builds] == [
        "tensorrt"
    ] * 2


def test_predict_keeps_each_batch_s_own_boxes(exported, scenes, tmp_path):
    engine = deploytool.build(
        exported, tmp_path / "m.engine", min_shape=TWO, input_shape=(5, 3, 256, 256)
    ).path
    # An engine is built from the dense branch, whose last bits differ from the sparse one's.
    dense = deploytool.export(exported, tmp_path / "dense.onnx", replace=True, optimize=False).path
    expected, actual = (deploytool.predict(model, scenes) for model in (dense, engine))
    assert actual.settings.names == expected.settings.names
    assert all(
        a.detections.same_as(b.detections, 1e-5) for a, b in zip(actual.images, expected.images, strict=True)
    )


def test_a_raw_engine_is_a_reference_though_its_batch_is_smaller(raw, exported, scenes, tmp_path):
    # Two calls of one runner make up each batch, so outputs that shared a buffer would be lost.
    engine = deploytool.build(raw, tmp_path / "m.engine", max_shape=TWO).path
    assert deploytool.verify(engine, exported, scenes).passed


def test_an_engine_of_trtexec_must_be_told_its_precision_and_thresholds(cli, raw, exported, scenes, tmp_path):
    (tmp_path / "m.plan").write_bytes(plan_of(onnx.load(exported), ONE, ONE, TWO))
    gate = ["verify", raw, tmp_path / "m.plan", "--images", scenes]
    assert cli(*gate).refused("--precision", "--noTF32")
    assert cli(*gate, "--precision", "fp32").refused("--conf and --iou")
    assert cli(*gate, "--precision", "fp32", "--conf", 0.25, "--iou", 0.45).status == 0
    assert cli(*gate, "--precision", "fp32", "--conf", 0.25, "--iou", 0.9).status == 1
    assert "engine, unknown precision" in cli("inspect", tmp_path / "m.plan").out


@pytest.mark.parametrize(
    ("arguments", "precision"),
    [({"half": False}, "fp16"), ({"int8": True}, "int8"), ({"quantize": 8}, "int8")],
)
def test_an_engine_of_ultralytics(raw, scenes, arguments, precision, tmp_path):
    header = json.dumps(
        {"author": "Ultralytics", "task": "detect", "names": {0: "a", 1: "b", 2: "ç"}, "args": arguments}
    ).encode()
    static = onnx.load(edited(raw, tmp_path / "static.onnx", with_batch(1)))
    (tmp_path / "m.engine").write_bytes(len(header).to_bytes(4, "little") + header + plan_of(static))
    found = deploytool.inspect(tmp_path / "m.engine")
    assert (found.nms.status, found.names, found.precision) == ("missing", ("a", "b", "ç"), precision)
    assert deploytool.predict(tmp_path / "m.engine", scenes).settings.suppression.iou == 0.7


@pytest.mark.parametrize("keep_graph_facts", [True, False])
def test_an_engine_whose_contract_waives_nms_fails(raw, scenes, keep_graph_facts, tmp_path):
    out = deploytool.export(raw, tmp_path / "out.onnx", nms="none", target="tensorrt")
    done = deploytool.build(out.path, tmp_path / "m.engine")
    if not keep_graph_facts:
        done.contract_path.write_text(
            done.engine.model_copy(update={"nms_status": "present"}).model_dump_json()
        )
    (comparison,) = deploytool.verify(raw, done.path, scenes).comparisons
    assert [finding.code for finding in comparison.findings] == ["nms-missing"]
    assert deploytool.verify(raw, done.path, scenes, nms="none").passed


def test_the_engine_s_profile_sets_the_size(cli, scenes, tmp_path):
    source = {"weights": WEIGHTS, "input_shape": [256], "dynamic": "all"}
    out = deploytool.export(FACTORY, tmp_path / "out.onnx", **source).path
    engine = deploytool.build(out, tmp_path / "m.engine", input_shape=[192]).path
    assert deploytool.verify(FACTORY, [out, engine], scenes, weights=WEIGHTS).input_size == (192, 192)
    assert cli("predict", engine, "--images", scenes, "--input-shape", 256).refused(
        "was built for", "--max-shape"
    )


def test_engines_that_cannot_be_used(cli, exported, scenes, tmp_path):
    def predict(model):
        return cli("predict", model, "--images", scenes)

    engine, other = deploytool.build(exported, tmp_path / "m.engine"), tmp_path / "other.engine"
    assert cli("verify", engine.path, f"trt:{engine.path}", "--images", scenes).refused(
        "the reference itself"
    )
    assert predict(f"trt-rtx:{engine.path}").refused("was built by TensorRT")
    assert predict(f"ort-cuda:{engine.path}").refused("does not run on")
    other.write_bytes(b"ptrt of another version")
    assert predict(other).refused("cannot load", "not compatible", status=3)
    other.write_bytes(b'\xff\0\0\0{"author": "Ultra')
    assert predict(other).refused("cut short")
    engine.contract_path.write_text('{"format_version": 3}')
    assert predict(engine.path).refused("upgrade deploytool")
    engine.contract_path.write_text("{")
    assert predict(engine.path).refused("damaged", "build the engine again")
