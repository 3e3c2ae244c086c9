"""Turning a convolution whose activated output is split by channel into one convolution per part.

ONNX Runtime keeps maps in a blocked layout that `Split` does not take, so each split costs a copy out of
it, and one back for everything that is then joined. YOLOv8's and YOLO11's blocks all start with one.
"""

from collections.abc import Iterator

import numpy as np
import onnx_graphsurgeon as gs

from deploytool.graph.sparse.observed import Observed, producer

BLOCK = 16  # channels. A part of another width leaves the layout anyway
ACTIVATIONS = {"HardSigmoid", "HardSwish", "LeakyRelu", "Mul", "Relu", "Sigmoid"}


def split_convolutions(graph: gs.Graph, observed: Observed) -> int:
    """Gives how many there were. Each channel is still the same sum of the same products."""
    replaced: dict[int, list[gs.Node]] = {}
    for split in (node for node in graph.nodes if node.op == "Split" and node.attrs.get("axis") == 1):
        if (chain := _back_to_a_convolution(split, graph, observed)) and observed.varies(split.outputs[0]):
            widths = [observed.shape(each)[1] for each in split.outputs]
            if not any(width % BLOCK for width in widths):
                replaced[id(split)] = list(_per_part(chain, split, widths, observed))
    graph.nodes = [each for node in graph.nodes for each in replaced.get(id(node), [node])]
    return len(replaced)


def _back_to_a_convolution(split: gs.Node, graph: gs.Graph, observed: Observed) -> list[gs.Node] | None:
    """It and its activation, in order, if nothing but the split uses them."""
    found: dict[int, gs.Node] = {}
    pending = [split.inputs[0]]
    while pending:
        node = producer(pending.pop())
        if node is None or node.op not in {"Conv", *ACTIVATIONS}:
            return None
        found[id(node)] = node
        pending += [] if node.op == "Conv" else node.inputs
    chain = [node for node in graph.nodes if id(node) in found]
    users = {id(user) for node in chain for user in node.outputs[0].outputs}
    private = users <= {*found, id(split)} and not any(node.outputs[0] in graph.outputs for node in chain)
    conv, *others = (node for node in chain if node.op == "Conv")
    plain = conv.attrs.get("group", 1) == 1 and not any(map(observed.varies, conv.inputs[1:]))
    return chain if private and plain and not others else None


def _per_part(
    chain: list[gs.Node], split: gs.Node, widths: list[int], observed: Observed
) -> Iterator[gs.Node]:
    conv, results = chain[0], list(split.outputs)
    split.outputs = []
    for part, (end, width, result) in enumerate(zip(np.cumsum(widths), widths, results, strict=True)):
        suffix = f"{result.name}/part"
        copies = {
            each.name: gs.Constant(f"{suffix}/{each.name}", np.array(observed.value(each)[end - width : end]))
            for each in conv.inputs[1:]
            if each.name
        }
        for node in chain:
            output = node.outputs[0]
            copies[output.name] = result if node is chain[-1] else gs.Variable(f"{suffix}/{output.name}")
            inputs = [copies.get(each.name, each) for each in node.inputs]
            yield gs.Node(
                node.op,
                f"{node.name or output.name}/part{part}",
                dict(node.attrs),
                inputs,
                [copies[output.name]],
            )
