"""Nodes in the order that ONNX requires. Its runtimes also take others, and fp16 converters write them."""

from collections.abc import Iterator
from copy import deepcopy

import onnx


def node_order(graph: onnx.GraphProto) -> list[int]:
    """Indices, with each node after those that it reads. A graph that is in order stays as it is."""
    nodes = list(graph.node)
    producers = {name: index for index, node in enumerate(nodes) for name in node.output if name}
    order, entered = [], set()
    pending = [(index, False) for index in reversed(range(len(nodes)))]
    while pending:
        index, ready = pending.pop()
        if ready:
            order.append(index)
        elif index not in entered:
            entered.add(index)
            pending.append((index, True))
            pending += [(producers[name], False) for name in names_read(nodes[index]) if name in producers]
    return order


def in_order(model: onnx.ModelProto) -> onnx.ModelProto:
    order = node_order(model.graph)
    if order == sorted(order):
        return model
    copy = deepcopy(model)
    del copy.graph.node[:]
    copy.graph.node.extend(model.graph.node[index] for index in order)
    return copy


def with_bodies(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """Yields the graph, and then the nested bodies of the nodes that it has by that time."""
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.type == onnx.AttributeProto.GRAPH:
                yield from with_bodies(attribute.g)


def names_read(node: onnx.NodeProto) -> Iterator[str]:
    """A body may read the tensors around it, unless it has its own of that name."""
    yield from node.input
    for body in (each.g for each in node.attribute if each.type == onnx.AttributeProto.GRAPH):
        own = {each.name for each in body.input} | {each.name for each in body.initializer}
        own.update(name for inner in body.node for name in inner.output)
        yield from (name for inner in body.node for name in names_read(inner) if name not in own)
