"""The ways to post-process a [1,84,8400] head that are timed."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
import onnxruntime

from benchmarks import ANCHORS, CLASSES
from deploytool.boxes.geometry import Floats
from deploytool.graph.select import HeadFacts
from deploytool.graph.splice import postprocessing_alone
from deploytool.heads.families import YOLOV8
from deploytool.spec.suppression import Suppression
from deploytool.spec.targets import Target

HEAD = YOLOV8.with_classes(CLASSES)
CLASS_SHIFT = 4096


@dataclass(frozen=True)
class Contender:
    name: str
    run: Callable[[Floats], int]  # gives the number of boxes
    takes_corners: bool = False


def session_for(model: bytes, threads: int) -> Callable[[Floats], Any]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or the idle one steals cores
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    name = session.get_inputs()[0].name
    return lambda head: session.run(None, {name: head})[0]


def spliced_part(spec: Suppression, target: Target) -> bytes:
    return postprocessing_alone(HeadFacts(HEAD, ANCHORS), target, spec, opset=17).model.SerializeToString()


def ours(spec: Suppression, threads: int) -> Contender:
    run = session_for(spliced_part(spec, "onnxruntime"), threads)
    return Contender(spec.nms, lambda head: int(run(head)[0, 0]))


def ultralytics(model: bytes, threads: int) -> Contender:
    run = session_for(model, threads)
    # With nms=True, its network emits corners.
    return Contender("Ultralytics nms=True", lambda head: int(np.count_nonzero(run(head)[0, :, 4])), True)


def opencv_hard(spec: Suppression) -> Contender:
    def run(head: Floats) -> int:
        kept = cv2.dnn.NMSBoxesBatched(*_select(head, spec), spec.conf, spec.iou)
        return len(kept[: spec.max_det])

    return Contender("cv2 NMSBoxesBatched", run)


def opencv_soft(spec: Suppression, call_per_class: bool) -> Contender:
    """`softNMSBoxes` knows no classes and takes whole pixels."""
    linear, gaussian = cv2.dnn.SOFT_NMSMETHOD_SOFTNMS_LINEAR, cv2.dnn.SOFT_NMSMETHOD_SOFTNMS_GAUSSIAN
    settings = (
        spec.conf,
        spec.iou,
        spec.max_det,
        spec.sigma,
        gaussian if spec.nms == "soft-gaussian" else linear,
    )

    def run(head: Floats) -> int:
        boxes, scores, classes = _select(head, spec)
        boxes = boxes.round().astype(np.int32)
        if not call_per_class:
            boxes[:, 0] += classes * CLASS_SHIFT
            return len(cv2.dnn.softNMSBoxes(boxes, scores, *settings)[1])
        masks = (classes == kind for kind in np.unique(classes))
        decayed = [cv2.dnn.softNMSBoxes(boxes[mask], scores[mask], *settings)[0] for mask in masks]
        return len(np.argsort(-np.concatenate([scores[:0], *decayed]))[: spec.max_det])

    return Contender(f"cv2 softNMSBoxes, {'a call per class' if call_per_class else 'one call'}", run)


def _select(head: Floats, spec: Suppression) -> tuple[Any, Any, Any]:
    """xywh boxes, scores and classes."""
    best = head[0, 4:].max(0)
    passed = np.flatnonzero(best > spec.conf)
    rows = head[0][:, passed].T
    return np.hstack([rows[:, :2] - rows[:, 2:4] / 2, rows[:, 2:4]]), best[passed], rows[:, 4:].argmax(1)
