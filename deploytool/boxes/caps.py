"""On how many images a cap was reached, so that nobody takes a cut list for all there is."""

from collections.abc import Mapping
from dataclasses import dataclass

from deploytool.boxes.detections import Anchors, Detections
from deploytool.boxes.outputs import FinalBoxes
from deploytool.boxes.suppress import candidates, offers, suppress
from deploytool.spec.frozen import flag
from deploytool.spec.suppression import Cap, Suppression

CONSEQUENCES: dict[Cap, str] = {
    "max_det": "any weaker boxes are left out",
    "max_candidates": "any weaker candidates do not enter the NMS",
}


@dataclass
class CapsReached:
    """The number of images that filled each cap."""

    max_det: int = 0
    max_candidates: int = 0

    def add(self, rows: Mapping[Cap, int], spec: Suppression) -> None:
        """Counts one image, in which that many rows came to each cap."""
        self.max_det += rows["max_det"] >= spec.max_det
        self.max_candidates += bool(spec.max_candidates and rows["max_candidates"] >= spec.max_candidates)

    def describe(self, spec: Suppression, images: int) -> list[str]:
        """Returns a sentence for each cap that was reached."""
        return [
            f"{flag(cap)} {getattr(spec, cap)} was reached on {count} of {images} images, where {consequence}"
            for cap, consequence in CONSEQUENCES.items()
            if (count := getattr(self, cap))
        ]


def rows_at_caps(source: Anchors | FinalBoxes, detections: Detections, spec: Suppression) -> dict[Cap, int]:
    """Returns how many rows came to each cap, at least, on the way from `source` to `detections`."""
    rows: dict[Cap, int] = {"max_det": len(detections), "max_candidates": len(detections)}
    if isinstance(source, FinalBoxes):
        return {**rows, **source.rows_at_caps}
    if spec.max_candidates:
        rows["max_candidates"] = len(offers(source, spec)[0])
    if spec.merge_iou is not None:
        rows["max_det"] = len(suppress(candidates(source, spec), spec))
    return rows
