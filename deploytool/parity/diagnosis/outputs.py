"""Theories in which the right boxes were chosen, and then written wrongly."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from deploytool.boxes.detections import Detections
from deploytool.boxes.geometry import Floats, from_cxcywh, sides
from deploytool.boxes.suppress import postprocess
from deploytool.compare.judging import Judge
from deploytool.compare.matching import match, match_objects
from deploytool.parity.diagnosis.sample import Case, Theory
from deploytool.parity.results import Cause
from deploytool.spec.suppression import Suppression
from deploytool.spec.tolerances import Tolerances

PIXELS = "return x1, y1, x2, y2 in the pixels of the network's input"
PROBABILITIES = "return each class's probability as it is"
TO_XYXY: dict[str, Callable[[Floats], Floats]] = {
    "x1, y1, x2, y2": lambda boxes: boxes,
    "centre x, centre y, width, height": from_cxcywh,
    "x, y, width, height": lambda boxes: np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]]),
    "y1, x1, y2, x2": lambda boxes: boxes[:, [1, 0, 3, 2]],
}


def output_theories(cases: Sequence[Case], judge: Judge, size: tuple[int, int]) -> Iterator[Theory]:
    """The plainest first, since the first of equally good ones wins."""
    tolerances = judge.tolerances
    yield from _classes(*_pairs(cases, "classes", tolerances))
    same_boxes = _pairs(cases, "scores", tolerances)
    yield from _scores(*same_boxes, judge.spec)
    yield from _scores_of_one_class(*same_boxes, tolerances)
    yield Theory(
        Cause("box-clipped", "its boxes are clipped to the input", "clip on both sides or on neither"),
        lambda case: replace(
            case,
            expected=replace(
                case.expected,
                boxes_xyxy=np.clip(case.expected.boxes_xyxy, 0, size[::-1] * 2).astype(np.float32),
            ),
        ),
    )
    yield from _boxes(*_pairs(cases, "boxes_xyxy", tolerances), tolerances, size)
    yield from _some_boxes_moved(cases, tolerances)
    yield Theory(
        Cause("box-scale", "its boxes are in the pixels of the original pictures", PIXELS),
        lambda case: (
            replace(case, expected=case.placement.restore(case.expected)) if case.placement else case
        ),
    )


def _pairs(cases: Sequence[Case], ignoring: str, tolerances: Tolerances) -> tuple[Detections, Detections]:
    """Rows that agree in everything else, side by side."""

    def blind(side: Detections) -> Detections:
        if ignoring == "boxes_xyxy":
            # Boxes that slide with the score make the nearest score the best overlap.
            shift = np.nan_to_num(side.scores)[:, None] * np.float32(tolerances.box_px / 2)
            return replace(
                side, boxes_xyxy=np.array([0, 0, 10, 10], np.float32) * np.float32(tolerances.box_px) + shift
            )
        blank: dict[str, Any] = {ignoring: np.ones_like(getattr(side, ignoring))}
        return replace(side, **blank)

    found = [(case, match(blind(case.expected), blind(case.actual), tolerances)) for case in cases]
    return (
        Detections.joined([case.expected[pairs.expected] for case, pairs in found]),
        Detections.joined([case.actual[pairs.actual] for case, pairs in found]),
    )


def _changing(field: str, function: Callable[[Any], Any], case: Case) -> Case:
    values = getattr(case.actual, field)
    with np.errstate(all="ignore"):
        return replace(case, actual=replace(case.actual, **{field: function(values).astype(values.dtype)}))


def _classes(expected: Detections, actual: Detections) -> Iterator[Theory]:
    votes = Counter(zip(actual.classes.tolist(), expected.classes.tolist(), strict=True))
    meant = dict(pair for pair, _ in reversed(votes.most_common()))
    wrong = {given: right for given, right in meant.items() if given != right}
    if not wrong:
        return
    shift = int(np.median(actual.classes - expected.classes))
    hint = "return the model's own class index; look for a background class or a table of ids"
    if shift:
        cause = Cause("classes-shifted", f"its class indices are off by {shift:+d}", hint, shift)
        yield Theory(cause, partial(_changing, "classes", lambda classes: classes - shift))
    examples = ", ".join(f"{right} comes out as {given}" for given, right in sorted(wrong.items())[:3])
    yield Theory(
        Cause("classes-shifted", f"its classes are renumbered: {examples}", hint),
        partial(
            _changing,
            "classes",
            lambda classes: np.array([wrong.get(each, each) for each in classes.tolist()]),
        ),
    )


def _scores(expected: Detections, actual: Detections, spec: Suppression) -> Iterator[Theory]:
    hint = PROBABILITIES
    undoing = {
        "went through a sigmoid twice": lambda scores: np.log(scores / (1 - scores)),
        "are logits": lambda scores: 1 / (1 + np.exp(-scores)),
    }
    for what, function in undoing.items():
        yield Theory(
            Cause("scores-changed", f"its scores {what}", hint), partial(_changing, "scores", function)
        )
    finite = np.isfinite(actual.scores)
    if finite.sum() > 1:
        ours, theirs = expected.scores[finite], actual.scores[finite]
        factor, offset = float(np.median(theirs / ours)), float(np.median(theirs - ours))
        cause = Cause("scores-changed", f"its scores are multiplied by {factor:.4g}", hint, factor)
        yield Theory(cause, partial(_changing, "scores", lambda scores: scores / factor))
        cause = replace(cause, message=f"{cause.message} before the threshold")
        yield Theory(cause, partial(_scaled_before_the_threshold, factor, spec))
        cause = Cause("scores-changed", f"its scores are off by {offset:+.4g}", hint, offset)
        yield Theory(cause, partial(_changing, "scores", lambda scores: scores - offset))


def _scores_of_one_class(
    expected: Detections, actual: Detections, tolerances: Tolerances
) -> Iterator[Theory]:
    wrong = expected.classes[np.abs(actual.scores - expected.scores) > tolerances.score]
    for class_index, _ in Counter(wrong.tolist()).most_common(1):
        rows = expected.classes == class_index
        factor = float(np.median(actual.scores[rows] / expected.scores[rows]))
        message = f"its scores of class {class_index} are multiplied by {factor:.4g}"
        yield Theory(
            Cause("scores-changed", message, PROBABILITIES, factor),
            partial(_class_unscaled, class_index, factor),
        )


def _class_unscaled(class_index: int, factor: float, case: Case) -> Case:
    return _changing(
        "scores", lambda scores: scores / np.where(case.actual.classes == class_index, factor, 1), case
    )


def _scaled_before_the_threshold(factor: float, spec: Suppression, case: Case) -> Case:
    if case.anchors is None:
        scaled = replace(case.expected, scores=case.expected.scores * np.float32(factor))
        return replace(case, expected=scaled[scaled.scores > spec.conf])
    anchors = replace(case.anchors, scores=case.anchors.scores * np.float32(factor))
    return replace(case, expected=postprocess(anchors, spec), anchors=anchors)


def _boxes(
    expected: Detections, actual: Detections, tolerances: Tolerances, size: tuple[int, int]
) -> Iterator[Theory]:
    for index, (name, convert) in enumerate(TO_XYXY.items()):
        if index:
            yield Theory(
                Cause("box-format", f"its boxes are {name}", PIXELS),
                partial(_changing, "boxes_xyxy", convert),
            )
    for index, (name, convert) in enumerate(TO_XYXY.items()):
        ours, theirs = expected.boxes_xyxy, convert(actual.boxes_xyxy)
        usable = np.isfinite(theirs).all(1) & (sides(ours) > 0).all(1)
        if not usable.any():
            return
        ours, theirs = ours[usable], theirs[usable]
        layout = f" {name}," if index else ""
        offset = np.median(theirs - ours, axis=0)
        moved = ", ".join(f"{each:+.3g}" for each in offset)
        cause = Cause(
            "box-offset",
            f"its boxes are{layout} moved by {moved} px",
            f"{PIXELS}; look for padding, or a grid offset",
            float(offset[np.abs(offset).argmax()]),
        )
        yield Theory(cause, partial(_changing, "boxes_xyxy", partial(_unscaled, convert, 1, offset)))

        scale = np.tile(np.median(sides(theirs) / sides(ours), axis=0), 2).astype(np.float32)
        offset = np.median(theirs - scale * ours, axis=0)
        what = f"scaled by {scale[0]:.4g} across and {scale[1]:.4g} down"
        if np.allclose(scale[:2] * size[::-1], 1, atol=0.01):
            what = "normalised to 0..1"
        elif (np.abs(offset) > np.abs(scale) * max(1, tolerances.box_px)).any():
            what += f", and moved by {offset[0]:+.3g}, {offset[1]:+.3g} px"
        cause = Cause("box-scale", f"its boxes are{layout} {what}", PIXELS, float(scale[0]))
        yield Theory(cause, partial(_changing, "boxes_xyxy", partial(_unscaled, convert, scale, offset)))


def _some_boxes_moved(cases: Sequence[Case], tolerances: Tolerances) -> Iterator[Theory]:
    """The boxes that differ are all moved alike, whatever sets them apart from the others."""
    errors = []
    for case in cases:
        missing, extra = case.leftovers(tolerances)
        pairs = match_objects(missing, extra)
        errors.append(extra.boxes_xyxy[pairs.actual] - missing.boxes_xyxy[pairs.expected])
    if not sum(map(len, errors)):
        return
    offset = np.median(np.concatenate(errors), axis=0)

    def undo(case: Case) -> Case:
        moved = np.ones((len(case.actual), 1), np.float32)
        moved[match(case.expected, case.actual, tolerances).actual] = 0
        return _changing("boxes_xyxy", lambda boxes: boxes - offset * moved, case)

    message = f"some of its boxes are moved by {', '.join(f'{px:+.3g}' for px in offset)} px"
    cause = Cause("box-offset", message, PIXELS, float(offset[np.abs(offset).argmax()]))
    yield Theory(cause, undo, searched=True)


def _unscaled(
    convert: Callable[[Floats], Floats], scale: Floats | float, offset: Floats, boxes: Floats
) -> Floats:
    return np.asarray((convert(boxes) - offset) / scale)
