"""`fuse`: one COCO results file from several models'."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import get_args

import numpy as np

from deploytool.boxes.fusion import Scoring, fuse_boxes
from deploytool.boxes.geometry import Doubles, Indices, area
from deploytool.data.results import Result, read_results
from deploytool.drafts import write_atomically
from deploytool.errors import InputError
from deploytool.files import PathLike, refuse_to_overwrite, require_suffix
from deploytool.mismatch.check import among, refuse
from deploytool.mismatch.forms import not_sized
from deploytool.mismatch.sets import BoxSet, of_results, ranked
from deploytool.ownership import require_replaceable_results, sealed_json
from deploytool.spec.options import require_choice

MOST_IN_A_GROUP = 20_000  # the work grows with its square
LIGHTEST, HEAVIEST = 1e-6, 1e6


@dataclass(frozen=True)
class Member:
    path: Path
    weight: float
    boxes: int
    used: int  # the others have no area, or too low a score
    images: int  # in which it has a box


@dataclass(frozen=True)
class Fusion:
    path: Path
    members: tuple[Member, ...]
    iou: float
    scoring: Scoring
    images: int
    boxes: int
    warnings: tuple[str, ...]


def fuse(
    results: PathLike | Sequence[PathLike],
    output: PathLike,
    *,
    weights: Sequence[float] | None = None,
    iou: float = 0.55,
    min_score: float = 0,
    scoring: Scoring = "avg",
    check: bool = True,
) -> Fusion:
    """Weighted boxes fusion of COCO results files, which have one of the `weights` each.

    With `check`, files that differ in their form, their ids or their images are refused.
    """
    paths = list(map(Path, [results] if isinstance(results, str | os.PathLike) else results))
    path, weights = Path(output), [1.0] * len(paths) if weights is None else weights
    _require_sense(len(paths), weights, iou, min_score)
    require_choice("scoring", scoring, get_args(Scoring))
    require_suffix(path, "-o", ".json")
    refuse_to_overwrite([path], paths)
    require_replaceable_results(path)
    files = list(map(read_results, paths))
    sets = of_results([(f"'{source}'", file) for source, file in zip(paths, files, strict=True)])
    usable = [
        boxes[(boxes.scores >= min_score) & (boxes.scores > 0) & (area(boxes.boxes_xyxy) > 0)]
        for boxes in sets
    ]
    pool = _pooled(usable)
    if np.unique(pool.groups, return_counts=True)[1].max(initial=0) > MOST_IN_A_GROUP:
        raise InputError(
            f"one image has over {MOST_IN_A_GROUP} boxes of one category",
            hint="--min-score, or results after NMS",
        )
    if check:
        _require_alike(sets)

    models = np.repeat(np.arange(len(usable)), list(map(len, usable)))
    fused = fuse_boxes(pool.boxes_xyxy, pool.scores, pool.groups, models, np.array(weights), iou, scoring)
    rows = _as_results(pool, *fused)
    write_atomically(path, sealed_json(json.dumps(rows, separators=(",", ":")).encode()))
    members = (
        Member(source, weight, len(boxes), len(used), len(np.unique(boxes.images)))
        for source, weight, boxes, used in zip(paths, weights, sets, usable, strict=True)
    )
    warnings = (
        f"only boxes are fused, so the masks or keypoints in '{source}' are left out"
        for source, file in zip(paths, files, strict=True)
        if file.has_extras
    )
    return Fusion(path, tuple(members), iou, scoring, len(pool.image_ids), len(rows), tuple(warnings))


def _require_sense(files: int, weights: Sequence[float], iou: float, min_score: float) -> None:
    if not files:
        raise InputError("there is nothing to fuse", hint="a COCO results file for each model")
    if len(weights) != files or not all(LIGHTEST <= each <= HEAVIEST for each in weights):
        raise InputError(
            f"--weights needs a number from {LIGHTEST:g} to {HEAVIEST:g} for each of the {files} files",
            hint=f"--weights {','.join(['2', *['1'] * (files - 1)])}",
        )
    for name, value in (("--iou", iou), ("--min-score", min_score)):
        if not 0 <= value < 1:
            raise InputError(f"{name} should be at least 0 and under 1, got {value}", hint="another value")


def _pooled(sets: Sequence[BoxSet]) -> BoxSet:
    return replace(
        sets[0],
        images=np.concatenate([boxes.images for boxes in sets]),
        categories=np.concatenate([boxes.categories for boxes in sets]),
        boxes_xyxy=np.concatenate([boxes.boxes_xyxy for boxes in sets]),
        scores=np.concatenate([boxes.scores for boxes in sets]),
    )


def _require_alike(sets: Sequence[BoxSet]) -> None:
    """Files in other terms would be joined, not fused. Any unit will do that all of them share."""
    refuse(among(sets))
    for boxes in sets:
        refuse(not_sized(ranked(boxes)))


def _as_results(pool: BoxSet, boxes_xyxy: Doubles, scores: Doubles, groups: Indices) -> list[Result]:
    images, categories = np.divmod(groups, max(1, len(pool.category_ids)))
    order = np.lexsort((-scores, images))
    boxes = np.hstack([boxes_xyxy[:, :2], boxes_xyxy[:, 2:] - boxes_xyxy[:, :2]]).round(9)
    return [
        {
            "image_id": pool.image_ids[image],
            "category_id": pool.category_ids[kind],
            "bbox": box,
            "score": score,
        }
        for image, kind, box, score in zip(
            *(each[order].tolist() for each in (images, categories, boxes, scores)), strict=True
        )
    ]
