"""Two raw heads, compared for every class and level. In logits, a class shows even where it finds nothing."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from deploytool.boxes.arrays import NUMPY
from deploytool.boxes.decode import channels_first, class_probabilities, decode_batch
from deploytool.boxes.detections import Extras, rows_of
from deploytool.boxes.geometry import Floats, Indices, Mask, blocks, well_formed
from deploytool.compare.closeness import SIGMOID_ERROR, corner_slack
from deploytool.compare.extras import close_extras
from deploytool.spec.head import Head, Size
from deploytool.spec.tolerances import Tolerances

OBJECTNESS = -1  # in place of a class
READABLE = 20  # times a probability's own error; a smaller one says nothing of its logit
FEWEST_VALUES = 8  # fewer than these must all be far off to count
BACKGROUND = 0.01
FAR = 5  # tolerances
# Honest heads differ tenfold in how far they drift, but within one head no class is this far from the rest.
WORST_OVER_TYPICAL, TYPICAL_SHARE = 15, 0.25
BEST_SHARE = 0.1  # of a level's anchors; the boxes of the background drift much further


@dataclass(frozen=True, eq=False)
class HeadTable:
    """One image's raw head."""

    tensor: Floats
    head: Head
    size: Size | None

    @property
    def anchors(self) -> int:
        return int(self.tensor.shape[2 - self.head.channel_axis])


@dataclass(frozen=True)
class Level:
    name: str
    rows: slice


@dataclass(frozen=True)
class HeadDifference:
    classes: tuple[int, ...] = ()  # whose scores differ, OBJECTNESS among them
    levels: tuple[str, ...] = ()  # on which they do, unless that is all
    logits: float = 0  # the median error of the worst of those
    parts: tuple[str, ...] = ()  # phrases for the boxes and extras that differ
    unread: tuple[int, ...] = ()  # classes whose scores were too near 0 to compare

    def __bool__(self) -> bool:
        return bool(self.classes or self.parts)

    def describe(self, names: Sequence[str] = ()) -> str:
        scores = []
        if self.classes:
            named = listed_classes([index for index in self.classes if index != OBJECTNESS], names)
            what = " and ".join(filter(None, ["the objectness" * (OBJECTNESS in self.classes), named]))
            where = f" at {' and '.join(self.levels)}" if self.levels else ""
            scores = [f"the scores of {what} differ{where}, the worst by {self.logits:.2g} in logits"]
        return "; ".join([*scores, *(f"the {part} differ" for part in self.parts)])


def listed_classes(classes: Sequence[int], names: Sequence[str], most: int = 5) -> str:
    """Returns a phrase such as "7 classes (cat, dog, ...)", which is empty for none."""
    shown = [names[index] if 0 <= index < len(names) else str(index) for index in classes[:most]]
    if len(classes) < 2:
        return "".join(f"class {name}" for name in shown)
    return f"{len(classes)} classes ({', '.join(shown)}{', ...' * (len(classes) > most)})"


def compare_heads(
    pairs: Sequence[tuple[HeadTable, HeadTable]], levels: Sequence[Level], tolerances: Tolerances
) -> HeadDifference:
    """Compares the reference's and the candidate's head on some images. They have equally many anchors."""
    images = [_ImagePair.read(expected, actual, tolerances) for expected, actual in pairs]
    difference = _compare(images, levels, tolerances)
    one_to_one = pairs[0][0].head.one_to_one
    if difference.parts or (difference and one_to_one):
        # A TopK orders near ties by chance, and two cuts of one network may order their anchors differently.
        reordered = _compare([image.paired_by_box() for image in images], levels, tolerances)
        if not reordered or one_to_one:
            difference = reordered
    if difference and one_to_one and all(image.are_all_tied(tolerances) for image in images):
        return HeadDifference(unread=tuple(range(pairs[0][0].head.classes)))
    return difference


@dataclass(frozen=True, eq=False)
class _Side:
    """One image's head, decoded. Its scores are a view of its table wherever they can be."""

    boxes_xyxy: Floats
    extras: Extras
    best_scores: Floats
    labels: Indices  # all 0, unless they are compared
    # [N,columns]. An objectness is a column of its own, since a product of two small factors is unreadable.
    scores: Floats
    order: Indices | None = None  # of the rows of `scores`, which are too many to copy

    @classmethod
    def read(cls, table: HeadTable, by_factors: bool, labelled: bool) -> "_Side":
        (decoded,) = decode_batch(table.tensor[None], table.head, table.size)
        labels = decoded.scores.argmax(1) if labelled else np.zeros(table.anchors, np.intp)
        scores = _score_factors(table) if by_factors else decoded.scores
        return cls(decoded.boxes_xyxy, decoded.extras, decoded.scores.max(1), labels, scores)

    def reordered(self, rows: Indices) -> "_Side":
        boxes, extras = self.boxes_xyxy[rows], rows_of(self.extras, rows)
        return _Side(boxes, extras, self.best_scores[rows], self.labels[rows], self.scores, rows)

    def scores_at(self, rows: slice, columns: slice) -> Floats:
        return self.scores[rows if self.order is None else self.order[rows], columns]


