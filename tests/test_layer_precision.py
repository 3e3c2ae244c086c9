"""A model's precision is that of the layers that really compute its outputs."""

import warnings

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from onnxruntime.quantization import CalibrationDataReader, QuantFormat, quantize_dynamic, quantize_static
from onnxruntime.transformers.float16 import convert_float_to_float16
from torch.ao import quantization

import deploytool
from benchmarks.rounding import rounded_to_half
from deploytool.graph.flow import Flow
from deploytool.graph.precision import precision_of
from deploytool.heads.probe import probe_tensor
from deploytool.runtimes.pytorch import TorchModel, from_exported_program
from tests.builders import EXAMPLE, edited, parsed, to_onnx, trained

FLOAT, FLOAT16, BFLOAT16 = TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16
PROBE = probe_tensor((1, 3, 256, 256))
ALL = slice(None)


def precision(path):
    return precision_of(Flow(onnx.load(path)))


def convolutions(model):
    return [node for node in model.graph.node if node.op_type == "Conv"]


def weights_stored_as(data_type, layers=ALL):
    def edit(model):
        tensors = {tensor.name: tensor for tensor in model.graph.initializer}
        for conv in convolutions(model)[layers]:
            name = conv.input[1]
            values = numpy_helper.to_array(tensors[name]).astype(helper.tensor_dtype_to_np_dtype(data_type))
            tensors[name].CopyFrom(numpy_helper.from_array(values, f"{name}.stored"))
            model.graph.node.insert(0, helper.make_node("Cast", [f"{name}.stored"], [name], to=FLOAT))

    return edit


def results_cast_through(data_type, layers=ALL):
    def edit(model):
        for conv in convolutions(model)[layers]:
            name, conv.output[0] = conv.output[0], f"{conv.output[0]}.exact"
            model.graph.node.append(helper.make_node("Cast", conv.output, [f"{name}.cast"], to=data_type))
            model.graph.node.append(helper.make_node("Cast", [f"{name}.cast"], [name], to=FLOAT))

    return edit


def with_dead_half_branch(model):
    model.graph.initializer.append(numpy_helper.from_array(np.zeros((1000, 1000), np.float16), "unused"))
    model.graph.node.append(helper.make_node("Cast", ["images"], ["dead0"], to=FLOAT16))
    for index in range(100):
        model.graph.node.append(helper.make_node("MatMul", [f"dead{index}", "unused"], [f"dead{index + 1}"]))


EDITS = {
    "a dead fp16 branch": (with_dead_half_branch, "fp32"),
    "fp16 weights": (weights_stored_as(FLOAT16), "fp16"),
    "bf16 weights": (weights_stored_as(BFLOAT16), "bf16"),
    "int8 weights": (weights_stored_as(TensorProto.INT8), "int8"),
    "two int8 layers": (weights_stored_as(TensorProto.INT8, slice(2)), "fp32"),
    "a third in int8": (weights_stored_as(TensorProto.INT8, slice(10)), "int8"),
    "fp16 activations": (results_cast_through(FLOAT16), "fp16"),
    "bf16 activations": (results_cast_through(BFLOAT16), "bf16"),
    "two fp16 activations": (results_cast_through(FLOAT16, slice(2)), "fp32"),
    "float64 activations": (results_cast_through(TensorProto.DOUBLE), "fp32"),
}


@pytest.mark.parametrize("name", EDITS)
def test_an_edited_graph(raw, tmp_path, name):
    edit, expected = EDITS[name]
    assert precision(edited(raw, tmp_path / "m.onnx", edit)) == expected


def test_coarser_layers_count_towards_a_finer_precision(raw, tmp_path):
    edits = weights_stored_as(TensorProto.INT8, slice(5)), weights_stored_as(FLOAT16, slice(5, 10))
    assert precision(edited(raw, tmp_path / "m.onnx", *edits)) == "fp16"


def test_activations_rounded_as_on_a_gpu(raw):
    assert precision_of(Flow(rounded_to_half(onnx.load(raw)))) == "fp16"


def test_weights_that_are_also_listed_as_inputs(tmp_path):
    listed = onnx.load(to_onnx(trained(), tmp_path / "m.onnx", keep_initializers_as_inputs=True))
    assert precision_of(Flow(convert_float_to_float16(listed, keep_io_types=True))) == "fp16"


class OneProbe(CalibrationDataReader):
    def __init__(self):
        self.feeds = iter([{"images": PROBE}])

    def get_next(self):
        return next(self.feeds, None)


@pytest.mark.parametrize("form", [QuantFormat.QDQ, QuantFormat.QOperator], ids=str)
def test_an_int8_body_with_a_float_head_also_when_that_is_made_sparse(raw, tmp_path, form):
    body = [conv.name for conv in convolutions(onnx.load(raw))[:9]]
    quantize_static(raw, tmp_path / "m.onnx", OneProbe(), form, nodes_to_quantize=body)
    done = deploytool.export(tmp_path / "m.onnx", tmp_path / "out.onnx")
    assert done.optimized
    assert (precision(tmp_path / "m.onnx"), precision(done.path), done.precision) == ("int8",) * 3


