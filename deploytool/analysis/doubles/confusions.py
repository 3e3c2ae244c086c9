"""Which classes are given to one object, and which of them should compete."""

from collections import Counter
from collections.abc import Callable, Sequence
from itertools import product

import numpy as np

from deploytool.analysis.doubles.results import Confusion
from deploytool.boxes.geometry import Indices
from deploytool.spec.suppression import Suppression

ClassPair = tuple[int, int]
MOST_LISTED = 50
CONFUSED_PER_REAL = 4  # a lost object is worse than a double box


def class_pairs(first: Indices, second: Indices) -> list[ClassPair]:
    return list(zip(np.minimum(first, second).tolist(), np.maximum(first, second).tolist(), strict=True))


class ConfusionTally:
    def __init__(self) -> None:
        self._pairs: Counter[ClassPair] = Counter()
        self._images: Counter[ClassPair] = Counter()

    def add(self, pairs: Sequence[ClassPair]) -> None:
        """Those of one image."""
        self._pairs.update(pairs)
        self._images.update(set(pairs))

    def confusions(
        self, name: Callable[[int], str], together: Callable[[ClassPair], int | None] | None
    ) -> tuple[Confusion, ...]:
        ranked = sorted(self._pairs, key=lambda pair: (-self._images[pair], -self._pairs[pair], pair))
        return tuple(
            Confusion(
                (name(pair[0]), name(pair[1])),
                pair,
                self._pairs[pair],
                self._images[pair],
                together(pair) if together else None,
            )
            for pair in ranked[:MOST_LISTED]
        )


def proposed_groups(confusions: Sequence[Confusion], spec: Suppression) -> list[tuple[int, ...]]:
    """The groups in use and the new ones, or none if there is nothing to add.

    Every two classes of a group are confused: a chain of chair, bed and cat would lose the cat on a chair.
    """
    fewest = min(2, max((each.images for each in confusions), default=0))
    confused = [
        each.classes
        for each in confusions
        if each.images >= fewest and each.images > CONFUSED_PER_REAL * (each.labelled_together or 0)
    ]
    groups = before = {kind: group for group in spec.class_group for kind in group}
    for pair in () if spec.agnostic else confused:
        one, other = (groups.get(kind, (kind,)) for kind in pair)
        if all((min(each), max(each)) in confused for each in product(one, other)):
            groups = groups | dict.fromkeys(one + other, tuple(sorted(one + other)))
    return [] if groups == before else list(dict.fromkeys(groups.values()))
