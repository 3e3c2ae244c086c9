import hashlib
import json
import tempfile

import numpy as np
import onnx
import onnxruntime
import pytest
import safetensors.torch
import torch
from onnxruntime.transformers.float16 import convert_float_to_float16

import deploytool
from deploytool.graph import weights
from deploytool.graph.targets import onnxruntime as onnxruntime_target
from tests.builders import (
    CONFIG,
    EXAMPLE,
    FACTORY,
    WEIGHTS,
    Then,
    as_yolov5,
    contract_of,
    edited,
    metadata_of,
    parsed,
    to_onnx,
    to_torchscript,
    trained,
    with_metadata,
)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.onnx"


@pytest.fixture
def agrees(scenes):
    """Whether an export is a valid ONNX file with the PyTorch detector's boxes."""

    def check(path, **options):
        onnx.checker.check_model(path, full_check=True)
        verdict = deploytool.verify(FACTORY, path, scenes, weights=WEIGHTS, **options)
        return verdict.passed and verdict.comparisons[0].counts.matched > 100

    return check


def input_shape(path):
    return onnxruntime.InferenceSession(path).get_inputs()[0].shape


def test_outputs_contract_and_origins(cli, raw, out):
    done = cli("export", raw, "-o", out, "--conf", 0.3, "--max-det", 50, "--names", "a, b,c", "--json").json
    outputs = [(each.name, each.type, each.shape) for each in onnxruntime.InferenceSession(out).get_outputs()]
    assert outputs == [
        ("num_dets", "tensor(int32)", ["n", 1]),
        ("det_boxes", "tensor(float)", ["n", 50, 4]),
        ("det_scores", "tensor(float)", ["n", 50]),
        ("det_classes", "tensor(int32)", ["n", 50]),
    ]
    contract = contract_of(out)
    assert contract == done["contract"]
    assert contract["source_sha256"] == hashlib.sha256(raw.read_bytes()).hexdigest()
    assert (contract["suppression"]["conf"], contract["names"]) == (0.3, ["a", "b", "c"])
    assert (done["settings"]["origins"]["conf"], done["settings"]["origins"]["iou"]) == ("given", "default")


def test_metadata_is_kept_and_ultralytics_gets_its_own_iou(raw, out, tmp_path):
    def describe(model):
        model.doc_string, model.model_version, model.domain = "mine", 7, "org.example"

    notes = {"author": "Ultralytics", "names": "{0: 'a', 1: 'b', 2: 'c'}", "note": "héllo"}
    deploytool.export(edited(raw, tmp_path / "m.onnx", describe, with_metadata(**notes)), out)
    model = onnx.load(out)
    assert notes.items() < metadata_of(model).items()
    assert (model.doc_string, model.model_version, model.domain) == ("mine", 7, "org.example")
    assert model.ir_version == onnx.load(raw).ir_version
    assert (contract_of(out)["suppression"]["iou"], contract_of(out)["names"]) == (0.7, ["a", "b", "c"])


@pytest.mark.parametrize("opset", [9, 10, 11, 12, 13, 18, 20])
def test_old_opsets(agrees, out, tmp_path, opset):
    assert deploytool.export(to_onnx(trained(), tmp_path / "m.onnx", opset=opset), out).opset == max(
        opset, 12
    )
    assert agrees(out)


def test_the_newest_opset(agrees, raw, out, tmp_path):
    newest = onnx.version_converter.convert_version(onnx.load(raw), onnx.defs.onnx_opset_version())
    onnx.save(newest, tmp_path / "m.onnx")
    assert deploytool.export(tmp_path / "m.onnx", out).opset > 22
    assert agrees(out)


@pytest.mark.parametrize("keep_io_types", [True, False])
def test_half_precision(scenes, raw, out, tmp_path, keep_io_types):
    onnx.save(convert_float_to_float16(onnx.load(raw), keep_io_types=keep_io_types), tmp_path / "m.onnx")
    deploytool.export(tmp_path / "m.onnx", out)
    session = onnxruntime.InferenceSession(out)
    assert session.get_inputs()[0].type == ("tensor(float)" if keep_io_types else "tensor(float16)")
    assert session.get_outputs()[1].type == "tensor(float)"
    (comparison,) = deploytool.verify(raw, out, scenes).comparisons
    assert (comparison.passed, comparison.precision) == (True, "fp16")
    assert not deploytool.verify(raw, out, scenes, precision="fp32").passed


