"""The `portable` target: standard operators with fixed shapes, and no NMS operator."""

from deploytool.errors import InputError
from deploytool.graph.builder import Value
from deploytool.graph.methods import suppress
from deploytool.graph.one_by_one import suppress_one_by_one
from deploytool.graph.pack import finish
from deploytool.graph.select import HeadFacts, select_fixed
from deploytool.spec.suppression import TENSORRT_TOPK_LIMIT, Suppression


def lower(raw: Value, facts: HeadFacts, spec: Suppression) -> list[Value]:
    if spec.max_candidates > TENSORRT_TOPK_LIMIT:
        raise InputError(
            f"--target portable takes up to {TENSORRT_TOPK_LIMIT} candidates, as TensorRT's TopK does",
            hint="a lower --max-candidates, or --target onnxruntime",
        )
    candidates = select_fixed(raw, facts, spec)
    if spec.nms != "none":
        candidates = suppress(candidates, facts.head.classes, spec, suppress_one_by_one)
    return finish(candidates, spec)
