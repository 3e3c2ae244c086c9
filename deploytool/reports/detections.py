"""Predictions as COCO JSON, YOLO text or pictures."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np

from deploytool.analysis.prediction import ImagePrediction, Predictions
from deploytool.errors import InputError
from deploytool.files import PathLike, refuse_to_overwrite, spare_models, write_atomically
from deploytool.reports.pictures import picture
from deploytool.spec.options import require_choice

Format = Literal["coco", "yolo", "images"]


def save_predictions(predictions: Predictions, output: PathLike, format: Format = "coco") -> None:
    """`coco` writes one file. `yolo` and `images` write a file per image into a folder."""
    require_choice("format", format, get_args(Format))
    root, inputs = Path(output), predictions.inputs
    if format == "coco":
        refuse_to_overwrite([root], inputs)
        spare_models(root)
        write_atomically(root, to_coco(predictions).encode())
        return
    paths = [
        root / Path(image.file.name).with_suffix(".txt" if format == "yolo" else ".png")
        for image in predictions.images
    ]
    refuse_to_overwrite(paths, inputs)
    _refuse_collisions(paths, predictions)
    for path, image in zip(paths, predictions.images, strict=True):
        write_atomically(
            path, _yolo(image).encode() if format == "yolo" else picture(image, predictions.class_name)
        )


def to_coco(predictions: Predictions) -> str:
    ids = predictions.category_ids
    return json.dumps(
        [
            {
                "image_id": image.image_id,
                "category_id": ids[kind] if ids else kind,
                "bbox": _rounded([left, top, right - left, bottom - top]),
                "score": round(score, 6),
            }
            for image in predictions.images
            for (left, top, right, bottom), score, kind in _rows(image)
        ]
    )


def to_document(predictions: Predictions) -> dict[str, Any]:
    return {
        "model": predictions.model,
        "settings": predictions.settings,
        "suppressed_on_host": predictions.suppressed_on_host,
        "warnings": predictions.warnings,
        "images": [
            {
                "file": image.file.name,
                "image_id": image.image_id,
                "width": image.width,
                "height": image.height,
                "detections": [
                    {
                        "xyxy": _rounded(box),
                        "score": round(score, 6),
                        "class_index": kind,
                        "name": predictions.class_name(kind) if predictions.settings.names else None,
                    }
                    for box, score, kind in _rows(image)
                ],
            }
            for image in predictions.images
        ],
    }


def _rows(image: ImagePrediction) -> Iterator[tuple[list[float], float, int]]:
    found = image.detections
    return zip(found.boxes_xyxy.tolist(), found.scores.tolist(), found.classes.tolist(), strict=True)


def _rounded(coordinates: list[float]) -> list[float]:
    return [round(value, 3) for value in coordinates]


def _yolo(image: ImagePrediction) -> str:
    lines = []
    for box, score, kind in _rows(image):
        low, high = np.reshape(box, (2, 2)) / (image.width, image.height)
        lines.append(
            " ".join([str(kind), *(f"{value:.6f}" for value in (*(low + high) / 2, *high - low, score))])
            + "\n"
        )
    return "".join(lines)


def _refuse_collisions(paths: list[Path], predictions: Predictions) -> None:
    owners: dict[Path, str] = {}
    for path, image in zip(paths, predictions.images, strict=True):
        if owners.setdefault(path, image.file.name) != image.file.name:
            raise InputError(
                f"'{owners[path]}' and '{image.file.name}' would both be written to '{path}'",
                hint="rename one of them",
            )
