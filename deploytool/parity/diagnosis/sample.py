"""The images that theories are tried on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from deploytool.boxes.detections import Anchors, Detections
from deploytool.boxes.geometry import Indices
from deploytool.compare.judging import Judgement
from deploytool.compare.matching import match
from deploytool.data.images import ImageFile
from deploytool.data.preprocess import Placement
from deploytool.parity.results import Cause
from deploytool.runs.subject import HeadOutput
from deploytool.spec.suppression import Suppression
from deploytool.spec.tolerances import Tolerances

FEWEST_EXPLAINED = 3  # boxes, on which a theory must hold
# Images, and anchors in all. Those that agree are kept too, because they rule theories out.
ROOM = {"real": (48, 12_000), "tail": (32, 6_000), "excused": (32, 6_000), "same": (16, 3_000)}


@dataclass(frozen=True, eq=False)
class Case:
    file: ImageFile | None  # None for a planted scene
    placement: Placement | None
    expected: Detections
    actual: Detections
    anchors: Anchors | None
    excused: int = 0  # of its unmatched boxes, before any theory

    def leftovers(self, tolerances: Tolerances) -> tuple[Detections, Detections]:
        return match(self.expected, self.actual, tolerances).leftovers(self.expected, self.actual)


@dataclass(frozen=True, eq=False)
class Theory:
    cause: Cause
    # If it is right, the case that this gives has no difference left.
    undo: Callable[[Case], Case]
    spec: Suppression | None = None  # the settings that the candidate then has
    searched: bool = False  # its value is the best of many that were tried, so chance fits it more easily


class Sample:
    def __init__(self, spec: Suppression) -> None:
        self._conf = spec.conf
        self._cases: dict[str, list[Case]] = {kind: [] for kind in ROOM}

    def add(self, file: ImageFile, placement: Placement, judged: Judgement, head: HeadOutput | None) -> None:
        kind = "real" if judged.real else "tail" if judged.tail else "excused" if judged.unmatched else "same"
        kept, (images, rows) = self._cases[kind], ROOM[kind]
        if (
            len(kept) >= images
            or sum(map(_rows, kept)) >= rows
            or (kind == "same" and len(judged.actual) < 2)
        ):
            return
        anchors = None
        if head:
            scores = judged.actual.scores
            floor = 0.8 * max(1e-4, min(self._conf, scores[scores > 0].min(initial=1)))
            anchors = head.above(floor)
            anchors = anchors[np.flatnonzero((anchors.scores > floor).any(1))]
        kept.append(Case(file, placement, judged.expected, judged.actual, anchors, judged.excused))

    def cases(self) -> list[Case]:
        return [case for kept in self._cases.values() for case in kept]

    def differing(self) -> list[Case]:
        return [*self._cases["real"], *self._cases["tail"]] or self._cases["excused"]


def _rows(case: Case) -> int:
    return len(case.actual) + (len(case.anchors.scores) if case.anchors else len(case.expected))


def unmatched(cases: Sequence[Case], tolerances: Tolerances) -> Indices:
    """[cases,2]: the missing boxes and the extra ones."""
    with np.errstate(all="ignore"):
        matched = np.array(
            [len(match(case.expected, case.actual, tolerances).iou) for case in cases], np.intp
        )
    sizes = np.array([(len(case.expected), len(case.actual)) for case in cases], np.intp)
    return sizes.reshape(-1, 2) - matched[:, None]


def count_unmatched(cases: Sequence[Case], tolerances: Tolerances) -> int:
    return int(unmatched(cases, tolerances).sum())
