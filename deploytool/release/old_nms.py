"""Trying an NMS that is already in a graph on scenes of known boxes.

A trained model finds nothing in a probe, so the scenes are planted at the cut, in place of the network.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from deploytool.boxes.decode import decode_batch
from deploytool.boxes.detections import Detections
from deploytool.boxes.geometry import Floats, Indices, Mask, to_cxcywh
from deploytool.boxes.outputs import Outputs
from deploytool.compare.closeness import close_boxes
from deploytool.graph.cut import PLANTED, Cut, planted, with_head
from deploytool.graph.flow import Step, own_name
from deploytool.heads.probe import InputShape
from deploytool.runtimes.ort import OnnxModel
from deploytool.spec.head import BOX_CHANNELS
from deploytool.spec.tolerances import TOLERANCES, Tolerances

FEWEST_BOXES, MOST_BOXES = 6, 100  # between these, a scene has one box of every class
MOST_KEPT = 2 * MOST_BOXES  # of a class, which leaves room for boxes that are not the scene's to show
MARGIN = 0.002  # a few steps of a score in fp16
BACKGROUND = 1e-6  # a score whose logit is finite


@dataclass(frozen=True)
class OldNms:
    label: str
    proto: onnx.ModelProto
    shape: InputShape
    limits: tuple[float, ...]  # in rising order, every number that could be its score threshold
    min_area: float
    cap: int | None  # on the boxes of an image
    other_caps: Mapping[str, int]  # `max_per_class` and `max_candidates`, where it has them
    takes_centres: bool  # it may then also return its boxes as centres and sizes
    bare: Step | None  # a NonMaxSuppression whose indices are an output, for the consumer to look up

    def explained_boxes(self, cut: Cut) -> int:
        """How many boxes it makes of a scene, if they are those in the head behind the cut. Otherwise 0."""
        if cut.corners and self.takes_centres:
            return 0
        count = min(
            max(FEWEST_BOXES, cut.head.classes),
            MOST_BOXES,
            self.cap or MOST_BOXES,
            self.other_caps.get("max_candidates", MOST_BOXES),
            max(self.other_caps.get("max_per_class", MOST_BOXES), cut.head.classes),
            cut.parts[0].anchors,
        )
        scene = self._scene(np.arange(count), np.linspace(0, cut.head.classes - 1, count).astype(np.intp))
        values = _laid_out(scene, np.arange(count), cut)
        up_to_the_head = with_head(planted(self.proto, values, MOST_KEPT, also=list(values)), cut)
        (raw,) = self._run(up_to_the_head, values).values()
        anchors = decode_batch(raw, cut.head)[0]
        scores = anchors.scores[:count]
        in_head = Detections(anchors.boxes_xyxy[:count], scores.max(1), scores.argmax(1))
        del raw, anchors, scores  # the next run needs the room
        return count if self._kept(in_head, values, cut).all() else 0

    def score_threshold(self, cut: Cut) -> float | None:
        """The limit just above which a box is kept, and just below which it is dropped."""
        pair = np.arange(2)
        for limit in self.limits:
            margin = min(MARGIN, limit / 10, (1 - limit) / 2)
            scores = np.array([limit + margin, limit - margin], np.float32)
            scene = replace(self._scene(pair, np.zeros_like(pair)), scores=scores)
            if self._kept(scene, _laid_out(scene, pair, cut), cut).tolist() == [True, False]:
                return limit
        return None

    def habits(self, cut: Cut) -> dict[str, bool]:
        """Whether classes compete, and whether an anchor offers several. Graphs say so in many ways."""
        if cut.head.classes == 1 or self.cap == 1:
            return {}
        twins = self._scene(np.array([0, 0]), np.array([0, 1]))
        on_two_anchors, on_one = (
            self._kept(twins, _laid_out(twins, np.array(anchors), cut), cut).all()
            for anchors in ([0, 1], [0, 0])
        )
        return {"agnostic": not on_two_anchors, "multi_label": bool(on_one)}

    def _scene(self, places: Indices, classes: Indices) -> Detections:
        """Boxes in the cells of a grid over the image, by falling score."""
        across = max(3, math.ceil(math.sqrt(len(places))))
        cell = np.maximum(
            np.divide(self.shape.size or (0, 0), across)[::-1], max(8, 2 * math.sqrt(self.min_area))
        )
        cells = np.tile(np.stack([places % across, places // across], 1), 2)
        boxes = (cells + np.array([0.15, 0.1, 0.85, 0.7])) * np.tile(cell, 2)
        conf = max(self.limits, default=0.5)
        scores = conf + (1 - conf) * np.linspace(0.8, 0.3, len(places))
        return Detections(boxes.astype(np.float32), scores.astype(np.float32), classes)

    def _kept(self, scene: Detections, values: Outputs, cut: Cut) -> Mask:
        looked_up = (
            [own_name(name) for name in (*self.bare.inputs[:2], *self.bare.outputs)] if self.bare else []
        )
        outputs = self._run(planted(self.proto, values, MOST_KEPT, looked_up[:2]), values)
        table = _looked_up(*(outputs[name] for name in looked_up)) if self.bare else _first_image(outputs)
        tolerances = TOLERANCES["fp32" if cut.parts[0].dtype == np.float32 else "fp16"]
        codings = [scene.boxes_xyxy, *([to_cxcywh(scene.boxes_xyxy)] if self.takes_centres else [])]
        found = (_rows_of(table, scene, boxes, cut.head.classes, tolerances) for boxes in codings)
        return max(found, key=np.count_nonzero)

    def _run(self, model: onnx.ModelProto, values: Outputs) -> Outputs:
        runnable = OnnxModel(self.label, model, allow_emulated=True).within_supported_opset()
        runnable.pin({PLANTED + name: array for name, array in values.items()})
        return runnable.run(np.zeros(self.shape.dims, np.float32))


def _laid_out(scene: Detections, anchors: Indices, cut: Cut) -> dict[str, NDArray[Any]]:
    """The tensors at the cut, with the scene in every image."""
    head = cut.head
    rows = np.zeros((cut.parts[0].anchors, head.channels), np.float32)
    boxes = scene.boxes_xyxy if cut.corners else to_cxcywh(scene.boxes_xyxy)
    # Copies of one box suppress each other at once. Empty ones would keep an NMS with no threshold busy.
    rows[:, :BOX_CHANNELS] = boxes[0]
    rows[anchors, :BOX_CHANNELS] = boxes
    objectness = np.sqrt(scene.scores.max()) if head.objectness else 1
    first_class = head.span("classes").start
    rows[anchors, BOX_CHANNELS:first_class] = objectness
    rows[anchors, first_class + scene.classes] = scene.scores / objectness
    return tensors_at(cut, rows)


def tensors_at(cut: Cut, rows: Floats) -> dict[str, NDArray[Any]]:
    """Returns the tensors at the cut for rows of a box, as the cut has it, and probabilities."""
    if cut.logits:
        scores = np.maximum(rows[:, BOX_CHANNELS:], BACKGROUND)
        rows = np.hstack([rows[:, :BOX_CHANNELS], np.log(scores / (1 - scores))])
    columns = np.split(rows, [BOX_CHANNELS], axis=1) if len(cut.parts) > 1 else [rows]
    return {
        part.name: np.ascontiguousarray(
            np.broadcast_to((each if part.channels_last else each.T).reshape(part.shape[1:]), part.shape),
            part.dtype,
        )
        for part, each in zip(cut.parts, columns, strict=True)
    }


def _first_image(outputs: Outputs) -> Floats:
    """A row per box, with the columns of all outputs side by side."""
    batched = any(tensor.ndim == 3 for tensor in outputs.values())
    lists = [
        tensor[0] if batched and tensor.ndim > 1 else tensor for tensor in outputs.values() if tensor.ndim
    ]
    rows = max((len(each) for each in lists if each.ndim == 2), default=0)
    columns = [each.reshape(rows, -1) for each in lists if rows and len(each) == rows]
    return np.concatenate(columns, axis=1, dtype=np.float32) if columns else np.empty((0, 0), np.float32)


def _looked_up(boxes: NDArray[Any], scores: NDArray[Any], selected: Indices) -> Floats:
    image, kind, anchor = selected.T
    return np.column_stack([boxes[image, anchor], scores[image, kind, anchor], kind]).astype(np.float32)


def _rows_of(table: Floats, scene: Detections, boxes: Floats, classes: int, tolerances: Tolerances) -> Mask:
    """Which of the scene's boxes the table holds. None, unless each of its scored rows is one of them.

    Exporters put their columns in any order, so every order is tried.
    """
    for column in table.T:
        rows, scores = (each[column > scene.scores.min() / 100] for each in (table, column))
        if not len(rows):
            continue
        same_score = np.abs(scores[:, None] - scene.scores) <= tolerances.score
        labels = [each[:, None] == scene.classes for each in rows.T] if classes > 1 else [same_score]
        for start in range(table.shape[1] - BOX_CHANNELS + 1):
            same_box = close_boxes(boxes, rows[:, None, start : start + BOX_CHANNELS], tolerances)
            for same in (same_score & same_box & label for label in labels):
                if same.any(1).all():
                    return np.asarray(same.any(0))
    return np.zeros(len(scene), np.bool_)