def test_external_data_is_folded_in_and_left_alone(cli, agrees, raw, out, tmp_path):
    source, weights = tmp_path / "m.onnx", tmp_path / "m.data"
    onnx.save(onnx.load(raw), source, save_as_external_data=True, location=weights.name, size_threshold=256)
    assert cli("export", source, "-o", weights).refused("overwrite an input")
    deploytool.export(source, out)
    weights.write_bytes(weights.read_bytes()[:1000])
    assert cli("export", source, "-o", out).refused("external data")
    weights.unlink()
    assert cli("export", source, "-o", out).refused("external data")
    assert agrees(out)


def test_a_fixed_batch_stays_fixed(agrees, out, tmp_path):
    deploytool.export(to_onnx(trained(), tmp_path / "m.onnx", EXAMPLE.repeat(5, 1, 1, 1)), out)
    assert input_shape(out) == [5, 3, 256, 256]
    assert agrees(out)


def test_a_free_size_stays_free(agrees, out, tmp_path):
    source = to_onnx(trained(), tmp_path / "m.onnx", dynamic_axes={"images": {0: "n", 2: "h", 3: "w"}})
    deploytool.export(source, out, input_shape=[256])
    assert input_shape(out) == ["n", 3, "h", "w"]
    assert agrees(out)
    assert agrees(out, input_shape=[288, 384])


def test_a_yolov5_head(scenes, out, tmp_path):
    source = to_onnx(Then(as_yolov5), tmp_path / "m.onnx")
    assert deploytool.export(source, out).contract.head.name == "yolov5"
    assert deploytool.verify(source, out, scenes).passed


def test_names_that_collide_with_ours_and_weights_listed_as_inputs(agrees, out, tmp_path):
    source = to_onnx(
        trained(), tmp_path / "m.onnx", output_names=["det_boxes"], keep_initializers_as_inputs=True
    )
    deploytool.export(source, out)
    assert agrees(out)


def test_branches_and_functions_survive(out, tmp_path):
    text = """g (float[1,7,20] x) => (float[1,7,20] y)
        <float[1,7,1] scale = {99,99,30,30,1,1,1}, bool go = {1}> {
        y = If <then_branch = a () => (float[1,7,20] t) { t = local.Scale(x, scale) },
                else_branch = b () => (float[1,7,20] e) { e = Add(x, scale) }> (go) }"""
    function = '<domain: "local", opset_import: ["": 17]> Scale (a, b) => (c) { c = Mul(a, b) }'
    deploytool.export(parsed(tmp_path / "m.onnx", text, function), out, head="yolov8")
    onnx.checker.check_model(out, full_check=True)
    found = onnxruntime.InferenceSession(out).run(None, {"x": np.ones((1, 7, 20), np.float32)})
    assert (found[0].item(), found[1][0, 0].tolist()) == (1, [84, 84, 114, 114])


def test_torchscript(cli, agrees, out, tmp_path):
    source = to_torchscript(trained(), tmp_path / "m.pt")
    assert cli("export", source, "-o", out).refused("--input-shape")
    assert cli("export", source, "-o", out, "--input-shape", "1x3x256x256", "--opset", 13).status == 0
    assert onnx.load(out).opset_import[0].version == 13
    assert agrees(out)


def test_torchscript_that_carries_its_shape_and_names(out, tmp_path):
    config = json.dumps({"shape": [1, 3, 256, 256], "names": {"0": "a", "1": "b", "2": "c"}})
    source = to_torchscript(trained(), tmp_path / "m.torchscript", _extra_files={"config.txt": config})
    contract = deploytool.export(source, out).contract
    assert (contract.input_size, contract.names) == ((256, 256), ("a", "b", "c"))


def test_an_exported_program(agrees, scenes, out, tmp_path):
    batch = ({0: torch.export.Dim("batch", max=64)},)
    torch.export.save(
        torch.export.export(trained(), (EXAMPLE.repeat(2, 1, 1, 1),), dynamic_shapes=batch),
        tmp_path / "m.pt2",
    )
    deploytool.export(tmp_path / "m.pt2", out)
    assert isinstance(input_shape(out)[0], str)
    assert b"detector.py" not in out.read_bytes()
    assert agrees(out)
    assert deploytool.verify(tmp_path / "m.pt2", out, scenes).passed


@pytest.mark.parametrize(
    ("flags", "shape"),
    [
        ([], [1, 3, 256, 256]),
        (["--dynamic"], ["batch", 3, "height", "width"]),
        (["--input-shape", "4,3,256,320"], [4, 3, 256, 320]),
        (["--dynamic", "size"], [1, 3, "height", "width"]),
        (["--dynamic", "batch", "--opset", 22], ["batch", 3, 256, 256]),
    ],
)
def test_a_factory(cli, agrees, out, flags, shape):
    assert cli("export", *flags, "models.detector:Detector", "--config", CONFIG, "-o", out).status == 0
    assert input_shape(out) == shape
    assert agrees(out)


