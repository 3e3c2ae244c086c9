"""`fuse`: one COCO results file from several models'."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import get_args

import numpy as np

from deploytool.boxes.fusion import Scoring, fuse_boxes
from deploytool.boxes.geometry import Doubles, Indices, area, iou
from deploytool.boxes.ragged import run_starts
from deploytool.data.labels import CocoId
from deploytool.data.results import Result, distinct, places, read_results
from deploytool.drafts import write_atomically
from deploytool.errors import InputError
from deploytool.files import PathLike, refuse_to_overwrite, require_suffix
from deploytool.ownership import require_replaceable_results, sealed_json
from deploytool.spec.options import require_choice

MOST_IN_A_GROUP = 20_000  # the work grows with its square
SAME_BOX_IOU, FEWEST_TO_COMPARE = 0.7, 10
LIGHTEST, HEAVIEST = 1e-6, 1e6


@dataclass(frozen=True)
class Member:
    path: Path
    weight: float
    boxes: int
    used: int  # the others have no area, or too low a score


@dataclass(frozen=True)
class Fusion:
    path: Path
    members: tuple[Member, ...]
    iou: float
    scoring: Scoring
    images: int
    boxes: int
    warnings: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class _Pool:
    """The boxes of all the files."""

    image_ids: Sequence[CocoId]
    category_ids: Sequence[CocoId]
    models: Indices
    images: Indices
    categories: Indices
    boxes_xyxy: Doubles
    scores: Doubles


def fuse(
    results: PathLike | Sequence[PathLike],
    output: PathLike,
    *,
    weights: Sequence[float] | None = None,
    iou: float = 0.55,
    min_score: float = 0,
    scoring: Scoring = "avg",
) -> Fusion:
    """Weighted boxes fusion of COCO results files, which have one of the `weights` each."""
    paths = list(map(Path, [results] if isinstance(results, str | os.PathLike) else results))
    path, weights = Path(output), [1.0] * len(paths) if weights is None else weights
    _require_sense(len(paths), weights, iou, min_score)
    require_choice("scoring", scoring, get_args(Scoring))
    require_suffix(path, "-o", ".json")
    refuse_to_overwrite([path], paths)
    require_replaceable_results(path)
    pool, warnings = _pooled(paths)
    _require_same_ids(pool, paths)

    used = (pool.scores >= min_score) & (pool.scores > 0) & (area(pool.boxes_xyxy) > 0)
    groups = (pool.images * len(pool.category_ids) + pool.categories)[used]
    if np.unique(groups, return_counts=True)[1].max(initial=0) > MOST_IN_A_GROUP:
        raise InputError(
            f"one image has over {MOST_IN_A_GROUP} boxes of one category",
            hint="--min-score, or results after NMS",
        )
    fused = fuse_boxes(
        pool.boxes_xyxy[used], pool.scores[used], groups, pool.models[used], np.array(weights), iou, scoring
    )
    rows = _as_results(pool, *fused)
    write_atomically(path, sealed_json(json.dumps(rows, separators=(",", ":")).encode()))
    members = (
        Member(each, weight, int((pool.models == model).sum()), int((pool.models[used] == model).sum()))
        for model, (each, weight) in enumerate(zip(paths, weights, strict=True))
    )
    return Fusion(path, tuple(members), iou, scoring, len(pool.image_ids), len(rows), warnings)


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


def _pooled(paths: Sequence[Path]) -> tuple[_Pool, tuple[str, ...]]:
    files = list(map(read_results, paths))
    images = list(chain.from_iterable(each.image_ids for each in files))
    categories = list(chain.from_iterable(each.category_ids for each in files))
    image_ids, category_ids = distinct(images), distinct(categories)
    pool = _Pool(
        image_ids,
        category_ids,
        np.repeat(np.arange(len(files)), [len(each.scores) for each in files]),
        places(images, image_ids),
        places(categories, category_ids),
        np.concatenate([each.boxes_xyxy for each in files]),
        np.concatenate([each.scores for each in files]),
    )
    return pool, tuple(
        f"only boxes are fused, so the masks or keypoints in '{path}' are left out"
        for path, each in zip(paths, files, strict=True)
        if each.has_extras
    )


def _require_same_ids(pool: _Pool, paths: Sequence[Path]) -> None:
    """Files that number things differently would be joined, not fused. Each image's best box shows it."""
    order = np.lexsort((-pool.scores, pool.images, pool.models))
    best = order[run_starts((pool.models * len(pool.image_ids) + pool.images)[order])]
    by_model = {int(model): best[pool.models[best] == model] for model in np.unique(pool.models)}
    first = min(by_model, default=0)
    for model, rows in by_model.items():
        both = f"'{paths[first]}' and '{paths[model]}'"
        _, ours, theirs = np.intersect1d(pool.images[by_model[first]], pool.images[rows], return_indices=True)
        ours, theirs = by_model[first][ours], rows[theirs]
        if not len(ours) and min(len(rows), len(by_model[first])) >= FEWEST_TO_COMPARE:
            raise InputError(f"{both} have no image_id in common", hint="results for the same images")
        same_box = iou(pool.boxes_xyxy[ours], pool.boxes_xyxy[theirs]) > SAME_BOX_IOU
        agree = (pool.categories[ours] == pool.categories[theirs])[same_box]
        if len(agree) >= FEWEST_TO_COMPARE and agree.mean() < 0.25:
            raise InputError(
                f"{both} number their categories differently",
                f"where both have the same best box, they agree on its category in {agree.sum()} of "
                f"{len(agree)} images",
                hint="deploytool predict with the same --labels for each model",
            )


def _as_results(pool: _Pool, boxes_xyxy: Doubles, scores: Doubles, groups: Indices) -> list[Result]:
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
