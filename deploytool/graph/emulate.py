"""`EfficientNMS_TRT` as standard operators, with the semantics of NVIDIA's source, quirks included."""

import math
from collections.abc import Callable, Mapping
from copy import deepcopy
from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from deploytool.errors import InputError
from deploytool.graph.builder import LOWEST_OPSET, Builder, Value
from deploytool.graph.opset import opset_of, with_opset
from deploytool.graph.pack import pack
from deploytool.graph.select import Candidates
from deploytool.graph.standard_nms import keep_selected, row_per_group
from deploytool.graph.surgery import export_like
from deploytool.graph.targets.efficientnms import DOMAIN, OPERATOR
from deploytool.spec.suppression import MOST_BOXES

MOST_PAIRS = 5000  # of (anchor, class) per image; 2000 on the Jetson Nano, TX1 and TX2
DENSE_BELOW = 0.007  # under this score threshold, rejected rows stay in the list
REJECTED = -32768.0
VALID: dict[str, Callable[[Any], bool]] = {
    "score_threshold": lambda value: isinstance(value, float) and 0 <= value < math.inf,
    "iou_threshold": lambda value: isinstance(value, float) and value > 0,
    "max_output_boxes": lambda value: isinstance(value, int) and 0 < value <= MOST_BOXES,
    "background_class": lambda value: isinstance(value, int),
    "score_activation": lambda value: value in (0, 1),
    "box_coding": lambda value: value in (0, 1),
}


def needs_emulation(model: onnx.ModelProto) -> bool:
    return any(node.op_type == OPERATOR for node in model.graph.node)


def emulated(source: onnx.ModelProto) -> onnx.ModelProto:
    """A copy in which standard operators stand for each plugin node."""
    graph = gs.import_onnx(_with_known_types(source))
    builder = Builder(graph)
    for node in [node for node in graph.nodes if node.op == OPERATOR]:
        # Exporters write some of the attributes as lists of one value.
        attributes = {
            name: value[0] if isinstance(value, list) and len(value) == 1 else value
            for name, value in node.attrs.items()
        }
        _require_valid(node, attributes)
        kind = np.dtype(node.inputs[0].dtype or np.float32)
        inputs = [
            Value(builder, tensor, kind).apply("Cast", dtype=np.float32, to=1) for tensor in node.inputs
        ]
        outputs, node.outputs = list(node.outputs), []
        for output, result in zip(outputs, _efficient_nms(attributes, kind, *inputs), strict=True):
            result = (result.cast(kind) if result.dtype.kind == "f" else result).apply("Identity")
            result.tensor.inputs[0].outputs = [output]
            output.dtype, output.shape = result.dtype, None
    return export_like(source, graph.toposort())


def _with_known_types(source: onnx.ModelProto) -> onnx.ModelProto:
    """ONNX's tools pass over an unknown operator only in a domain of its own."""
    model = deepcopy(source)
    for node in model.graph.node:
        if node.op_type == OPERATOR:
            node.domain = DOMAIN
    if all(entry.domain != DOMAIN for entry in model.opset_import):
        model.opset_import.append(onnx.helper.make_opsetid(DOMAIN, 1))
    return onnx.shape_inference.infer_shapes(with_opset(model, max(opset_of(model), LOWEST_OPSET)))


def _require_valid(node: gs.Node, attributes: Mapping[str, Any]) -> None:
    faults = [
        f"{name} is {attributes.get(name, 'missing')!r:.40}"
        for name, valid in VALID.items()
        if not valid(attributes.get(name))
    ]
    if len(node.inputs) not in (2, 3) or len(node.outputs) != 4:
        faults.append(f"it has {len(node.inputs)} inputs and {len(node.outputs)} outputs")
    if faults:
        raise InputError(
            f"TensorRT would reject this {OPERATOR} node: {'; '.join(faults)}", hint="export the model again"
        )


def _efficient_nms(
    attributes: Mapping[str, Any],
    kind: np.dtype[Any],
    boxes: Value,
    scores: Value,
    anchors: Value | None = None,
) -> list[Value]:
    builder, most = boxes.builder, attributes["max_output_boxes"]
    scores = scores.reshape([0, 0, -1])
    classes = scores.size(2)
    ranked, pair, entered = _best_pairs(scores, attributes, kind)
    anchor, own_class = pair / classes, pair.apply("Mod", classes)

    # A box for each anchor, or for each class of each anchor.
    per_anchor = boxes.reshape([0, 0, -1, 4]).size(2)
    boxes = boxes.reshape([0, -1, 4]).take_rows(anchor * per_anchor + own_class.apply("Mod", per_anchor))
    if anchors is not None:
        anchors = anchors.expand(scores.size(0).pad([0, 2]).maximum(1)).take_rows(anchor)
    boxes = _corners(boxes, anchors, centred=attributes["box_coding"] == 1)

    # Places in the list stand in for the scores, which may be negative.
    places = builder.count_to(pair.size(1))
    weights = (MOST_PAIRS - places).cast(np.float32).where(entered)
    rows = weights.unsqueeze(1)
    if not attributes.get("class_agnostic"):
        rows = row_per_group(weights, own_class, classes.pad([1, 1]).maximum(1))
    below = min(1, float(np.nextafter(np.float32(attributes["iou_threshold"]), np.float32(0))))
    best = keep_selected(
        Candidates(boxes, weights, places.expand(pair.shape()), None), rows, most, below, 0
    ).best(most)

    count, boxes, weights, place = pack(best, most)
    place, valid = place.cast(np.int64), weights > 0
    scores = ranked.apply("Sigmoid") if attributes["score_activation"] else ranked
    return [
        count,
        boxes,
        scores.take(place, axis=1).where(valid),
        own_class.take(place, axis=1).where(valid).cast(np.int32),
    ]


def _best_pairs(
    scores: Value, attributes: Mapping[str, Any], kind: np.dtype[Any]
) -> tuple[Value, Value, Value]:
    """Falling scores, their indices among all (anchor, class) pairs, and whether each enters suppression."""
    threshold = np.float32(attributes["score_threshold"])
    dense = threshold < np.float32(DENSE_BELOW)
    if attributes["score_activation"]:
        with np.errstate(all="ignore"):
            threshold = np.maximum(np.log(threshold / (1 - threshold)), np.float32(REJECTED))
    foreground = ~scores.builder.count_to(scores.size(2)).equals(attributes["background_class"])
    passed = (scores >= float(threshold.astype(kind))) & foreground
    flat = scores.where(passed, REJECTED if dense else -np.inf).reshape([0, -1])
    ranked, pair = flat.top(flat.size(1).minimum(MOST_PAIRS))
    return ranked, pair, ranked > -np.inf


def _corners(boxes: Value, anchors: Value | None, centred: bool) -> Value:
    builder = boxes.builder
    first, second = builder.split(boxes, [2, 2], axis=2)
    if anchors is not None:
        anchor_first, anchor_second = builder.split(anchors, [2, 2], axis=2)
        if centred:
            first, second = first * anchor_second + anchor_first, anchor_second * second.apply("Exp")
        else:
            first, second = (
                first.minimum(second) + anchor_first.minimum(anchor_second),
                first.maximum(second) + anchor_first.maximum(anchor_second),
            )
    return builder.concat(
        [first - second * 0.5, first + second * 0.5] if centred else [first, second], axis=2
    )
