"""Other exporters' post-processing, written in ONNX's text form after a head."""

import numpy as np
import onnx
import torch

# Constants that any tail may use. i4 is the list [4], and s0 the scalar 0.
CONSTANTS = {
    **{f"i{value}": np.array([value]) for value in (0, 1, 2, 3, 4, 5, 7, 50, 99, 5000)},
    **{f"s{value}": np.array(value) for value in (0, 1, 2, 3)},
    "i02": np.array([0, 2]),
    "i01": np.array([0, 1]),
    "all": np.array([2**63 - 1]),
    "half": np.float32(0.5),
    "conf": np.float32(0.3),
    "iou": np.float32(0.6),
}

# From `head`, to `centred` and `corners` [B,N,4], and `scores` [B,N,C].
BOXES = """centred = Slice(rows, i0, i4, i2)  centre = Slice(rows, i0, i2, i2)  size = Slice(rows, i2, i4, i2)
    reach = Mul(size, half)  low = Sub(centre, reach)  high = Add(centre, reach)
    corners = Concat <axis = 2> (low, high)"""
V8 = f"rows = Transpose <perm = [0, 2, 1]> (head)  {BOXES}  scores = Slice(rows, i4, all, i2)"
V5 = f"""rows = Identity(head)  {BOXES}
    objectness = Slice(rows, i4, i5, i2)  kinds = Slice(rows, i5, all, i2)  scores = Mul(kinds, objectness)"""

PLUGIN_OUTPUTS = "int32[B,1] count, float[B,50,4] found, float[B,50] marks, int32[B,50] labels"


def corners(head):
    """A YOLOv8 head as Ultralytics' network gives it to its own NMS."""
    return torch.cat([head[:, :2] - head[:, 2:4] / 2, head[:, :2] + head[:, 2:4] / 2, head[:, 4:]], 1)


def efficient_nms(boxes="corners", scores="scores", **changes):
    attributes = {
        "score_threshold": 0.3,
        "iou_threshold": 0.6,
        "max_output_boxes": 50,
        "background_class": -1,
        "score_activation": 0,
        "box_coding": 0,
        "class_agnostic": 0,
    } | changes
    listed = ", ".join(f"{name} = {value}" for name, value in attributes.items() if value is not None)
    return f"count, found, marks, labels = EfficientNMS_TRT <{listed}> ({boxes}, {scores})"


def per_class(boxes="corners", limits=", i50, iou, conf", centres=0):
    """Gives the indices `kept` [M,3]."""
    return f"""by_class = Transpose <perm = [0, 2, 1]> (scores)
        kept = NonMaxSuppression <center_point_box = {centres}> ({boxes}, by_class{limits})"""


def best_class(offset="offset", limits=", i50, iou, conf"):
    """As YOLOv7 does for ONNX Runtime. Gives `table` [M,7]: image, box, class and score."""
    return f"""best = ReduceMax <axes = [2]> (scores)  kind = ArgMax <axis = 2> (scores)
        label = Cast <to = 1> (kind)  shift = Mul(label, {offset})  apart = Add(corners, shift)
        row = Transpose <perm = [0, 2, 1]> (best)  kept = NonMaxSuppression(apart, row{limits})
        places = Gather <axis = 1> (kept, i02)  whose = Gather <axis = 1> (kept, i0)
        image = Cast <to = 1> (whose)  columns = Concat <axis = 2> (corners, label, best)
        picked = GatherND(columns, places)  table = Concat <axis = 1> (image, picked)"""


def graph_of(inputs, outputs, text, **constants):
    header = '<ir_version: 8, opset_import: ["": 17]>'
    model = onnx.parser.parse_model(f"{header} g ({inputs}) => ({outputs}) {{ {text} }}")
    used = {name for node in model.graph.node for name in node.input}
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.asarray(np.float32(value) if type(value) is float else value), name)
        for name, value in (CONSTANTS | constants).items()
        if name in used
    )
    return model


def with_tail(outputs, text, **constants):
    """An edit that puts the text after a model's only output, which it calls `head`."""

    def edit(model):
        graph, tail = model.graph, graph_of("", outputs, text, **constants).graph
        for node in graph.node:
            node.output[:] = ["head" if name == graph.output[0].name else name for name in node.output]
        graph.node.extend(tail.node)
        graph.initializer.extend(tail.initializer)
        del graph.output[:]
        graph.output.extend(tail.output)

    return edit