@pytest.mark.parametrize("name", ["wrapped.pth", "plain.safetensors"])
def test_weights_as_training_scripts_save_them(agrees, out, tmp_path, name):
    state = trained().state_dict()
    torch.save(
        {"epoch": 3, "state_dict": {f"module.{key}": state[key] for key in state}}, tmp_path / "wrapped.pth"
    )
    safetensors.torch.save_file(state, tmp_path / "plain.safetensors")
    deploytool.export(FACTORY, out, weights=tmp_path / name, input_shape=[256])
    assert agrees(out)


def test_a_size_that_tracing_fixed_fails_the_check(cli, out, tmp_path):
    (tmp_path / "baked.py").write_text(
        "from tests.builders import Then\n"
        "def make():\n"
        "    return Then(lambda head: head[:, :, : int(head.shape[2])])\n"
    )
    arguments = ["export", f"{tmp_path / 'baked.py'}:make", "-o", out, "--input-shape", 256]
    assert cli(*arguments, "--dynamic", "all").refused("[1,3,768,768]", "--dynamic batch", status=1)
    assert not out.exists()
    assert cli(*arguments, "--dynamic", "batch").status == 0


@pytest.mark.parametrize("only_after_a_network", [False, True])
def test_a_faulty_lowering_is_caught_before_writing(cli, raw, out, monkeypatch, only_after_a_network):
    lower = onnxruntime_target.lower_candidates

    def faulty(candidates, facts, spec):
        if any(node.op == "Conv" for node in candidates.scores.builder.graph.nodes) == only_after_a_network:
            spec = spec.model_copy(update={"iou": 0.99})
        return lower(candidates, facts, spec)

    monkeypatch.setattr(onnxruntime_target, "lower_candidates", faulty)
    # No probe reaches this threshold.
    assert cli("export", raw, "-o", out, "--conf", 0.999).refused("reference", status=1)
    assert not out.exists()


def test_the_same_input_gives_the_same_bytes(out, tmp_path):
    for path in (out, tmp_path / "again.onnx"):
        deploytool.export(FACTORY, path, weights=WEIGHTS, input_shape=[256], dynamic="all")
    assert out.read_bytes() == (tmp_path / "again.onnx").read_bytes()


@pytest.mark.parametrize("flags", [[], ["--head", "yolov8"]])
def test_never_a_second_nms(cli, exported, out, flags):
    assert cli("export", exported, "-o", out, *flags).refused("already has NMS")


def test_a_named_head_is_obeyed_with_a_warning_and_stays_exact(cli, out, tmp_path):
    source = parsed(
        tmp_path / "m.onnx", "g (float[1,6,2] x) => (float[1,6,2] y) <float one = {1}> { y = Sub(x, one) }"
    )
    done = cli("export", source, "-o", out, "--head", "yolov8")
    assert "not all probabilities" in done.out
    # The second class would pull the sum of the scores under the threshold.
    head = np.array([[[5, 5], [5, 50], [4, 4], [4, 4], [0.3, 0.9], [0, -3]]], np.float32)
    assert onnxruntime.InferenceSession(out).run(None, {"x": head + 1})[0].item() == 2


@pytest.mark.parametrize("options", [{}, {"target": "portable"}, {"embed_preprocess": True}], ids=str)
def test_a_large_model_s_weights_wait_in_a_file_and_come_back_whole(raw, tmp_path, monkeypatch, options):
    def weights_and_the_rest(path):
        model = onnx.load(path, load_external_data=False)
        onnx.checker.check_model(model, full_check=True)
        found = {each.name: onnx.numpy_helper.to_array(each).tobytes() for each in model.graph.initializer}
        return found, [node.name for node in model.graph.node], model.metadata_props

    usual = deploytool.export(raw, tmp_path / "usual.onnx", **options)
    monkeypatch.setattr(weights, "LARGE_MODEL_BYTES", 0)
    monkeypatch.setattr(weights, "SMALLEST_OUTSIDE_BYTES", 1000)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    large = deploytool.export(raw, tmp_path / "large.onnx", **options)
    assert weights_and_the_rest(large.path) == weights_and_the_rest(usual.path)
    assert (large.optimized, large.checked_boxes) == (usual.optimized, usual.checked_boxes)
    assert sorted(each.name for each in tmp_path.iterdir()) == ["large.onnx", "usual.onnx"]
    assert b"location" not in large.path.read_bytes()


def test_a_named_head_must_fit(cli, raw, out):
    assert cli("export", raw, "-o", out, "--head", "yolov5").refused("other axis", "--head yolov8")
    assert cli("export", raw, "-o", out, "--head", "yolo").refused("yolov5, yolov8")
    assert cli("export", raw, "-o", out, "--names", "a,b").refused("2 class names", "3 classes")
