"""The candidates of one run over the images, on which any setting can then be scored."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice

import numpy as np

from deploytool.boxes.detections import Detections
from deploytool.boxes.geometry import Indices
from deploytool.boxes.hits import Hits, Objects, find_hits
from deploytool.boxes.outputs import FinalBoxes
from deploytool.boxes.suppress import candidates
from deploytool.data.batches import Batch
from deploytool.data.preprocess import Placement
from deploytool.data.truth import GroundTruth
from deploytool.mismatch.fit import LabelFit
from deploytool.runs.subject import Subject, sound
from deploytool.runtimes.suppressor import Suppressor
from deploytool.spec.head import Head
from deploytool.spec.suppression import Suppression

IMAGES_AT_ONCE = 128


class Bench:
    def __init__(
        self, head: Head, truth: GroundTruth, categories: Indices, specs: Sequence[Suppression]
    ) -> None:
        """The `specs` pick the same candidates, except by `multi_label`."""
        self._head, self._truth, self._categories = head, truth, categories
        self._selections = {spec.multi_label: spec for spec in specs}
        self._candidates: dict[bool, list[Detections]] = {each: [] for each in self._selections}
        self._placements: list[Placement] = []
        self.objects: list[Objects] = []

    @property
    def labelled_images(self) -> int:
        return sum(not each.crowds.all() for each in self.objects)

    def run(self, subject: Subject, batches: Iterable[Batch]) -> None:
        for batch in batches:
            for placement, output in zip(batch.placements, map(sound, subject.run(batch)), strict=True):
                assert not isinstance(output, FinalBoxes)
                self.objects.append(self._truth.objects(len(self.objects), placement.picture))
                self._placements.append(placement)
                anchors = output.above(min(spec.conf for spec in self._selections.values()))
                anchors = replace(
                    anchors, extras={n: each for n, each in anchors.extras.items() if n == "angles"}
                )
                for multi_label, spec in self._selections.items():
                    ranked = candidates(anchors, spec)
                    # Of thousands of images, these are most of the memory.
                    narrow = ranked.classes.astype(np.min_scalar_type(self._head.classes))
                    self._candidates[multi_label].append(replace(ranked, classes=narrow))

    def fit(self, source: str, spec: Suppression) -> LabelFit:
        fit = LabelFit(source, self._truth, self._categories)
        for found, objects in zip(self._found(spec), self.objects, strict=True):
            fit.add(found, objects)
        return fit

    def hits(self, spec: Suppression) -> Hits:
        found, parts = self._found(spec), []
        for start in range(0, len(self.objects), IMAGES_AT_ONCE):
            own, boxes = slice(start, start + IMAGES_AT_ONCE), list(islice(found, IMAGES_AT_ONCE))
            parts.append(find_hits(boxes, self.objects[own], self._categories, self._truth.numbers[own]))
        return Hits.joined(parts)

    def _found(self, spec: Suppression) -> Iterator[Detections]:
        """Each image's boxes under that setting, in the picture."""
        suppressed = Suppressor(self._head, spec)
        for placement, ranked in zip(self._placements, self._candidates[spec.multi_label], strict=True):
            yield placement.restore(suppressed(ranked)).upright()