@dataclass(frozen=True, eq=False)
class _ImagePair:
    expected: _Side
    actual: _Side
    columns: Indices  # the class of each
    error: float  # of a probability
    labelled: bool  # a row has a score for one class only

    @classmethod
    def read(cls, expected: HeadTable, actual: HeadTable, tolerances: Tolerances) -> "_ImagePair":
        sides = expected, actual
        columns, error = np.arange(expected.head.classes), max(SIGMOID_ERROR, tolerances.score_step)
        by_factors = all(side.head.objectness and side.head.powers == expected.head.powers for side in sides)
        if by_factors:
            columns = np.append(OBJECTNESS, columns)
        else:
            error **= min(power for side in sides for power in side.head.powers if power)
        labelled = any("label" in side.head.roles for side in sides)
        first, second = (_Side.read(side, by_factors, labelled) for side in sides)
        return cls(first, second, columns, error, labelled)

    def _compared_scores(self, rows: slice, columns: slice) -> tuple[Floats, Floats]:
        """Where a row shows only its best class, that class may differ if the row is background."""
        expected, actual = self.expected, self.actual
        if not self.labelled:
            return expected.scores_at(rows, columns), actual.scores_at(rows, columns)
        labels, best = expected.labels[rows], actual.best_scores[rows]
        same = (actual.labels[rows] == labels) | (best < BACKGROUND)
        one_hot = labels[:, None] == self.columns[columns]
        return one_hot * expected.best_scores[rows, None], one_hot * (best * same)[:, None]

    def paired_by_box(self) -> "_ImagePair":
        """Returns the pair with the candidate's rows reordered, each beside the reference's nearest one."""
        from scipy.spatial import KDTree  # slow to load, and seldom needed

        expected, actual = (
            np.nan_to_num(
                np.column_stack([side.boxes_xyxy, side.best_scores, side.labels * 1e4]), posinf=0, neginf=0
            )
            for side in (self.expected, self.actual)
        )
        rows = np.asarray(KDTree(actual).query(expected)[1], np.intp)
        return replace(self, actual=self.actual.reordered(rows))

    def are_all_tied(self, tolerances: Tolerances) -> bool:
        """Whether any row could have been picked, as in an untrained model, and the boxes spread alike."""
        best = _logit(np.stack([self.expected.best_scores, self.actual.best_scores]), self.error)
        spreads = [np.std(side.boxes_xyxy, axis=0).sum() for side in (self.expected, self.actual)]
        return bool(np.ptp(best) <= tolerances.logit and max(spreads) <= 2 * min(spreads))

    def logit_errors(self, rows: slice, columns: slice, tolerances: Tolerances) -> Floats:
        """Returns the gap in logits beyond the probabilities' own errors, or NaN where both are near 0."""
        expected, actual = self._compared_scores(rows, columns)
        low, high = np.minimum(expected, actual), np.maximum(expected, actual)
        with np.errstate(all="ignore"):
            # Near 1, a probability in half precision has no digits left for its logit.
            least_high = np.asarray(high * (1 - tolerances.score / 16) - self.error, np.float32)
            errors = np.maximum(
                _logit(least_high, self.error) - _logit(low + np.float32(self.error), self.error), 0
            )
            errors[high < min(READABLE * self.error, 0.05)] = np.nan
        errors[np.isnan(expected) != np.isnan(actual)] = np.inf
        return np.asarray(errors)


def _score_factors(side: HeadTable) -> Floats:
    head, channels = side.head, channels_first(side.tensor[None], side.head)
    if head.scores == "probabilities":
        return channels[0, head.span("objectness", "classes")].T
    with np.errstate(all="ignore"):
        objectness = NUMPY.elementwise("Sigmoid", channels[:, head.span("objectness")])
        classes = class_probabilities(channels[:, head.span("classes")], head, NUMPY)
    return np.hstack([objectness[0].T, classes[0].T])


