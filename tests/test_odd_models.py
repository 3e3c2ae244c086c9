"""ONNX files as other tools leave them."""

import os
import shutil

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnxruntime.quantization import CalibrationDataReader, quantize_static

import deploytool
from deploytool.data.batches import stream
from deploytool.data.images import find_images
from deploytool.graph import external
from deploytool.spec.preprocess import PRESETS
from tests.builders import EXAMPLE, edited, to_onnx, trained
from tests.zoo import LAYOUTS, Speaking

FEW = "00000[1-4].png"


class Before(torch.nn.Module):
    def __init__(self, function, model=None):
        super().__init__()
        self.function, self.model = function, model or trained()

    def forward(self, images):
        return self.model(self.function(images))


def passes_as_the_clean_one(model, raw, scenes, **options):
    assert deploytool.inspect(model).nms.status == "missing"
    done = deploytool.export(model, model.with_name("out.onnx"), **options)
    for reference in (model, raw):
        (comparison,) = deploytool.verify(reference, done.path, scenes / FEW).comparisons
        assert (comparison.findings, comparison.counts.matched > 20) == ((), True)
    return done


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32], ids=str)
def test_uint8_and_channels_last(raw, scenes, tmp_path, last, dtype):
    def to_planes(images):
        return (images.permute(0, 3, 1, 2) if last else images).float() / (255 if dtype == torch.uint8 else 1)

    example = (EXAMPLE.permute(0, 2, 3, 1) if last else EXAMPLE).to(dtype)
    done = passes_as_the_clean_one(
        to_onnx(
            Before(to_planes), tmp_path / "m.onnx", example, dynamic_axes={"images": {} if last else {1: "c"}}
        ),
        raw,
        scenes,
    )
    assert (done.input.shape[2:], done.contract.input_size) == (example.shape[2:], (256, 256))
    if dtype == torch.uint8:
        usual, other = (
            deploytool.predict(tmp_path / "m.onnx", scenes / "000002.png", std=std) for std in (255, 1)
        )
        assert usual.images[0].detections.same_as(other.images[0].detections)


def test_a_free_size_with_channels_last(raw, scenes, tmp_path):
    module = Before(lambda images: images.permute(0, 3, 1, 2), Speaking(LAYOUTS["YOLOX"].outputs))
    model = to_onnx(
        module, tmp_path / "m.onnx", EXAMPLE.permute(0, 2, 3, 1), dynamic_axes={"images": {1: "h", 2: "w"}}
    )
    out = deploytool.export(model, tmp_path / "out.onnx", input_shape=[256], preprocess="yolo").path
    assert deploytool.verify(raw, out, scenes / FEW).passed
    assert deploytool.verify(model, out, scenes / FEW, input_shape=[192, 320]).passed


@pytest.mark.parametrize(
    ("was", "now"), [([1, 3, 256, 256], ["n", 3, "h", "w"]), ([1, 3, 320, 320], [2, 3, 256, 256])], ids=str
)
def test_shapes_that_an_edit_of_the_input_left_stale(raw, scenes, tmp_path, was, now):
    def edit(model):
        for shape in (was, now):
            if shape is now:
                model.CopyFrom(onnx.shape_inference.infer_shapes(model, data_prop=True))
            model.graph.input[0].CopyFrom(
                onnx.helper.make_tensor_value_info("images", onnx.TensorProto.FLOAT, shape)
            )

    free = to_onnx(trained(), tmp_path / "free.onnx", dynamic_axes={"images": {0: "n", 2: "h", 3: "w"}})
    assert not deploytool.export(free, tmp_path / "sound.onnx", input_shape=[256]).warnings
    done = passes_as_the_clean_one(edited(free, tmp_path / "m.onnx", edit), raw, scenes, input_shape=[256])
    assert ("annotations" in done.warnings[0], len(done.checked_shapes)) == (True, 3 if "n" in now else 1)


def test_operators_of_vendors(cli, raw, scenes, tmp_path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "m.onnx")
    onnxruntime.InferenceSession(raw, options, ["CPUExecutionProvider"])
    assert "com.microsoft" in {node.domain for node in onnx.load(tmp_path / "m.onnx").graph.node}
    passes_as_the_clean_one(tmp_path / "m.onnx", raw, scenes)

    def unknown(model):
        model.graph.node[0].domain = "com.example"
        model.opset_import.append(onnx.helper.make_opsetid("com.example", 1))

    model = edited(raw, tmp_path / "other.onnx", unknown)
    assert cli("export", model, "-o", tmp_path / "no.onnx").refused("com.example", status=3)


def test_the_newer_exporter_of_pytorch(raw, scenes, tmp_path):
    torch.onnx.export(trained(), (EXAMPLE,), tmp_path / "m.onnx", dynamo=True, verbose=False)
    passes_as_the_clean_one(tmp_path / "m.onnx", raw, scenes)


