"""The boxes of one file or model, in a form that can be held against another's."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain

import numpy as np

from deploytool.boxes.geometry import Doubles, Indices, Mask, area
from deploytool.boxes.hits import Objects
from deploytool.boxes.matches import best_matches
from deploytool.boxes.ragged import places_in_run, run_starts
from deploytool.data.labels import CocoId, id_order
from deploytool.data.results import Results, distinct, places
from deploytool.data.truth import GroundTruth

CONFIDENT = 0.25  # of the highest score, so that it means the same on any scale and at any threshold
NOISE = 0.25  # where there is nothing to find, even a model's best boxes score under this
MOST_IMAGES, PROBES_PER_IMAGE, MOST_PROBES = 200, 5, 300
SAME_BOX = 0.7


@dataclass(frozen=True)
class Mismatch:
    problem: str
    evidence: str
    hint: str


@dataclass(frozen=True, eq=False)
class BoxSet:
    """Sets that are compared have the same lists of ids, and have been `ranked`."""

    name: str  # as a message gives it
    image_ids: Sequence[CocoId]
    category_ids: Sequence[CocoId]
    images: Indices
    categories: Indices
    boxes_xyxy: Doubles
    scores: Doubles
    is_complete: bool = False  # it is known to be of all the images, as labels and a model's run are

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, rows: Indices | Mask) -> "BoxSet":
        return replace(
            self,
            images=self.images[rows],
            categories=self.categories[rows],
            boxes_xyxy=self.boxes_xyxy[rows],
            scores=self.scores[rows],
        )

    @cached_property
    def with_boxes(self) -> Indices:
        """The images that have any."""
        return self.images[run_starts(self.images)]

    @cached_property
    def confident(self) -> "BoxSet":
        """Weak boxes lie everywhere, and would agree with anything."""
        return self[self.scores >= CONFIDENT * self.scores.max(initial=0)]

    @cached_property
    def probes(self) -> "BoxSet":
        """The best boxes of a sample of the images: enough to tell, and few enough to try many readings."""
        sampled = self.confident.with_boxes
        sampled = sampled[:: 1 + len(sampled) // MOST_IMAGES]
        own = self.confident.on(sampled)
        return own[places_in_run(own.images) < max(PROBES_PER_IMAGE, MOST_PROBES // max(1, len(sampled)))]

    @cached_property
    def groups(self) -> Indices:
        """A number for each row's image and category together."""
        return self.images * len(self.category_ids) + self.categories

    def on(self, images: Indices) -> "BoxSet":
        return self[np.isin(self.images, images)]

    def of(self, categories: Indices) -> "BoxSet":
        return self[np.isin(self.categories, categories)]

    def overlaps(self, other: "BoxSet") -> tuple[Doubles, Indices]:
        """Each box's best IoU with one of any category in `other`, and that row; or 0 and -1 under 0.5."""
        overlap, partner = np.zeros(len(self)), np.full(len(self), -1)
        rows, partners, overlaps = best_matches(self.boxes_xyxy, self.images, other.boxes_xyxy, other.images)
        overlap[rows], partner[rows] = overlaps, partners
        return overlap, partner

    def count_by_image(self) -> Indices:
        return np.bincount(self.images[self.images >= 0], minlength=len(self.image_ids))


def of_results(named: Sequence[tuple[str, Results]]) -> list[BoxSet]:
    """Numbers the ids of all the files alike, and keeps every row in its place."""
    image_ids = distinct(chain.from_iterable(results.image_ids for _, results in named))
    category_ids = distinct(chain.from_iterable(results.category_ids for _, results in named))
    return [
        BoxSet(
            name,
            image_ids,
            category_ids,
            places(results.image_ids, image_ids),
            places(results.category_ids, category_ids),
            results.boxes_xyxy,
            results.scores,
        )
        for name, results in named
    ]


def of_labels(truth: GroundTruth, objects: Sequence[Objects]) -> BoxSet:
    """`objects` are those of the first images of `truth`."""
    crowds = np.concatenate([own.crowds for own in objects])
    return BoxSet(
        f"'{truth.path}'",
        truth.image_ids,
        [category.id for category in truth.labels.categories],
        np.repeat(np.arange(len(objects)), [len(own.crowds) for own in objects]),
        np.concatenate([own.categories for own in objects]),
        np.concatenate([own.boxes_xyxy for own in objects]),
        np.ones(len(crowds)),
        is_complete=True,
    )[~crowds]


def ranked(boxes: BoxSet) -> BoxSet:
    """By image and falling score, without the boxes that have no area or no score."""
    rows = np.flatnonzero((area(boxes.boxes_xyxy) > 0) & (boxes.scores > 0))
    return boxes[rows[np.lexsort((-boxes.scores[rows], boxes.images[rows]))]]


def number_of(id_: CocoId) -> int | None:
    """7 and "7" are one number, but "007" is a name."""
    number, text = id_order(id_)
    return number if not text and str(number) == str(id_) else None
