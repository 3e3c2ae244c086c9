"""Cutting a graph between its head and its NMS, and the models on either side of the cut."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from numpy.typing import NDArray

from deploytool.graph.audit import is_nms
from deploytool.graph.builder import DOMAIN, Builder, Value
from deploytool.graph.flow import Flow, own_name
from deploytool.graph.geometry import to_cxcywh
from deploytool.graph.order import in_order
from deploytool.graph.slicing import declared, sliced
from deploytool.graph.surgery import export_like
from deploytool.spec.head import BOX_CHANNELS, Head

SELECTS = {"NonZero", "Compress", "TopK", "ArgMax"}
USUAL_OUTPUT = "output0"
PLANTED = f"{DOMAIN}/planted/"


@dataclass(frozen=True)
class Part:
    """A tensor that holds some channels of every anchor."""

    name: str
    shape: tuple[int, ...]  # on the probe: [B,channels,N] or [B,N,channels], or boxes as [B,N,1,4]
    dtype: np.dtype[Any]
    channels_last: bool

    @property
    def channels(self) -> int:
        return self.shape[-1 if self.channels_last else 1]

    @property
    def anchors(self) -> int:
        return self.shape[1 if self.channels_last else -1]


@dataclass(frozen=True)
class Cut:
    """One reading of what goes into an NMS: a whole head, or boxes and then scores."""

    parts: tuple[Part, ...]
    head: Head  # the one that is given back
    corners: bool = False
    logits: bool = False

    @property
    def is_head(self) -> bool:
        """Whether the tensor can be given back as it is."""
        same_layout = self.parts[0].channels_last == (self.head.layout == "channels-last")
        return len(self.parts) == 1 and same_layout and not self.corners

    def __str__(self) -> str:
        changes = [
            *(["corners turned into centres and sizes"] if self.corners else []),
            *(["logits turned into probabilities"] if self.logits else []),
        ]
        return ", ".join([" and ".join(f"'{part.name}'" for part in self.parts), *changes])


def dense_tensors(flow: Flow) -> dict[str, str]:
    """The float tensors after the network from which nothing has been selected yet, by the model's names."""
    tail = set(flow.after_the_network(flow.outputs.values()))
    selections = {step for step in tail if step.op in SELECTS or is_nms(step)}
    dense = tail - selections - set(flow.downstream(name for step in selections for name in step.outputs))
    return {
        own_name(name): name
        for step in flow.steps
        if step in dense and not step.inside and step.op != "Constant"
        for name in step.outputs
        if flow.dtype(name).startswith("float") and len(flow.shape(name)) in (0, 3, 4)
    }


def up_to(source: onnx.ModelProto, names: Sequence[str]) -> onnx.ModelProto:
    """The model with these tensors as its outputs."""
    graph = gs.import_onnx(source)
    tensors = graph.tensors()
    graph.outputs = [tensors[name] for name in names if name in tensors]
    return export_like(source, graph)


def with_head(source: onnx.ModelProto, cut: Cut) -> onnx.ModelProto:
    """The model with `cut.head` as its only output."""
    graph = gs.import_onnx(source)
    tensors = graph.tensors()
    output = tensors[cut.parts[0].name] if cut.is_head else _converted(graph, tensors, cut)
    graph.outputs = [output]
    image = graph.inputs[0].shape or ["batch", "size"]
    fixed = all(isinstance(size, int) and size > 0 for size in image[1:])
    output.shape = [image[0], cut.parts[0].anchors if fixed else "anchors"]
    output.shape.insert(cut.head.channel_axis, cut.head.channels)
    model = export_like(source, graph)
    if not output.name.isidentifier() and USUAL_OUTPUT not in graph.tensors():
        output.name = USUAL_OUTPUT
        return export_like(source, graph)
    return model


def planted(
    source: onnx.ModelProto, values: Mapping[str, NDArray[Any]], most_boxes: int, also: Sequence[str] = ()
) -> onnx.ModelProto:
    """The model with inputs for these values in place of the tensors, each named `PLANTED` and its name.

    The tensors in `also` are more outputs.
    An NMS stops at `most_boxes` of a class. With no score threshold, it could go on to keep every anchor.
    """
    # A proof plants many scenes, so the network is left behind before the graph is rewritten.
    starts = [declared(name, array.dtype) for name, array in values.items()]
    graph = gs.import_onnx(sliced(source, source.graph.output, starts))
    tensors, builder = graph.tensors(), Builder(graph)
    graph.inputs = [tensor for tensor in graph.inputs if tensor.name not in values]
    for name, array in values.items():
        graph.inputs.append(gs.Variable(PLANTED + name, array.dtype, array.shape))
        graph.nodes.append(gs.Node("Identity", inputs=[graph.inputs[-1]], outputs=[tensors[name]]))
    for node in [node for node in graph.nodes if node.op == "NonMaxSuppression"]:
        # ONNX Runtime has this operator only in float32.
        node.inputs = [
            Value(builder, each, np.dtype(np.float16)).cast(np.float32).tensor
            if each.dtype == np.float16
            else each
            for each in node.inputs
        ]
        if len(node.inputs) > 2 and node.inputs[2].name:
            limit = Value(builder, node.inputs[2], np.dtype(np.int64))
            node.inputs[2] = limit.where(limit < most_boxes, most_boxes).tensor
    for tensor in (tensors[name] for name in also if tensors[name] not in graph.outputs):
        tensor.dtype = np.dtype(np.float32) if tensor.dtype is None else tensor.dtype
        graph.outputs.append(tensor)
    return in_order(export_like(source, graph))


def _converted(graph: gs.Graph, tensors: Mapping[str, gs.Tensor], cut: Cut) -> gs.Tensor:
    builder, first_new = Builder(graph), len(graph.nodes)
    parts = [_channels_first(Value(builder, tensors[part.name], part.dtype), part) for part in cut.parts]
    if len(parts) == 1:
        parts = builder.split(parts[0], [BOX_CHANNELS, cut.head.channels - BOX_CHANNELS], axis=1)
    boxes, scores = parts
    if cut.corners:
        boxes = to_cxcywh(boxes, axis=1)
    head = builder.concat([boxes, scores.apply("Sigmoid") if cut.logits else scores], axis=1)
    head = head if cut.head.channel_axis == 1 else head.transpose(0, 2, 1)
    # These nodes now belong to the network. Under our own prefix they would come off with our NMS.
    for node in graph.nodes[first_new:]:
        node.name = node.name.replace(f"{DOMAIN}/", "raw_head/")
    head.tensor.dtype = head.dtype
    return head.tensor


def _channels_first(value: Value, part: Part) -> Value:
    value = value.cast(np.float32)
    if len(part.shape) > 3:
        value = value.reshape([0, -1, part.channels])
    return value.transpose(0, 2, 1) if part.channels_last else value
