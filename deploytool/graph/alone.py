"""An export's suppression as a model of its own, which takes candidates that are already ranked."""

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from deploytool.graph.builder import Builder, Value
from deploytool.graph.select import Candidates, HeadFacts
from deploytool.graph.surgery import empty_model, export_like
from deploytool.graph.targets.onnxruntime import lower_candidates
from deploytool.spec.head import Head
from deploytool.spec.suppression import Suppression

OPSET = 17


def suppression_alone(head: Head, spec: Suppression) -> onnx.ModelProto:
    """From one image's `boxes`, `scores`, `classes` and any `angles`, to packed detections."""
    empty = empty_model([], OPSET)
    graph = gs.import_onnx(empty)
    builder, oriented = Builder(graph), "angles" in head.extras

    def given(name: str, dtype: type[np.generic], *width: int) -> Value:
        graph.inputs.append(gs.Variable(name, np.dtype(dtype), [1, "candidates", *width]))
        return Value(builder, graph.inputs[-1], np.dtype(dtype))

    ranked = Candidates(
        given("boxes", np.float32, 4),
        given("scores", np.float32),
        given("classes", np.int64),
        rows=None,
        extras=given("angles", np.float32, 1) if oriented else None,
        oriented=oriented,
    )
    for result in lower_candidates(ranked, HeadFacts(head), spec):
        result.tensor.dtype = result.dtype
        graph.outputs.append(result.tensor)
    return export_like(empty, graph)
