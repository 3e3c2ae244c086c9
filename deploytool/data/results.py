"""COCO results files."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import Field, TypeAdapter
from typing_extensions import NotRequired, TypedDict

from deploytool.boxes.geometry import Doubles, Indices
from deploytool.data.documents import COCO_RESULTS, read_validated
from deploytool.data.labels import Box, CocoId, id_order


class Result(TypedDict):
    image_id: CocoId
    category_id: CocoId
    bbox: Box
    score: Annotated[float, Field(ge=0, le=1e6)]  # a fused one may be over 1


class _Row(Result):
    segmentation: NotRequired[object]
    keypoints: NotRequired[object]


@dataclass(frozen=True, eq=False)
class Results:
    image_ids: Sequence[CocoId]
    category_ids: Sequence[CocoId]
    boxes_xyxy: Doubles
    scores: Doubles
    has_extras: bool


def is_results(path: Path) -> bool:
    return path.suffix.lower() in (".json", ".jsonl", ".ndjson")


def read_results(path: Path) -> Results:
    rows: list[_Row] = read_validated(
        path,
        TypeAdapter(Annotated[list[_Row], Field(fail_fast=True)]),
        COCO_RESULTS,
        hint="a list of objects with image_id, category_id, bbox and score, as deploytool predict writes",
    )
    boxes = np.array([row["bbox"] for row in rows], np.float64).reshape(-1, 4)
    boxes[:, 2:] += boxes[:, :2]
    return Results(
        [row["image_id"] for row in rows],
        [row["category_id"] for row in rows],
        boxes,
        np.array([row["score"] for row in rows], np.float64),
        any(row.get("segmentation") or row.get("keypoints") for row in rows),
    )


def distinct(ids: Iterable[CocoId]) -> list[CocoId]:
    """In order. 7 and "7" are one id, spelled as it first was."""
    return sorted({str(id_): id_ for id_ in reversed(dict.fromkeys(ids))}.values(), key=id_order)


def places(ids: Sequence[CocoId], among: Sequence[CocoId]) -> Indices:
    """-1 for those that are not there."""
    known = {str(id_): place for place, id_ in enumerate(among)}
    each = {id_: known.get(str(id_), -1) for id_ in set(ids)}
    return np.fromiter(map(each.__getitem__, ids), np.intp, len(ids))
