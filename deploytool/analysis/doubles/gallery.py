"""The pairs and the images that are worth a look."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import numpy as np

from deploytool.analysis.doubles.results import Box, Example, Scene
from deploytool.analysis.doubles.sources import Seen
from deploytool.boxes.detections import Detections
from deploytool.boxes.geometry import Floats, area
from deploytool.boxes.pairs import CAUSES, NO_CAUSE, Cause, Pairs

Score = TypeVar("Score", float, Floats)
EXAMPLES, SCENES = 6, 6
BOXES_IN_AN_EXAMPLE, BOXES_IN_A_SCENE = 4, 300


@dataclass(frozen=True, eq=False)
class Stage:
    """One image before or after suppression."""

    boxes: Detections  # in the picture
    pairs: Pairs

    @property
    def count(self) -> int:
        return int((self.pairs.causes != NO_CAUSE).sum())


class Gallery:
    def __init__(self, name: Callable[[int], str]) -> None:
        self._name = name
        self.examples: dict[Cause, list[Example]] = defaultdict(list)
        self.scenes: list[Scene] = []

    def add(self, seen: Seen, before: Stage, after: Stage, lost: Sequence[Box]) -> None:
        image, path = seen.file.name, seen.file.path if seen.file.path != Path() else None
        for cause in CAUSES:
            stage = after if len(after.pairs.of(cause)) else before
            if len(stage.pairs.of(cause)):
                own = self.examples[cause]
                own.append(Example(image, path, *self._most_telling(stage, cause), survives=stage is after))
                own.sort(
                    key=lambda each: (
                        not each.survives,
                        -_clarity(cause, *(box.score or 0 for box in each.boxes[:2])),
                    )
                )
                del own[EXAMPLES:]
        if before.count or lost:
            paired = after.pairs.causes != NO_CAUSE
            doubled = np.union1d(after.pairs.better[paired], after.pairs.worse[paired])
            shown = (self._boxes(each.boxes[:BOXES_IN_A_SCENE]) for each in (before, after))
            self.scenes.append(
                Scene(
                    image,
                    path,
                    before.count,
                    after.count,
                    len(before.boxes),
                    len(after.boxes),
                    next(shown),
                    next(shown),
                    tuple(doubled.tolist()),
                    tuple(lost),
                )
            )
            self.scenes.sort(key=lambda each: (-each.surviving_pairs - len(each.lost), -each.pairs))
            del self.scenes[SCENES:]

    def _most_telling(self, stage: Stage, cause: Cause) -> tuple[tuple[Box, ...], float]:
        pairs, scores = stage.pairs, stage.boxes.scores
        own = pairs.of(cause)
        best = own[np.argmax(_clarity(cause, scores[pairs.better[own]], scores[pairs.worse[own]]))]
        rows = [int(pairs.better[best]), int(pairs.worse[best])]
        if cause == "split":
            outer = rows[int(area(stage.boxes.boxes_xyxy[rows]).argmax())]
            members = np.column_stack([pairs.better[own], pairs.worse[own]])
            rows += np.setdiff1d(members[(members == outer).any(1)], rows).tolist()
        return self._boxes(stage.boxes[rows[:BOXES_IN_AN_EXAMPLE]]), float(pairs.iou[best])

    def _boxes(self, found: Detections) -> tuple[Box, ...]:
        rows = zip(found.boxes_xyxy.tolist(), found.classes.tolist(), found.scores.tolist(), strict=True)
        return tuple(
            Box(tuple(round(each, 2) for each in box), self._name(kind), round(score, 4))
            for box, kind, score in rows
        )


def _clarity(cause: Cause, better: Score, worse: Score) -> Score:
    return better - worse if cause == "weak-duplicate" else worse
