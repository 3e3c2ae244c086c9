"""Computing traced columns for the chosen cells alone."""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import NDArray

from deploytool.graph.builder import Value
from deploytool.graph.sparse.labels import Labels
from deploytool.graph.sparse.maps import SparseMaps, as_constant
from deploytool.graph.sparse.tracing import Block, Picked, Tracer


class Columns:
    """Results have a row for each chosen cell, level by level."""

    def __init__(self, tracer: Tracer, maps: Sequence[SparseMaps]) -> None:
        self._tracer, self._maps = tracer, maps
        self._builder = maps[0].places(0).builder
        self._blocks: dict[Block, Value] = {}
        self._by_level: dict[Block, list[Value]] = {}
        self._cells: dict[tuple[int, ...], Value] = {}

    def picked(self, picked: Picked) -> Value:
        first, levels = next(iter(picked.values())), tuple(picked)
        alike = all(np.array_equal(each, first) for each in picked.values())
        if alike and all(self._tracer.owner(column).levels == levels for column in first.tolist()):
            return self._of(first, levels)
        return self._concat([self._of(columns, (level,)) for level, columns in picked.items()], axis=0)

    def looked_up(self, table: NDArray[np.generic], levels: tuple[int, ...]) -> Value:
        """From one that has a row for every cell of those levels."""
        if levels not in self._cells:
            counts = [len(self._tracer.cells(level)) for level in levels]
            own = (
                self._maps[level].places(0).apply("Mod", counts[place]) + sum(counts[:place])
                for place, level in enumerate(levels)
            )
            self._cells[levels] = self._concat(list(own), axis=0)
        return self._builder.constant(table, table.dtype).pick(self._cells[levels], axis=0)

    def images(self, levels: tuple[int, ...]) -> Value:
        """Each row's place in the batch."""
        return self._concat(
            [self._maps[level].places(0) / math.prod(self._tracer.sizes[level]) for level in levels], axis=0
        )

    def _of(self, columns: Labels, levels: tuple[int, ...]) -> Value:
        blocks = list(dict.fromkeys(map(self._tracer.owner, columns.tolist())))
        at_hand = np.concatenate([block.first + np.arange(block.width) for block in blocks])
        values = self._concat([self._rows(block, levels) for block in blocks], axis=1)
        order = np.argsort(at_hand)
        wanted = order[np.searchsorted(at_hand, columns, sorter=order)]
        if (np.diff(wanted) != 1).any():
            return values.pick(wanted.tolist(), axis=1)
        window = wanted[0], wanted[-1] + 1, 1
        return (
            values
            if len(wanted) == len(at_hand)
            else values.apply("Slice", *(self._builder.constant([each]) for each in window))
        )

    def _rows(self, block: Block, levels: tuple[int, ...]) -> Value:
        """All of the block's, or one level's."""
        if block.levels == levels:
            return self._block(block)
        if block not in self._by_level:
            counts = (self._maps[level].places(0).shape() for level in block.levels)
            bounds = pairwise(accumulate(counts, initial=self._builder.constant([0])))
            self._by_level[block] = [self._block(block).apply("Slice", *each) for each in bounds]
        return self._by_level[block][block.levels.index(levels[0])]

    def _block(self, block: Block) -> Value:
        if block not in self._blocks:
            self._blocks[block] = (
                self._computed(block) if block.operands else self._maps[block.levels[0]].rows(block.tensor)
            )
        return self._blocks[block]

    def _computed(self, block: Block) -> Value:
        builder, node = self._builder, block.tensor.inputs[0]
        operands = []
        for tensor, operand in zip(node.inputs, block.operands, strict=False):
            if isinstance(operand, dict):
                operands.append(self.picked(operand))
            elif operand is None:
                operands.append(as_constant(tensor, self._tracer.observed, builder))
            else:
                operands.append(
                    builder.constant(operand, operand.dtype)
                    if len(operand) == 1
                    else self.looked_up(operand, block.levels)
                )
        if not block.run:
            return builder.node(node.op, operands, [np.float32], **node.attrs)[0]
        runs, weights = (
            operands[0].reshape([-1, block.run]),
            [builder.constant(each, np.float32) for each in block.weights],
        )
        return (runs.apply("Gemm", *weights) if weights else runs.apply("Softmax", axis=1)).reshape(
            [-1, block.width]
        )

    def _concat(self, values: Sequence[Value], axis: int) -> Value:
        return self._builder.concat(values, axis) if len(values) > 1 else values[0]
