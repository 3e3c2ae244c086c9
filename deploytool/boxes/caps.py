"""On how many images a cap was reached, so that nobody takes a cut list for all there is."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from deploytool.boxes.detections import Anchors, Detections
from deploytool.boxes.outputs import FinalBoxes
from deploytool.boxes.suppress import candidates, offers, suppress
from deploytool.spec.suppression import Suppression

SENTENCES = {
    "max_det": "--max-det {} was reached on {} of {} images, where any further boxes are left out",
    "max_candidates": "--max-candidates {} was reached on {} of {} images, where weaker ones are left out",
    "max_per_class": "the model's cap of {} boxes a class was reached on {} of {} images",
}


@dataclass
class CapsReached:
    """The number of images that filled each cap."""

    max_det: int = 0
    max_candidates: int = 0
    max_per_class: int = 0

    def add(self, rows: Mapping[str, int], caps: Mapping[str, int]) -> None:
        """Counts one image, in which that many rows came to each cap."""
        for name, cap in caps.items():
            setattr(self, name, getattr(self, name) + (rows[name] >= cap))

    def describe(self, caps: Mapping[str, int], images: int) -> list[str]:
        """Returns a sentence for each cap that was reached."""
        reached = ((name, cap, getattr(self, name)) for name, cap in caps.items())
        return [SENTENCES[name].format(cap, count, images) for name, cap, count in reached if count]


def caps_in(*layers: Mapping[str, object]) -> dict[str, int]:
    """Returns the caps among these settings, of which the later ones win."""
    known = {name: cap for layer in layers for name, cap in layer.items() if isinstance(cap, int)}
    caps = {name: known[name] for name in SENTENCES if name in known}
    if caps.get("max_per_class", 0) >= caps.get("max_det", np.inf):
        del caps["max_per_class"]  # it only repeats the cap per image
    return caps


def rows_at_caps(source: Anchors | FinalBoxes, detections: Detections, spec: Suppression) -> dict[str, int]:
    """Returns how many rows came to each cap, at least, on the way from `source` to `detections`."""
    of_one_class = int(np.unique(detections.classes, return_counts=True)[1].max(initial=0))
    rows = {"max_det": len(detections), "max_candidates": len(detections), "max_per_class": of_one_class}
    if isinstance(source, FinalBoxes):
        return rows | {str(cap): count for cap, count in source.rows_at_caps.items()}
    if spec.max_candidates:
        rows["max_candidates"] = len(offers(source, spec)[0])
    if spec.merge_iou is not None:
        rows["max_det"] = len(suppress(candidates(source, spec), spec))
    return rows
