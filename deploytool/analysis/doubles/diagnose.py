"""Each image's pairs before and after suppression, counted by cause."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from typing_extensions import Unpack

from deploytool.analysis.doubles.advice import IN_TRAINING, MEANINGS, Advisor, reading_of
from deploytool.analysis.doubles.confusions import ConfusionTally, class_pairs, proposed_groups
from deploytool.analysis.doubles.gallery import Gallery
from deploytool.analysis.doubles.labelled import Judged, LabelTally
from deploytool.analysis.doubles.results import BINS, Diagnosis, Explained, Spread, histogram
from deploytool.analysis.doubles.results_file import from_results
from deploytool.analysis.doubles.sources import Seen, Source, from_model
from deploytool.analysis.doubles.strides import StrideTally
from deploytool.boxes.caps import CapsReached
from deploytool.boxes.detections import Detections
from deploytool.boxes.geometry import Indices
from deploytool.boxes.pairs import CAUSES, NEAR, NO_CAUSE, Cause, Stage, find_pairs
from deploytool.boxes.suppress import emitted, merge
from deploytool.data.names import class_name
from deploytool.data.results import is_results
from deploytool.errors import InputError
from deploytool.files import PathLike
from deploytool.mismatch.check import refuse
from deploytool.mismatch.fit import LabelFit
from deploytool.progress import Progress
from deploytool.spec.options import Options, parse_options


def diagnose(
    model: PathLike,
    images: PathLike | None = None,
    *,
    labels: PathLike | None = None,
    overlap: float = 0.6,
    first_category: int | None = None,
    check: bool = True,
    allow_emulated: bool = False,
    progress: Progress | None = None,
    **options: Unpack[Options],
) -> Diagnosis:
    """Sorts overlapping pairs of boxes by cause. `model` may be a COCO results file.

    `first_category` is that file's id for the first class. With `check`, results in another form than COCO's,
    and labels that do not fit the boxes, are refused.
    """
    request = parse_options(options)
    if not 0 < overlap < 1:
        raise InputError(f"--overlap is an IoU between 0 and 1, got {overlap}", hint="--overlap 0.6")
    if first_category is not None and not (is_results(Path(model)) and first_category in (0, 1)):
        raise InputError(
            "--first-category is 0 or 1, and goes with a COCO results file", hint="leave it out for a model"
        )
    source = (
        from_results(Path(model), images, labels, request, first_category, check)
        if is_results(Path(model))
        else from_model(model, images, labels, request, allow_emulated, progress)
    )
    tally = _Tally(source, overlap)
    for seen in source.images:
        tally.add(seen)
    if check:
        tally.require_fit()
    return replace(tally.diagnosis(), pixel_range=request.pixel_range)


def _by_cause(causes: Indices) -> Indices:
    return np.bincount(causes[causes != NO_CAUSE], minlength=len(CAUSES))


class _Tally:
    def __init__(self, source: Source, overlap: float) -> None:
        self._source, self._overlap, self._spec = source, overlap, source.settings.suppression
        self._name = partial(class_name, source.names)
        self._images, self._reached = 0, CapsReached()
        self._pairs, self._overlaps, self._scores = (
            np.zeros((2, size), np.intp) for size in (len(CAUSES), BINS, BINS)
        )
        self._images_with, self._on_two = np.zeros((2, len(CAUSES)), np.intp)
        self._strides, self._confusions, self._gallery = StrideTally(), ConfusionTally(), Gallery(self._name)
        self._labels = (
            None if source.categories is None else LabelTally(source.categories, self._spec.iou, self._name)
        )
        self._fit = (
            LabelFit(source.label, source.truth, source.categories)
            if source.truth and source.categories is not None
            else None
        )

    def add(self, seen: Seen) -> None:
        # First, as it refuses a flood of boxes at once.
        before = self._stage(seen, seen.boxes)
        # Without the cap, or suppression would be blamed for what that cuts.
        kept, survivors = emitted(seen.boxes, self._spec.model_copy(update={"max_det": len(seen.boxes)}))
        after = self._stage(seen, merge(survivors, self._spec))
        rows = {"max_det": len(kept), "max_candidates": len(seen.boxes)}
        self._reached.add(seen.rows_at_caps or rows, self._source.caps)
        for row, stage in enumerate((before, after)):
            pairs, classes = stage.pairs, stage.boxes.classes
            alike = classes[pairs.better] == classes[pairs.worse]
            self._pairs[row] += _by_cause(pairs.causes)
            self._overlaps[row] += histogram(pairs.iou[alike & (pairs.iou > NEAR)])
            self._scores[row] += histogram(stage.boxes.scores)
        pairs, classes = before.pairs, before.boxes.classes
        strong, confused = pairs.of("strong-duplicate"), pairs.of("class-confusion")
        if seen.output and seen.anchors is not None:
            self._strides.add(
                seen.output, seen.anchors, seen.boxes.boxes_xyxy, pairs.better[strong], pairs.worse[strong]
            )
        self._confusions.add(
            class_pairs(classes[pairs.better[confused]], classes[pairs.worse[confused]]), classes
        )
        self._gallery.add(seen, before, after, self._judged(seen, before, kept, after))
        self._images_with += _by_cause(pairs.causes) > 0
        self._images += 1

    def _stage(self, seen: Seen, boxes: Detections) -> Stage:
        return Stage(seen.in_picture(boxes), find_pairs(boxes, self._overlap, self._spec.iou))

    def _judged(self, seen: Seen, before: Stage, kept: Indices, after: Stage) -> Judged | None:
        if not (self._source.truth and self._labels and self._fit):
            return None
        objects = self._source.truth.objects(self._images, seen.placement.picture if seen.placement else None)
        self._fit.add(after.boxes, objects)
        judged = self._labels.add(seen.file.name, objects, before, kept, after.boxes)
        self._on_two += _by_cause(before.pairs.causes[judged.on_two_objects])
        return judged

    def require_fit(self) -> None:
        if self._fit and self._labels:
            by_name = self._source.settings.names is not None
            refuse(self._fit.misplaced(by_name, self._labels.recall) or self._fit.in_other_terms())

    def diagnosis(self) -> Diagnosis:
        source, labels = self._source, self._labels
        confusions = self._confusions.confusions(self._name, labels.together if labels else None)
        groups = proposed_groups(confusions, self._spec)
        advisor = Advisor(
            source.kind,
            self._spec,
            self._strides.pairs(),
            groups,
            confusions,
            source.settings.names,
            self._name,
        )
        causes = [self._explained(place, cause, advisor) for place, cause in enumerate(CAUSES)]
        boxes_before, boxes_after = self._scores.sum(1).tolist()
        notes = self._reached.describe(source.caps, self._images)
        if self._reached.max_det and source.kind != "final":
            notes.append("the pairs here are counted without --max-det")
        if not boxes_before:
            notes.append("there are no boxes to examine; check --conf and --preprocess")
        unjudged = (
            source.truth.warnings(source.categories) if source.truth and source.categories is not None else ()
        )
        return Diagnosis(
            source=source.label,
            kind=source.kind,
            images=self._images,
            overlap=self._overlap,
            suppression=self._spec,
            origins=source.settings.origins,
            boxes_before=boxes_before,
            boxes_after=boxes_after,
            causes=tuple(
                sorted(
                    causes, key=lambda each: (-each.surviving_pairs * (source.kind == "export"), -each.pairs)
                )
            ),
            strides=self._strides.pairs(),
            confusions=confusions,
            class_groups=tuple(advisor.flag_values),
            overlaps=Spread(*map(tuple, self._overlaps.tolist())),
            overlaps_reading=reading_of(self._overlaps[0].tolist()),
            scores=Spread(*map(tuple, self._scores.tolist())),
            labels=labels.evidence() if labels else None,
            worst_images=tuple(self._gallery.scenes),
            warnings=(*source.warnings, *unjudged, *notes),
            caps_reached=self._reached,
        )

    def _explained(self, place: int, cause: Cause, advisor: Advisor) -> Explained:
        pairs, surviving = self._pairs[:, place].tolist()
        on_two = int(self._on_two[place]) if self._labels else None
        return Explained(
            cause=cause,
            meaning=MEANINGS[cause],
            pairs=pairs,
            images=int(self._images_with[place]),
            surviving_pairs=surviving,
            on_two_objects=on_two,
            advice=advisor.advice(cause, pairs, surviving, on_two) if pairs or surviving else "",
            in_training=IN_TRAINING.get(cause),
            examples=tuple(self._gallery.examples[cause]),
        )