def _logit(probability: Floats, error: float) -> Floats:
    bounded = np.clip(probability, np.float32(error / 2), np.float32(1 - SIGMOID_ERROR))
    return np.asarray(np.log(bounded / (1 - bounded)))


def _compare(images: Sequence[_ImagePair], levels: Sequence[Level], tolerances: Tolerances) -> HeadDifference:
    columns = images[0].columns
    medians, counts, worst = np.zeros((3, len(levels), len(columns)), np.float32)
    for index, level in enumerate(levels):
        for part in blocks(len(columns), len(images) * (level.rows.stop - level.rows.start)):
            errors = np.vstack([image.logit_errors(level.rows, part, tolerances) for image in images])
            errors = np.sort(np.ascontiguousarray(errors.T), axis=1)  # NaN comes last
            count = np.count_nonzero(~np.isnan(errors), axis=1)
            ranks = np.stack(
                [np.where(count < FEWEST_VALUES, 0, (count - 1) // 2), np.maximum(count - 1, 0)], 1
            )
            medians[index, part], worst[index, part] = np.nan_to_num(np.take_along_axis(errors, ranks, 1)).T
            counts[index, part] = count

    enough = counts >= FEWEST_VALUES
    typical = float(np.median(medians[enough])) if enough.any() else 0
    least = TYPICAL_SHARE * tolerances.logit
    limit = least if typical > least else np.clip(WORST_OVER_TYPICAL * typical, least, tolerances.logit)
    if images[0].labelled:
        # Which of the last rows a head returns is chance, and a rare class has only those.
        differs = (medians > tolerances.logit) & (
            counts >= (FEWEST_VALUES if not tolerances.score_step else np.inf)
        )
    else:
        differs = medians > np.where(enough, limit, FAR * tolerances.logit)
    if not (tolerances.tail_share or images[0].labelled):
        medians = np.where(differs, medians, worst)
        differs |= worst > FAR * tolerances.logit
    wrong_levels = [level.name for level, wrong in zip(levels, differs, strict=True) if wrong.any()]
    return HeadDifference(
        classes=tuple(columns[differs.any(0)].tolist()),
        levels=tuple(wrong_levels) if len(wrong_levels) < len(levels) else (),
        logits=float(medians[differs].max(initial=0)),
        parts=tuple(_differing_parts(images, levels, tolerances)),
        unread=tuple(index for index in columns[~counts.any(0)].tolist() if index != OBJECTNESS),
    )


def _differing_parts(
    images: Sequence[_ImagePair], levels: Sequence[Level], tolerances: Tolerances
) -> Iterator[str]:
    wrong_levels: dict[str, dict[str, None]] = {}
    # Most of a level's best anchors must be close. Without a tail, none at all may be far off either.
    tests = [
        (BEST_SHARE, tolerances, 0.5),
        *([] if tolerances.tail_share else [(1, _widened(tolerances), 1)]),
    ]
    for level, (share, limits, least) in product(levels, tests):
        verdicts = [_close_parts(image, level, share, limits) for image in images]
        for part in verdicts[0]:
            if np.concatenate([verdict[part] for verdict in verdicts]).mean() < least:
                wrong_levels.setdefault(part, {})[level.name] = None
    for part, names in wrong_levels.items():
        yield part.replace("_", " ") + (f" at {' and '.join(names)}" if len(names) < len(levels) else "")


def _widened(tolerances: Tolerances) -> Tolerances:
    sizes = {name: FAR * getattr(tolerances, name) for name in ("score", "box_px", "box_share")}
    return replace(tolerances, **sizes)


def _close_parts(image: _ImagePair, level: Level, share: float, tolerances: Tolerances) -> dict[str, Mask]:
    """Returns, for that share of the level's best anchors, whether each one's box and extras are close."""
    rows = np.arange(level.rows.start, level.rows.stop)
    if share < 1:
        rows = rows[
            np.argsort(-image.expected.best_scores[rows])[: max(FEWEST_VALUES, int(share * len(rows)))]
        ]
    boxes = image.expected.boxes_xyxy[rows]
    with np.errstate(all="ignore"):
        close = np.abs(boxes - image.actual.boxes_xyxy[rows]) <= corner_slack(boxes, tolerances)
        parts: dict[str, Mask] = {"boxes": np.asarray(close.all(1))}
        for name, values in image.expected.extras.items():
            if name in image.actual.extras and image.actual.extras[name].shape == values.shape:
                parts[name] = close_extras(
                    name, values[rows], image.actual.extras[name][rows], boxes, tolerances
                )
    return {part: close | ~well_formed(boxes) for part, close in parts.items()}
