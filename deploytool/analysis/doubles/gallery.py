"""The pairs and the images that are worth a look."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import repeat
from pathlib import Path
from typing import TypeVar

import numpy as np

from deploytool.analysis.doubles.labelled import Judged
from deploytool.analysis.doubles.results import Box, Example, Fate, Scene
from deploytool.analysis.doubles.sources import Seen
from deploytool.boxes.detections import Detections
from deploytool.boxes.geometry import Floats, area
from deploytool.boxes.pairs import CAUSES, NEAR, NO_CAUSE, Cause, Stage
from deploytool.boxes.suppress import emitted
from deploytool.spec.suppression import Suppression

Score = TypeVar("Score", float, Floats)
UNJUDGED = repeat(None)
EXAMPLES, SCENES = 6, 6
BOXES_IN_AN_EXAMPLE, BOXES_IN_A_SCENE = 4, 300


class Gallery:
    def __init__(self, name: Callable[[int], str]) -> None:
        self._name = name
        self.examples: dict[Cause, list[Example]] = defaultdict(list)
        self.scenes: list[Scene] = []

    def add(self, seen: Seen, before: Stage, after: Stage, judged: Judged | None) -> None:
        lost, fates = (judged.lost, judged.fates) if judged else ((), UNJUDGED)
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

            self.scenes.append(
                Scene(
                    image,
                    path,
                    before.count,
                    after.count,
                    len(before.boxes),
                    len(after.boxes),
                    self._boxes(before.boxes[:BOXES_IN_A_SCENE], fates),
                    self._boxes(after.boxes[:BOXES_IN_A_SCENE]),
                    tuple(doubled.tolist()),
                    lost,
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
            inner = np.setdiff1d(members[(members == outer).any(1)], [outer])
            distinct, _ = emitted(stage.boxes[inner], Suppression(conf=0, iou=NEAR))
            rows = [outer, *inner[distinct if len(distinct) > 1 else slice(None)].tolist()]
        first = (pairs.better == min(rows[:2])) & (pairs.worse == max(rows[:2]))
        return self._boxes(stage.boxes[rows[:BOXES_IN_AN_EXAMPLE]]), float(pairs.iou[first][0])

    def _boxes(self, found: Detections, fates: Iterable[Fate | None] = UNJUDGED) -> tuple[Box, ...]:
        rows = zip(
            found.boxes_xyxy.tolist(),
            found.classes.tolist(),
            found.scores.tolist(),
            fates,
            strict=False,
        )
        return tuple(
            Box(tuple(round(each, 2) for each in box), self._name(kind), round(score, 4), fate)
            for box, kind, score, fate in rows
        )


def _clarity(cause: Cause, better: Score, worse: Score) -> Score:
    return better - worse if cause == "weak-duplicate" else worse
