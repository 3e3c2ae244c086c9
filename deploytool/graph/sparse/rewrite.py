"""Putting a head into the two branches of an `If`: as it was for a busy batch, and sparse for a quiet one."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from deploytool.boxes.table import joined
from deploytool.graph.builder import Builder, Value
from deploytool.graph.select import flagged
from deploytool.graph.sparse.columns import Columns
from deploytool.graph.sparse.gate import chosen_cells, gates_of
from deploytool.graph.sparse.labels import LabelOperations, broadcast_where_constant, distinct
from deploytool.graph.sparse.maps import SparseMaps
from deploytool.graph.sparse.observed import Observed, UnprovenError, ancestry
from deploytool.graph.sparse.tracing import Picked, Tracer
from deploytool.graph.strip import SPARSE_HEAD
from deploytool.spec.head import Head
from deploytool.spec.suppression import Suppression

BUSY = 0.3  # the share of cells, margins included, from which whole maps are faster
LEAST_WORK = 5e6  # products an image; the nodes that choose and gather cells cost about as much
PRODUCTS_PER_VALUE = 30  # as costly as a pass of a cheap operator over one value


@dataclass(frozen=True)
class Moved:
    convolutions: int
    nodes: int  # in all, that now run only on the chosen cells
    megaproducts: float  # of the convolutions, for a whole image
    splits: int = 0  # elsewhere in the network, that were folded into the convolutions before them


@dataclass(frozen=True)
class Plan:
    observed: Observed
    batch: int  # that it was observed with


def sparse_head(
    builder: Builder,
    outputs: Mapping[str, Value],
    head: Head,
    spec: Suppression,
    plan: Plan,
    dense_path: Callable[[], Sequence[Value]],
) -> tuple[list[Value], Moved]:
    """The channels [B,channels,M] of the anchors that may pass, and those anchors, as `dense_path` gives."""
    observed, graph = plan.observed, builder.graph
    tracer = Tracer(observed, plan.batch, graph.opset)
    table, anchors = _traced_table(tracer, outputs, head)
    gates = [gates_of(tracer, level, columns, head) for level, columns in table.items()]
    needed = [
        *(gate.source for each in gates for gate in each),
        *([outputs[head.prototypes].tensor] if head.prototypes else []),
    ]
    chosen, dense = [chosen_cells(each, head, spec, observed, builder) for each in gates], ancestry(needed)
    maps = [SparseMaps(each, size, observed, dense) for each, size in zip(chosen, tracer.sizes, strict=True)]
    sparse = builder.body(
        lambda: _at_the_chosen(Columns(tracer, maps), table, anchors, chosen[0].size(0), head)
    )

    sparse.name = SPARSE_HEAD

    kept = ancestry([*needed, *(tensor for each in maps for tensor in each.sources)])
    leaving = ancestry([outputs[name].tensor for names in head.outputs for name in names]) - kept
    nodes = [node for node in graph.nodes if id(node) in leaving]
    products = [sum(count for count, _ in each.convolutions.values()) for each in maps]
    costs = [
        cost + PRODUCTS_PER_VALUE * len(columns)
        for cost, columns in zip(products, table.values(), strict=True)
    ]
    cells = list(map(math.prod, tracer.sizes))
    if np.dot(costs, cells) < LEAST_WORK:
        raise UnprovenError("its head is too small to gain")
    graph.nodes = [node for node in graph.nodes if id(node) not in leaving]
    whole = builder.body(dense_path, nodes)

    # Chosen cells come in clusters, whose margins overlap.
    spreads = [1 + max((margin for _, margin in each.convolutions.values()), default=0) for each in maps]
    loads = [
        each.cast(np.float32).sum(0, 1, 2, 3, keep=False) * (cost * spread)
        for each, cost, spread in zip(chosen, costs, spreads, strict=True)
    ]
    room = chosen[0].shape().pick(0, axis=0).cast(np.float32) * (BUSY * float(np.dot(costs, cells)))
    results = builder.node(
        "If", [sum(loads[1:], loads[0]) < room], [np.float32, np.int64], then_branch=sparse, else_branch=whole
    )

    computing = sum(observed.varies(node.outputs[0]) for node in nodes)
    return results, Moved(
        sum(len(each.convolutions) for each in maps),
        computing,
        round(float(np.dot(products, cells)) / 1e6, 1),
    )


def _traced_table(
    tracer: Tracer, outputs: Mapping[str, Value], head: Head
) -> tuple[Picked, NDArray[np.int32]]:
    """The columns of a cell's anchors, one after the other, and those anchors for each cell."""
    names = [name for each in head.outputs for name in each]
    if any(outputs[name].dtype != np.float32 for name in names):
        raise UnprovenError("its outputs are not float32")
    traced = [tracer.trace(outputs[name].tensor) for name in names]
    column, cell = (
        broadcast_where_constant(
            np.moveaxis(
                joined(dict(zip(names, labels, strict=True)), head, LabelOperations()), head.channel_axis, 2
            )
        )
        for labels in zip(*traced, strict=True)
    )
    if distinct(cell).shape[2] > 1:
        raise UnprovenError("an anchor's values come from several cells")
    places, levels = tracer.by_cell(cell[..., :1])
    if len(levels) < len(tracer.sizes):
        raise UnprovenError("it computes a level that it does not return")
    return tracer.picked(column, places, levels), places.rows(
        np.arange(cell.shape[1], dtype=np.int32)[None, :, None]
    )


def _at_the_chosen(
    columns: Columns, table: Picked, anchors: NDArray[np.int32], batch: Value, head: Head
) -> list[Value]:
    builder, levels = batch.builder, tuple(table)
    rows = columns.picked(table).reshape([-1, head.channels])
    places = (
        columns.looked_up(anchors, levels).cast(np.int64) + columns.images(levels).unsqueeze(1) * anchors.size
    )
    # Quieter images are filled up with a row that is no candidate.
    rows = builder.concat([builder.constant(np.full((1, head.channels), np.nan), np.float32), rows], axis=0)
    places = places.reshape([-1])
    row_of = (
        builder.constant(0).expand(batch * anchors.size).put(places, builder.count_to(places.shape()) + 1)
    )
    row_of = row_of.reshape([-1, anchors.size])
    index = flagged(row_of > 0)
    return [rows.pick(row_of.take(index, axis=1), axis=0).transpose(0, 2, 1), index]
