"""The `efficientnms` target: TensorRT's `EfficientNMS_TRT` plugin, held to the specification."""

import numpy as np

from deploytool.graph.builder import Value
from deploytool.graph.pack import finish_ranked
from deploytool.graph.select import Candidates, HeadFacts, select_fixed
from deploytool.spec.suppression import Suppression

OPERATOR = "EfficientNMS_TRT"
DOMAIN = "trt.plugins"  # TensorRT takes any, and ONNX Runtime's TensorRT provider only this one


def lower(raw: Value, facts: HeadFacts, spec: Suppression) -> list[Value]:
    ranked, builder = select_fixed(raw, facts, spec), raw.builder
    # The plugin is multi-label, so each candidate shows it one class.
    own_class = ranked.classes.unsqueeze(2).equals(list(range(facts.head.classes)))
    rows = spec.most_boxes
    _, boxes, scores, classes = outputs = builder.node(
        OPERATOR,
        [ranked.boxes_xyxy, ranked.scores.unsqueeze(2).where(own_class)],
        [np.int32, np.float32, np.float32, np.int32],
        DOMAIN,
        score_threshold=_just_above(spec.conf),
        iou_threshold=_just_above(spec.iou),
        max_output_boxes=rows,
        background_class=-1,
        score_activation=0,
        box_coding=0,
        class_agnostic=int(spec.agnostic),  # if left out, the value of the last node that was parsed
        plugin_version="1",
    )
    # No tool can infer these for a plugin, and ONNX Runtime's TensorRT provider needs them.
    for output, shape in zip(outputs, [[1], [rows, 4], [rows], [rows]], strict=True):
        output.tensor.dtype, output.tensor.shape = output.dtype, [None, *shape]
    # Under a threshold of 0.007 the plugin fills its list with rejected rows, scored -32768, and counts them.
    return finish_ranked(Candidates(boxes, scores.apply("Relu"), classes, rows), spec)


def _just_above(threshold: float) -> float:
    """The plugin compares with >=. The result is never subnormal, which a GPU may read as 0."""
    return float(max(np.nextafter(np.float32(threshold), np.float32(2)), np.finfo(np.float32).tiny))
