"""The boxes to examine, image by image, and how a model gives them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from deploytool.analysis.doubles.results import Kind
from deploytool.analysis.prediction import EMULATED, require_sound
from deploytool.analysis.unsuppressed import unsuppressed
from deploytool.boxes.caps import caps_in, rows_at_caps
from deploytool.boxes.detections import Detections
from deploytool.boxes.geometry import Indices
from deploytool.boxes.hits import NONE
from deploytool.boxes.outputs import FinalBoxes
from deploytool.boxes.suppress import ranked_offers
from deploytool.data.images import ImageFile, find_images
from deploytool.data.preprocess import Placement
from deploytool.data.truth import GroundTruth
from deploytool.errors import InputError
from deploytool.files import PathLike
from deploytool.heads.detector import RawHead
from deploytool.heads.settings import Layer, Settings, settle
from deploytool.progress import Progress
from deploytool.runs.opening import batches_for, open_subjects
from deploytool.runs.subject import Output, Subject, sound
from deploytool.spec.options import Request
from deploytool.spec.suppression import Suppression
from deploytool.spec.targets import as_run_on

# Final boxes are examined as they are, and the default suppression shows what it would do to them.
AS_THEY_ARE: Layer = ("default for final boxes", {"conf": 0, "nms": "hard", "multi_label": False})


@dataclass(frozen=True, eq=False)
class Seen:
    """One image's boxes, ranked, in the pixels that suppression sees."""

    file: ImageFile
    placement: Placement | None  # None where those are the picture's
    boxes: Detections
    output: RawHead | None = None
    anchors: Indices | None = None  # each box's row in that output
    rows_at_caps: Mapping[str, int] = field(default_factory=dict)  # inside a model that returns final boxes

    def in_picture(self, boxes: Detections) -> Detections:
        return self.placement.restore(boxes).upright() if self.placement else boxes


@dataclass(frozen=True, eq=False)
class Source:
    label: str
    kind: Kind
    settings: Settings
    truth: GroundTruth | None
    categories: Indices | None
    images: Iterator[Seen]
    warnings: Sequence[str]
    caps: Mapping[str, int]  # those that cut its boxes

    @property
    def names(self) -> Sequence[str] | None:
        """To show. A model that has none borrows those of the labels."""
        if self.settings.names or not self.truth or self.categories is None:
            return self.settings.names
        own = self.truth.labels.categories
        return [
            (place != NONE and own[place].name) or f"#{kind}" for kind, place in enumerate(self.categories)
        ]


def from_model(
    model: PathLike,
    images: PathLike | None,
    labels: PathLike | None,
    request: Request,
    allow_emulated: bool,
    progress: Progress | None,
) -> Source:
    if images is None:
        raise InputError(f"'{model}' needs images to run on", hint="--images PATH")
    files = find_images(images, request.pixel_range)
    truth = GroundTruth(Path(labels), files) if labels else None
    (given,) = open_subjects([model], request, files, allow_emulated)
    raw = unsuppressed(given, request)
    contract = given.facts.contract
    if raw:
        subject, _, settings = raw
        if contract and subject is not given:
            settings = replace(settings, suppression=as_run_on(contract.target, settings.suppression))
        caps = caps_in(dict(settings.suppression))
    else:
        own = {"names": contract.names, "preprocess": contract.preprocess} if contract else {}
        layers: list[Layer] = [
            AS_THEY_ARE,
            ("contract", own),
            ("recording", {"preprocess": given.preprocess}),
        ]
        subject, settings = given, settle(request, given.facts, None, None, layers)
        stated = {"max_candidates": settings.suppression.max_candidates}
        caps = caps_in(given.facts.caps, given.facts.built_in(), stated)
        given.count_rows_at_caps()
    settings.suppression.require_sense()
    subject.require_threshold(settings.suppression.conf)
    known = contract.head if contract else subject.facts.head
    categories = truth.categories(settings.names, known) if truth else None
    return Source(
        given.label,
        "final" if not raw else "raw" if subject is given else "export",
        settings,
        truth,
        categories,
        _run(subject, files, settings, progress),
        [*subject.facts.objections, *[EMULATED] * subject.facts.emulated],
        caps,
    )


def _run(
    subject: Subject, files: Sequence[ImageFile], settings: Settings, progress: Progress | None
) -> Iterator[Seen]:
    for batch in batches_for([subject], files, settings.preprocess, progress):
        for file, placement, output in zip(batch.files, batch.placements, subject.run(batch), strict=True):
            yield _seen(file, placement, output, settings, subject.label)


def _seen(file: ImageFile, placement: Placement, given: Output, settings: Settings, label: str) -> Seen:
    output, spec = sound(given), settings.suppression
    if isinstance(output, FinalBoxes):
        require_sound(output, f"'{label}' on '{file.name}'", settings.names)
        rows = rows_at_caps(output, output.detections, spec)
        return Seen(file, placement, examined(output.detections, spec), rows_at_caps=rows)
    anchors = output.above(spec.conf)
    anchor, kind = ranked_offers(anchors, spec)
    seen = Seen(file, placement, anchors.offered(anchor, kind))
    return (
        replace(seen, output=output, anchors=output.rows_above(spec.conf)[anchor])
        if isinstance(output, RawHead)
        else seen
    )


def examined(boxes: Detections, spec: Suppression) -> Detections:
    """The final boxes that the setting takes for candidates, ranked."""
    return boxes[boxes.scores > np.float32(spec.conf)].ranked()[: spec.max_candidates]
