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
FEWEST_IMAGES, PLENTY_WITH_LABELS = 3, 10
BY_CHANCE, SHARE_CONFUSED = 1.5, 0.2  # images, and the share of those with the rarer class


def class_pairs(first: Indices, second: Indices) -> list[ClassPair]:
    return list(zip(np.minimum(first, second).tolist(), np.maximum(first, second).tolist(), strict=True))


class ConfusionTally:
    def __init__(self) -> None:
        self._pairs: Counter[ClassPair] = Counter()
        self._images: Counter[ClassPair] = Counter()
        self._images_with: Counter[int] = Counter()

    def add(self, pairs: Sequence[ClassPair], classes: Indices) -> None:
        """Those of one image, and the classes of all its boxes."""
        self._images_with.update(np.unique(classes).tolist())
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
                min(self._images_with[kind] for kind in pair),
                together(pair) if together else None,
            )
            for pair in ranked[:MOST_LISTED]
        )


def proposed_groups(confusions: Sequence[Confusion], spec: Suppression) -> list[tuple[int, ...]]:
    """The groups in use and the new ones, or none if there is nothing to add.

    Every two classes of a group are confused: a chain of chair, bed and cat would lose the cat on a chair.
    """
    confused = [confusion.classes for confusion in confusions if _is_habitual(confusion)]
    groups = before = {kind: group for group in spec.class_group for kind in group}
    for pair in () if spec.agnostic else confused:
        one, other = (groups.get(kind, (kind,)) for kind in pair)
        if all((min(each), max(each)) in confused for each in product(one, other)):
            groups = groups | dict.fromkeys(one + other, tuple(sorted(one + other)))
    return [] if groups == before else list(dict.fromkeys(groups.values()))


def _is_habitual(confusion: Confusion) -> bool:
    """Any two classes meet on one object now and then, and more often the more images there are."""
    images, together = confusion.images, confusion.labelled_together
    is_common = images >= BY_CHANCE + SHARE_CONFUSED * confusion.images_with_rarer
    if together is None:
        return is_common and images >= FEWEST_IMAGES
    return (is_common or images >= PLENTY_WITH_LABELS) and images > CONFUSED_PER_REAL * together
