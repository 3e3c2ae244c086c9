"""Raw heads for the suppression tests, and both ways to post-process them."""

from functools import lru_cache
from typing import get_args

import numpy as np
import onnxruntime
from hypothesis import strategies as st

from deploytool.boxes.decode import decode_batch
from deploytool.boxes.suppress import postprocess
from deploytool.graph.emulate import emulated
from deploytool.graph.select import HeadFacts
from deploytool.graph.splice import postprocessing_alone
from deploytool.heads.families import DECODINGS, YOLOV8
from deploytool.spec.suppression import Method, Suppression
from tests.kernel import around_the_kernel

# Few distinct values, all exact in float32, so that ties and values on a threshold are common.
SCORES = np.array([0, 0, 0, 0.125, 0.25, 0.25, 0.5, 0.5, 0.75, 1], np.float32)
BROKEN = np.array([np.nan, np.inf, -np.inf], np.float32)


METHODS = get_args(Method)


@st.composite
def specs(draw, methods=METHODS, plain=False):
    """Any combination of settings. `plain` keeps to those that outside implementations have."""
    choices = {
        "nms": methods,
        "conf": [0.25, 0, 0.5, 0.05],
        "iou": [0.5, 0, 0.25, 0.75],
        "max_det": [300, 1, 4],
        "max_candidates": [None, 5],
        "agnostic": [False, True],
        "multi_label": [False, True],
        "sigma": [0.5, 0.1],
    }
    rare = {
        "class_group": [(), ((0, 2),)],
        "diou_beta": [1, 0.5],
        "small_box": [None, 12],
        "pixel_offset": [False, True],
        "min_area": [0, 64],
        "merge_iou": [None, 0.125, 0.5],
        "merge_ratio": [1.5, 1, 4],
    }
    values = {
        name: draw(st.sampled_from(each)) for name, each in (choices if plain else choices | rare).items()
    }
    return Suppression(
        **values, small_box_iou=values.get("small_box") and draw(st.sampled_from([0.125, 0.875]))
    )


def head_of(family=YOLOV8, classes=3):
    return family.with_classes(classes)


def lay_out(head, boxes_cxcywh, scores, objectness=None):
    """[B,N,4] and [B,N,C] as the head's tensor."""
    scores = np.asarray(scores, np.float32)
    if objectness is None:
        objectness = np.ones((*scores.shape[:2], 1))
    columns = [boxes_cxcywh, objectness, scores] if head.objectness else [boxes_cxcywh, scores]
    rows = np.concatenate(columns, 2, dtype=np.float32)
    return np.ascontiguousarray(np.moveaxis(rows, 2, head.channel_axis))


def single(*rows, classes=3):
    """One image's YOLOv8 head from (x1, y1, x2, y2, score, class) rows."""
    table = np.array(rows, np.float32).reshape(-1, 6)
    scores = np.eye(classes, dtype=np.float32)[table[:, 5].astype(int)] * table[:, 4:5]
    boxes = np.hstack([(table[:, :2] + table[:, 2:4]) / 2, table[:, 2:4] - table[:, :2]])
    return lay_out(head_of(classes=classes), boxes[None], scores[None])


@st.composite
def raw_heads(draw, broken=True):
    """A head and a batch for it. Images may be empty, and values coarse, fine or broken."""
    head = head_of(draw(st.sampled_from(DECODINGS)), classes=draw(st.sampled_from([1, 3])))
    batch, anchors = draw(st.integers(1, 3)), draw(st.sampled_from([1, 2, 7, 30, 90]))
    rng = np.random.default_rng(draw(st.integers(0, 2**32 - 1)))
    shape = (batch, anchors)
    if draw(st.booleans()):
        boxes = np.concatenate([rng.integers(0, 4, (*shape, 2)) * 2, rng.integers(0, 5, (*shape, 2)) * 4], 2)
        scores, objectness = rng.choice(SCORES, (*shape, head.classes)), rng.choice([0.5, 1, 1], (*shape, 1))
    else:
        boxes = np.concatenate([rng.uniform(600, 640, (*shape, 2)), rng.uniform(2, 60, (*shape, 2))], 2)
        scores, objectness = rng.random((*shape, head.classes)) ** 2, rng.random((*shape, 1)) ** 0.3
    scores = scores * (rng.random((batch, 1, 1)) > 0.2)
    if broken and draw(st.booleans()):
        boxes = boxes * np.where(rng.random(boxes.shape) < 0.03, -1, 1)
        boxes, scores, objectness = (
            np.where(rng.random(part.shape) < 0.03, rng.choice(BROKEN, part.shape), part)
            for part in (boxes, scores, objectness)
        )
    return head, lay_out(head, boxes, scores, objectness)


def by_reference(raw, head, spec):
    return [postprocess(anchors, spec) for anchors in decode_batch(raw, head)]


@lru_cache(maxsize=32)
def lowered(head, anchors, spec, target, opset):
    """The target "kernel" is `plugin`, with the kernel run for real."""
    model = postprocessing_alone(
        HeadFacts(head, anchors), "plugin" if target == "kernel" else target, spec, opset
    ).model
    if target == "kernel" and spec.nms != "none":
        return around_the_kernel(model.SerializeToString())
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    content = (emulated(model) if target == "efficientnms" else model).SerializeToString()
    session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
    return lambda raw: session.run(None, {"head": raw})


def by_graph(raw, head, spec, target="onnxruntime", opset=17, fixed=False):
    return lowered(head, raw.shape[3 - head.channel_axis] if fixed else None, spec, target, opset)(raw)