def test_quantised(raw, scenes, tmp_path):
    class Scenes(CalibrationDataReader):
        batches = stream(find_images(scenes / FEW), (256, 256), PRESETS["yolo"], 1, None)

        def get_next(self):
            return next(({"images": batch.tensor} for batch in self.batches), None)

    quantize_static(raw, tmp_path / "m.onnx", Scenes(), op_types_to_quantize=["Conv"])
    done = deploytool.export(tmp_path / "m.onnx", tmp_path / "out.onnx")
    (comparison,) = deploytool.verify(
        tmp_path / "m.onnx", done.path, scenes / FEW, precision="fp32"
    ).comparisons
    assert (done.precision, comparison.findings, comparison.counts.matched > 20) == ("int8", (), True)


def test_a_second_input_that_cannot_be_worked_out(cli, raw, tmp_path):
    depth = onnx.helper.make_tensor_value_info("depth", onnx.TensorProto.FLOAT, [1, 1, 256, 256])
    model = edited(raw, tmp_path / "m.onnx", lambda model: model.graph.input.append(depth))
    assert cli("export", model, "-o", tmp_path / "out.onnx").refused("2 inputs", "depth")


def test_a_path_that_is_not_utf8(raw, scenes, tmp_path):
    (folder := tmp_path / os.fsdecode(b"caf\xe9")).mkdir()
    passes_as_the_clean_one(folder / shutil.copy(raw, folder), raw, scenes)


@pytest.fixture
def apart(raw, tmp_path):
    (tmp_path / "source").mkdir()
    onnx.save(onnx.load(raw), tmp_path / "source" / "m.onnx", save_as_external_data=True, location="m.data")
    return tmp_path / "source" / "m.onnx"


def test_a_model_that_one_file_cannot_hold(cli, apart, raw, scenes, tmp_path, monkeypatch):
    monkeypatch.setattr(external, "ONE_FILE_BYTES", 100_000)
    monkeypatch.setattr(external, "SMALLEST_OUTSIDE_BYTES", 5000)
    first = passes_as_the_clean_one(apart, raw, scenes)
    assert first.optimized
    assert first.data_file.stat().st_size > first.path.stat().st_size
    assert str(tmp_path).encode() not in first.path.read_bytes()
    onnx.checker.check_model(first.path)

    # Another export to that path leaves the earlier data to any copy of the earlier model.
    kept = shutil.copy(first.path, first.path.with_name("kept.onnx"))
    second = deploytool.export(kept, first.path, replace=True, optimize=False, nms="diou")
    stripped = deploytool.export(second.path, tmp_path / "raw.onnx", strip=True)
    assert deploytool.verify(stripped.path, [kept, second.path], scenes / FEW).passed
    assert cli("export", apart, "-o", first.path, "--precision", "fp16").refused("over 2 GB")
    assert cli("export", apart, "-o", apart.with_name("m.data")).refused("overwrite an input")


def test_external_data_that_is_missing_or_cut(cli, apart):
    data = apart.with_name("m.data")
    data.write_bytes(data.read_bytes()[:-1])
    assert cli("inspect", apart).refused("m.data", "cut short")
    data.unlink()
    assert cli("inspect", apart).refused("no file", "m.data")


@pytest.mark.parametrize("where", ["weights", "a constant in a branch"])
@pytest.mark.parametrize("location", ["../secret", "{}/secret", "link", "linked/secret"])
def test_external_data_stays_within_the_folder(cli, raw, tmp_path, location, where):
    (folder := tmp_path / "source").mkdir()
    (tmp_path / "secret").write_bytes(bytes(4))
    (folder / "link").symlink_to(tmp_path / "secret")
    (folder / "linked").symlink_to(tmp_path)
    model, tensor = onnx.load(raw), onnx.numpy_helper.from_array(np.zeros(1, np.float32), "stolen")
    external.point(tensor, external.Place(location.format(tmp_path), 0, 4))
    body = onnx.helper.make_graph([onnx.helper.make_node("Constant", [], ["c"], value=tensor)], "b", [], [])
    if where == "weights":
        model.graph.initializer.append(tensor)
    else:
        model.graph.node.append(onnx.helper.make_node("If", ["x"], [], then_branch=body, else_branch=body))
    (folder / "m.onnx").write_bytes(model.SerializeToString())
    assert cli("export", folder / "m.onnx", "-o", folder / "out.onnx").refused(
        "not within the model's folder"
    )


def test_external_data_without_lengths(apart, raw, scenes):
    model = onnx.load(apart, load_external_data=False)
    for tensor in model.graph.initializer:
        del tensor.external_data[2:]
    apart.write_bytes(model.SerializeToString())
    assert deploytool.verify(
        raw, deploytool.export(apart, apart.with_name("out.onnx")).path, scenes / FEW
    ).passed


def test_a_download_cache_of_links(apart, raw, scenes, tmp_path):
    for name in ("m.onnx", "m.data"):
        (tmp_path / name).symlink_to(apart.with_name(name))
    passes_as_the_clean_one(tmp_path / "m.onnx", raw, scenes)
