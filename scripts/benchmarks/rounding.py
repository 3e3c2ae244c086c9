"""Low precision as a device computes it. On the CPU, ONNX Runtime's fp16 keeps activations in float32."""

import tempfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_static

from deploytool.boxes.geometry import Floats
from deploytool.graph.builder import Builder, Value
from deploytool.graph.load import inputs_of
from deploytool.graph.surgery import export_like

HALF, BFLOAT = onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16
LAYERS = {"Conv", "ConvTranspose", "FusedConv", "Gemm", "MatMul", "BatchNormalization", "LayerNormalization"}
ARITHMETIC = {
    "Add",
    "Sub",
    "Mul",
    "Div",
    "Pow",
    "Exp",
    "Sigmoid",
    "Softmax",
    "Tanh",
    "HardSwish",
    "LeakyRelu",
}


def through_half(value: Value, half: int = HALF) -> Value:
    # The Reshape keeps ONNX Runtime from dropping the two casts.
    rounded = value.apply("Cast", to=half, dtype=onnx.helper.tensor_dtype_to_np_dtype(half))
    return rounded.reshape(value.shape()).cast(np.float32)


def rounded_to_half(source: onnx.ModelProto, half: int = HALF) -> onnx.ModelProto:
    """Returns the model with every weight and every activation rounded to fp16, or to bf16."""
    graph = gs.import_onnx(onnx.shape_inference.infer_shapes(source))
    builder, dtype = Builder(graph), onnx.helper.tensor_dtype_to_np_dtype(half)
    activations = {graph.inputs[0].name}
    rounded_nodes = []
    for node in graph.toposort().nodes:
        if node.op != "Shape" and any(tensor.name in activations for tensor in node.inputs):
            activations.update(tensor.name for tensor in node.outputs)
            # The squares inside a norm would overflow, so runtimes fuse it and compute it in float32.
            in_a_norm = any(user.op == "ReduceMean" for user in node.outputs[0].outputs) and node.op == "Pow"
            if (
                node.op in LAYERS | ARITHMETIC
                and node.outputs[0].dtype in (None, np.float32)
                and not in_a_norm
            ):
                rounded_nodes.append(node)
    for node in rounded_nodes:
        for tensor in node.inputs:
            if isinstance(tensor, gs.Constant) and tensor.dtype == np.float32:
                tensor.values = tensor.values.clip(-65504, 65504).astype(dtype).astype(np.float32)
        (output,), exact = node.outputs, gs.Variable(builder.fresh_name("exact"))
        node.outputs = [exact]
        through_half(Value(builder, exact, np.dtype(np.float32)), half).tensor.inputs[0].outputs = [output]
    return as_part_of_the_network(source, graph)


def as_part_of_the_network(source: onnx.ModelProto, graph: gs.Graph) -> onnx.ModelProto:
    """The builder's names would mark the new nodes as post-processing."""
    prefix = f"network{len(graph.nodes)}/"  # another each time, so that changes can be stacked
    for part in (*graph.nodes, *graph.tensors().values()):
        part.name = part.name.replace("deploytool/", prefix)
    return export_like(source, graph.toposort())


def quantised(source: onnx.ModelProto, calibration: Iterable[Floats]) -> onnx.ModelProto:
    """Returns the model in int8 as TensorRT takes it: symmetric weights and inputs of convolutions."""
    feeds = ({inputs_of(source)[0].name: tensor} for tensor in calibration)

    class Reader(CalibrationDataReader):  # type: ignore[misc]
        def get_next(self) -> dict[str, Floats] | None:
            return next(feeds, None)

    options = {
        "ActivationSymmetric": True,
        "QuantizeBias": False,
        "OpTypesToExcludeOutputQuantization": ["Conv"],
    }
    with tempfile.TemporaryDirectory() as folder:
        exact, path = Path(folder, "fp32.onnx"), Path(folder, "int8.onnx")
        onnx.save(source, exact)
        quantize_static(
            exact,
            path,
            Reader(),
            per_channel=True,
            activation_type=QuantType.QInt8,
            op_types_to_quantize=["Conv"],
            extra_options=options,
        )
        return onnx.load(path)