def test_dynamic_quantisation(raw, tmp_path):
    quantize_dynamic(raw, tmp_path / "m.onnx")
    assert precision(tmp_path / "m.onnx") == "int8"


def test_fused_operators(raw, tmp_path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(fused := tmp_path / "fused.onnx")
    onnxruntime.InferenceSession(raw, options, ["CPUExecutionProvider"])
    model = onnx.load(fused)
    names = {node.input[1] for node in model.graph.node if node.op_type == "FusedConv"}
    for tensor in model.graph.initializer:
        tensor.data_type = FLOAT16 if tensor.name in names else tensor.data_type
    assert (precision(fused), precision_of(Flow(model))) == ("fp32", "fp16")


def test_a_network_of_matrix_products(tmp_path):
    text = """m (float[1,2] x) => (float[1,2] y) <int8[2,2] stored = {1,2,3,4}, float scale = {0.5}> {
        weights = DequantizeLinear(stored, scale)
        turned = Transpose(weights)
        y = MatMul(x, turned)
    }"""
    assert precision(parsed(tmp_path / "m.onnx", text)) == "int8"


def test_bf16_is_neither_a_target_nor_converted(cli, raw, tmp_path):
    source = edited(raw, tmp_path / "m.onnx", weights_stored_as(BFLOAT16))
    for command, out in (("export", tmp_path / "out.onnx"), ("build", tmp_path / "out.engine")):
        assert cli(command, raw, "-o", out, "--precision", "bf16").refused("--precision")
        assert cli(command, source, "-o", out, "--precision", "fp16").refused("is bf16")
    assert deploytool.export(source, tmp_path / "out.onnx").precision == "bf16"


def with_unused_half_parameter():
    model = trained()
    model.unused = torch.nn.Parameter(torch.zeros(1000, 1000).half())
    return model


def with_half_stem():
    model = trained()
    first = model.stem[0][0].half()
    first.register_forward_hook(lambda _, __, result: result.float())
    return model


def with_rounded_activations():
    model = trained()
    for layer in model.modules():
        if isinstance(layer, torch.nn.Conv2d):
            layer.register_forward_hook(lambda _, __, result: result.bfloat16().float())
    return model


def under_autocast():
    model = trained()
    model.pyramid = torch.autocast("cpu", torch.bfloat16)(model.pyramid)
    model.predict = torch.autocast("cpu", torch.bfloat16)(model.predict)
    return model


def frozen_in_half():
    return torch.jit.freeze(torch.jit.trace(trained().half(), EXAMPLE[..., :32, :32].half()))


def quantised():
    model = trained()
    for name, layer in list(model.named_modules()):
        if isinstance(layer, torch.nn.Conv2d):
            model.set_submodule(name, wrapped := quantization.QuantWrapper(layer))
            wrapped.qconfig = quantization.default_qconfig
    quantization.prepare(model, inplace=True)(torch.from_numpy(PROBE))
    return quantization.convert(model)


MODULES = {
    "fp32": (trained, "fp32"),
    "an unused fp16 parameter": (with_unused_half_parameter, "fp32"),
    "one fp16 layer": (with_half_stem, "fp32"),
    "fp16": (lambda: trained().half(), "fp16"),
    "frozen fp16": (frozen_in_half, "fp16"),
    "bf16": (lambda: trained().bfloat16(), "bf16"),
    "rounded activations": (with_rounded_activations, "bf16"),
    "autocast": (under_autocast, "bf16"),
    "quantised": (quantised, "int8"),
    "quantised TorchScript": (lambda: torch.jit.trace(quantised(), EXAMPLE), "int8"),
}


@pytest.mark.parametrize("name", MODULES)
def test_a_pytorch_module(name):
    make, expected = MODULES[name]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model = TorchModel(name, (), make(), "cpu")
    first, second = (model.run(PROBE[..., :64, :64])["output"] for _ in range(2))
    assert (model.precision, first.shape) == (expected, (1, 7, 84))
    assert np.array_equal(first, second)


def test_an_exported_program_in_bf16_runs_but_is_not_converted(tmp_path):
    program = torch.export.export(trained().bfloat16(), (EXAMPLE.bfloat16(),))
    torch.export.save(program, tmp_path / "m.pt2")
    model = from_exported_program("m.pt2", tmp_path / "m.pt2", "cpu")
    assert (model.run(PROBE)["output"].dtype, model.precision) == (np.float32, "bf16")
    with pytest.raises(deploytool.InputError, match="computes in bf16"):
        deploytool.export(tmp_path / "m.pt2", tmp_path / "out.onnx")
