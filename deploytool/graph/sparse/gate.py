"""Choosing the cells that may hold a candidate, from the least of the head that shows it."""

import math
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import onnx_graphsurgeon as gs

from deploytool.graph.builder import Builder, Value
from deploytool.graph.sparse.labels import Labels
from deploytool.graph.sparse.observed import Observed, UnprovenError, producer
from deploytool.graph.sparse.tracing import Tracer
from deploytool.spec.head import Head
from deploytool.spec.suppression import Suppression


@dataclass(frozen=True)
class Gate:
    """Channels of a map. A cell can hold a candidate only if one of them is high enough."""

    tensor: gs.Tensor
    channels: list[int]
    logits: bool
    conv: gs.Node | None  # that makes the map, where it pays to run it for those channels alone

    @property
    def source(self) -> gs.Tensor:
        return self.conv.inputs[0] if self.conv else self.tensor


def gates_of(tracer: Tracer, level: int, columns: Labels, head: Head) -> list[Gate]:
    """`columns` are those of the level's anchors in one cell."""
    if "classes" not in head.roles or head.scores == "softmax":
        raise UnprovenError("no one channel bounds its scores")
    scoring = columns.reshape(-1, head.channels)[:, head.span("objectness" if head.objectness else "classes")]
    if head.background is not None and not head.objectness:
        scoring = np.delete(scoring, head.background, axis=1)
    found = defaultdict(list)
    for column in scoring.ravel().tolist():
        block, logits = tracer.owner(column), head.scores == "sigmoid"
        if block.operands and block.tensor.inputs[0].op == "Sigmoid" and not logits:
            assert isinstance(block.operands[0], dict)
            column, logits = int(block.operands[0][level][column - block.first]), True
            block = tracer.owner(column)
        if block.operands:
            raise UnprovenError(
                f"its scores pass through {block.tensor.inputs[0].op}, and not just a sigmoid"
            )
        found[block, logits].append(column - block.first)
    return [
        Gate(
            block.tensor,
            sorted({*channels}),
            logits,
            _narrowable(block.tensor, tracer.observed) if 2 * len({*channels}) <= block.width else None,
        )
        for (block, logits), channels in found.items()
    ]


def chosen_cells(
    gates: list[Gate], head: Head, spec: Suppression, observed: Observed, builder: Builder
) -> Value:
    """A mask [B,1,H,W]."""
    # The margin covers rounding, and NaN passes.
    least = (spec.conf * 0.99) ** (1 / head.powers[0]) - 1e-6
    hopeless = []
    for gate in gates:
        values = _channels(gate, observed, builder)
        best = values.max(1)
        if spec.multi_label and not head.objectness:
            best = best + values.sum(1) * 0  # a maximum may lose the other classes of a cell to its one NaN
        limit = -np.inf if least <= 0 else math.log(least / (1 - least)) if gate.logits else least
        # Against 0, so that no reader of the graph takes it for the score threshold.
        hopeless.append(best - limit < 0)
    for other in hopeless[1:]:
        hopeless[0] = hopeless[0] & other
    # One cell is always chosen, because runtimes disagree about empty tensors.
    height, width = observed.shape(gates[0].tensor)[2:]
    corner = builder.constant(np.arange(height)[:, None] == 0, np.bool_) & builder.constant(
        np.arange(width) == 0, np.bool_
    )
    return ~hopeless[0] | corner


def _narrowable(tensor: gs.Tensor, observed: Observed) -> gs.Node | None:
    node = producer(tensor)
    plain = node and node.op == "Conv" and node.attrs.get("group", 1) == 1
    return node if node and plain and not any(map(observed.varies, node.inputs[1:])) else None


def _channels(gate: Gate, observed: Observed, builder: Builder) -> Value:
    source = Value(builder, gate.source, np.dtype(np.float32))
    if gate.conv:
        weights = (observed.value(each)[gate.channels] for each in gate.conv.inputs[1:] if each.name)
        return source.apply(
            "Conv", *(builder.constant(each, np.float32) for each in weights), **gate.conv.attrs
        )
    return (
        source if len(gate.channels) == observed.shape(gate.tensor)[1] else source.pick(gate.channels, axis=1)
    )
