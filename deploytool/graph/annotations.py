"""Shape annotations that an edit of a model's input has left behind. ONNX Runtime trusts them."""

import math

import onnx

from deploytool.graph.load import describe, inputs_of
from deploytool.spec.tensors import Shape

LARGEST_SHAPE_VALUES = 64  # larger weights do not affect any shape


def drop_stale_shapes(model: onnx.ModelProto) -> bool:
    """In place, and all of them if any is stale. Gives whether one was."""
    graph = model.graph
    free = {size for each in inputs_of(model) for size in each.shape if isinstance(size, str)}
    fresh = _inferred(model)
    annotated = describe([*graph.value_info, *graph.output])
    if not any(_is_stale(each.shape, fresh.get(each.name, ()), free) for each in annotated):
        return False
    for value in (*graph.value_info, *graph.output):
        for axis, dim in enumerate(value.type.tensor_type.shape.dim):
            dim.Clear()
            for size in fresh.get(value.name, ())[axis : axis + 1]:
                if isinstance(size, int) or size in free - {"?"}:
                    setattr(dim, "dim_value" if isinstance(size, int) else "dim_param", size)
    return True


def _is_stale(annotated: Shape, fresh: Shape, free: set[str]) -> bool:
    # Inference often loses a size that an exporter knew. But not every size of a map whose input is free.
    frozen = bool(free) and len(annotated) > 2 and all(isinstance(size, int) for size in annotated)
    return any(
        isinstance(old, int) and old != new and (isinstance(new, int) or new in free - {"?"} or frozen)
        for old, new in zip(annotated, fresh, strict=False)
    )


def _inferred(model: onnx.ModelProto) -> dict[str, Shape]:
    """From the inputs alone."""
    graph, small = (
        model.graph,
        {each.name for each in model.graph.initializer if math.prod(each.dims) <= LARGEST_SHAPE_VALUES},
    )
    weights = [
        onnx.helper.make_tensor_value_info(each.name, each.data_type, each.dims) for each in graph.initializer
    ]
    declared = {each.name: each for each in (*graph.input, *weights) if each.name not in small}
    bare = onnx.GraphProto(
        node=graph.node,
        input=declared.values(),
        initializer=[each for each in graph.initializer if each.name in small],
    )
    skeleton = onnx.ModelProto(
        ir_version=max(4, model.ir_version),
        opset_import=model.opset_import,
        functions=model.functions,
        graph=bare,
    )
    try:
        return {
            each.name: each.shape
            for each in describe(onnx.shape_inference.infer_shapes(skeleton, data_prop=True).graph.value_info)
        }
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
        return {}  # ONNX Runtime will say what is wrong with it
