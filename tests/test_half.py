"""`export --precision fp16`."""

import numpy as np
import onnx
import pytest
import torch
from onnx.reference import ReferenceEvaluator
from onnxruntime.transformers.float16 import convert_float_to_float16

import deploytool
from deploytool.graph.half import in_precision
from deploytool.graph.select import HeadFacts
from deploytool.graph.splice import postprocessing_alone
from deploytool.runtimes.ort import OnnxModel
from deploytool.spec.suppression import Suppression
from tests.builders import FACTORY, WEIGHTS, Then, anonymous, edited, to_onnx, trained, with_metadata
from tests.heads import head_of, single


def types_by_operator(model):
    graph = onnx.shape_inference.infer_shapes(model, strict_mode=True).graph
    types = {value.name: value.type.tensor_type.elem_type for value in (*graph.value_info, *graph.output)}
    return [(node.op_type, types.get(node.output[0])) for node in graph.node]


@pytest.mark.parametrize("target", ["onnxruntime", "portable", "efficientnms", "plugin"])
def test_the_network_is_half_and_all_after_it_is_not(raw, scenes, target, tmp_path):
    source = edited(raw, tmp_path / "raw.onnx", anonymous, with_metadata(author="me"))
    done = deploytool.export(source, tmp_path / "out.onnx", precision="fp16", target=target)
    model = onnx.load(done.path)
    onnx.checker.check_model(model)
    assert (done.precision, done.input.dtype, done.outputs[1].dtype) == ("fp16", "float32", "float32")
    assert model.metadata_props[0].value == "me"
    assert done.path.stat().st_size < 0.65 * raw.stat().st_size

    (comparison,) = deploytool.verify(raw, done.path, scenes, allow_emulated=True).comparisons
    assert (comparison.precision, comparison.findings) == ("fp16", ())
    assert comparison.drift.score > 1e-5


def test_decoding_never_passes_through_half_precision(raw):
    half = in_precision(onnx.load(raw), "fp16", "m")
    layers = types_by_operator(half)
    assert layers.count(("Cast", onnx.TensorProto.FLOAT16)) == 1
    assert ("Softmax", onnx.TensorProto.FLOAT) in layers
    assert ("Conv", onnx.TensorProto.FLOAT16) in layers
    (head,) = OnnxModel("m", half).run(np.full((1, 3, 256, 256), 0.5, np.float32)).values()
    assert (head[:, :4] != head[:, :4].astype(np.float16)).mean() > 0.9


@pytest.mark.parametrize("source", [{"dynamic": "all"}, {"opset": 12}], ids=str)
def test_from_pytorch_and_reproducibly(source, tmp_path):
    options = {"weights": WEIGHTS, "input_shape": [256], "precision": "fp16", **source}
    first, second = (
        deploytool.export(FACTORY, tmp_path / name, **options).path for name in ("a.onnx", "b.onnx")
    )
    assert first.read_bytes() == second.read_bytes()
    assert deploytool.inspect(first).precision == "fp16"


def test_arithmetic_on_sizes_stays_in_float32(tmp_path):
    class PerPixel(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Conv2d(3, 4, 1)

        def forward(self, images):
            pixels = (images.shape[2] * images.shape[3]).float()  # far above 65504
            return self.layer(images * (pixels / 160_000))

    example = torch.rand(1, 3, 400, 400)
    path = to_onnx(PerPixel(), tmp_path / "m.onnx", example, dynamic_axes={"images": {2: "h", 3: "w"}})
    half = in_precision(onnx.load(path), "fp16", "m")
    # This evaluator really computes in half precision, which ONNX Runtime's CPU provider does not.
    (expected,), (actual,) = (
        ReferenceEvaluator(each).run(None, {"images": example.numpy()}) for each in (str(path), half)
    )
    np.testing.assert_allclose(actual, expected, atol=0.01)


def test_a_weight_beyond_the_range_is_refused_and_not_clamped(cli, tmp_path):
    model = trained()
    [each for each in model.modules() if isinstance(each, torch.nn.Conv2d)][-1].weight[0, 0] = 1e5
    source = to_onnx(model, tmp_path / "m.onnx")
    assert cli(
        "export", source, "-o", tmp_path / "out.onnx", "--precision", "fp16", "--head", "yolov8"
    ).refused("beyond 65504")


def test_one_level_that_half_precision_destroys_is_noticed(cli, tmp_path):
    class Amplified(torch.nn.Module):
        """Its weights are too small for fp16, and what it is given makes up for that."""

        def __init__(self, layer):
            super().__init__()
            self.layer = layer
            layer.weight /= 60_000**2

        def forward(self, features):
            return self.layer(features * 60_000 * 60_000)

    model = trained()
    name, layer = [
        each
        for each in model.named_modules()
        if getattr(each[1], "out_channels", 0) > 3 and each[1].kernel_size == (1, 1) and "box" in each[0]
    ][-1]
    model.set_submodule(name, Amplified(layer))
    source, out = to_onnx(model, tmp_path / "m.onnx"), tmp_path / "out.onnx"
    assert cli("export", source, "-o", out, "--precision", "fp16").refused("leave --precision out", status=1)
    assert cli("export", source, "-o", out).status == 0
    assert cli("build", out, "-o", tmp_path / "m.engine", "--precision", "fp16").refused(
        "another head", status=1
    )


def test_a_matrix_that_converts_boxes_is_no_layer(tmp_path):
    matrix = torch.tensor([[1, 0, 1, 0], [0, 1, 0, 1], [-0.5, 0, 0.5, 0], [0, -0.5, 0, 0.5]])
    source = to_onnx(Then(lambda head: head[:, :4].transpose(1, 2) @ matrix), tmp_path / "m.onnx")
    assert ("MatMul", onnx.TensorProto.FLOAT) in types_by_operator(
        in_precision(onnx.load(source), "fp16", "m")
    )


def test_precision_is_never_raised(cli, raw, tmp_path):
    onnx.save(in_precision(onnx.load(raw), "fp16", "m"), tmp_path / "half.onnx")
    export = ["export", tmp_path / "half.onnx", "-o", tmp_path / "out.onnx", "--precision"]
    assert cli(*export, "fp32").refused("is fp16")
    assert cli(*export, "fp16").status == 0


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_large_box_stays_a_candidate_when_a_builder_puts_everything_in_half():
    # As trtexec --fp16 may.
    model = postprocessing_alone(HeadFacts(head_of(), 1), "portable", Suppression(nms="none"), 17).model
    half = convert_float_to_float16(model, op_block_list=[])
    for node in half.graph.node:
        assert not node.domain
    raw = single((0, 0, 4000, 3000, 0.9, 1)).astype(np.float16)
    assert ReferenceEvaluator(half).run(["num_dets"], {"head": raw})[0].item() == 1
