"""The precision that a graph really computes in, judged by the learned layers that feed its outputs."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from onnx import TensorProto

from deploytool.graph.builder import DOMAIN
from deploytool.graph.flow import Flow, Step
from deploytool.spec.precision import coarsest, finest, prevailing
from deploytool.spec.tensors import Precision

# By name, because vendors have many fused and quantised variants: FusedConv, QGemm, MatMulNBits.
LAYER = re.compile("Conv|Gemm|MatMul|Einsum|Attention")
NARROW_TYPE = re.compile(r"U?INT[248]|FLOAT[468]E\w+")
TYPE_PRECISIONS: dict[int, Precision] = {
    **{code: "int8" for name, code in TensorProto.DataType.items() if NARROW_TYPE.fullmatch(name)},
    **dict.fromkeys((TensorProto.FLOAT16, TensorProto.INT16, TensorProto.UINT16), "fp16"),
    TensorProto.BFLOAT16: "bf16",
}


class Weights(NamedTuple):
    size: int
    precision: Precision


def precision_of(flow: Flow) -> Precision:
    """Returns the prevailing precision of the graph's layers, or that of its input if it has no layers."""
    if layers := list(_layer_precisions(flow)):
        return prevailing(layers)
    return "fp16" if any(flow.dtype(name) == "float16" for name in flow.inputs) else "fp32"


def _layer_precisions(flow: Flow) -> Iterator[Precision]:
    """Yields, for every layer that feeds an output, the coarser of its weights' and its input's precision."""
    live = set(flow.upstream(flow.outputs.values()))
    weights = {
        name: Weights(math.prod(tensor.dims), TYPE_PRECISIONS.get(tensor.data_type, "fp32"))
        for name, tensor in flow.constants.items()
    }
    # For each tensor that depends on the image: what it was rounded to since the last layer.
    activations: dict[str, Precision] = dict.fromkeys(flow.inputs, "fp32")
    for step in filter(live.__contains__, flow.steps):
        operands = [activations[name] for name in step.inputs if name in activations]
        kernel = _largest([weights[name] for name in step.inputs if name in weights])
        if not operands:
            if kernel:
                rounded = Weights(kernel.size, coarsest([kernel.precision, _rounds_to(flow, step)]))
                weights |= dict.fromkeys(step.outputs, rounded)
            continue
        # The finest, or one rounded tensor would count for every layer along a residual path.
        precision = coarsest([finest(operands), _rounds_to(flow, step)])
        if kernel and kernel.size > 1 and LAYER.search(step.op):
            if not _is_sparse_copy(step):
                yield coarsest([precision, kernel.precision])
            precision = "fp32"
        activations |= dict.fromkeys(filter(None, step.outputs), precision)


def _largest(operands: list[Weights]) -> Weights | None:
    """Picks the weights from among the scales, biases, shapes and masks that go with them."""
    if not operands:
        return None
    size = max(operand.size for operand in operands)
    return Weights(size, finest(operand.precision for operand in operands if operand.size == size))


def _rounds_to(flow: Flow, step: Step) -> Precision:
    if step.op == "Cast":
        return TYPE_PRECISIONS.get(step.attribute("to"), "fp32")
    if step.op in ("QuantizeLinear", "DynamicQuantizeLinear"):
        zero_point = flow.constant(step.input(2))
        stored = zero_point.data_type if zero_point else step.attribute("output_dtype")
        return TYPE_PRECISIONS.get(stored, "int8")
    return "fp32"


def _is_sparse_copy(layer: Step) -> bool:
    """Tells whether the layer repeats one of the dense head, which is counted in the other branch."""
    return bool(layer.inside) and layer.outputs[0].startswith(f"{DOMAIN}/")
