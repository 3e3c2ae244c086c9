"""Predictions as COCO JSON, YOLO text or pictures."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, get_args

import numpy as np

from deploytool.analysis.prediction import ImagePrediction, Predictions
from deploytool.boxes.detections import Detections
from deploytool.boxes.geometry import outlines
from deploytool.drafts import Drafts
from deploytool.files import PathLike
from deploytool.ownership import sealed_json
from deploytool.reports.destination import Format, checked_paths
from deploytool.reports.pictures import picture
from deploytool.spec.options import require_choice


def save_predictions(predictions: Predictions, output: PathLike, format: Format = "coco") -> None:
    """`coco` writes one file. `yolo` and `images` write a file per image into a folder.

    It replaces only its own earlier output, and otherwise writes nothing.
    """
    require_choice("format", format, get_args(Format))
    images = predictions.images
    paths = checked_paths(Path(output), format, [image.file for image in images], predictions.inputs)
    with Drafts() as drafts:
        if format == "coco":
            drafts.write(paths[0], sealed_json(to_coco(predictions).encode()))
        else:
            contents = (
                _yolo(image).encode() if format == "yolo" else picture(image, predictions.class_name)
                for image in images
            )
            drafts.write_listed(zip(paths, contents, strict=True))


def to_coco(predictions: Predictions) -> str:
    ids = predictions.category_ids
    return json.dumps(
        [
            {
                "image_id": image.image_id,
                "category_id": ids[kind] if ids else kind,
                # Unrounded, since a tie that rounding makes would move AP.
                "bbox": [left, top, right - left, bottom - top],
                "score": score,
                **_coco_extras(image, row),
            }
            for image in predictions.images
            for row, ((left, top, right, bottom), score, kind) in enumerate(_rows(image.detections.upright()))
            if not ids or ids[kind] is not None
        ]
    )


def _coco_extras(image: ImagePrediction, row: int) -> dict[str, Any]:
    found = image.detections
    extras: dict[str, Any] = {}
    if "keypoints" in found.extras:
        points = found.extras["keypoints"][row].tolist()
        extras["keypoints"] = _rounded([value for point in points for value in [*point, 1][:3]])
    if "angles" in found.extras:
        extras["segmentation"] = [_rounded(outlines(found[[row]].shapes).ravel().tolist())]
    return extras | ({"segmentation": _run_lengths(image, row)} if image.masks else {})


def _run_lengths(image: ImagePrediction, row: int) -> Any:
    return {"size": [image.height, image.width], "counts": image.masks[row].run_lengths()}


def _extras(image: ImagePrediction, row: int) -> dict[str, Any]:
    extras = image.detections.extras
    return {
        **(
            {"keypoints": list(map(_rounded, extras["keypoints"][row].tolist()))}
            if "keypoints" in extras
            else {}
        ),
        **({"angle": round(float(extras["angles"][row]), 6)} if "angles" in extras else {}),
        **({"mask": _run_lengths(image, row)} if image.masks else {}),
    }


def to_document(predictions: Predictions) -> dict[str, Any]:
    return {
        "model": predictions.model,
        "settings": predictions.settings,
        "suppressed_on_host": predictions.suppressed_on_host,
        "warnings": predictions.warnings,
        "caps_reached": predictions.caps_reached,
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
                        **_extras(image, row),
                    }
                    for row, (box, score, kind) in enumerate(_rows(image.detections))
                ],
            }
            for image in predictions.images
        ],
    }


def _rows(found: Detections) -> Iterator[tuple[list[float], float, int]]:
    return zip(found.boxes_xyxy.tolist(), found.scores.tolist(), found.classes.tolist(), strict=True)


def _rounded(coordinates: list[float]) -> list[float]:
    return [round(value, 3) for value in coordinates]


def _yolo(image: ImagePrediction) -> str:
    lines = []
    for row, (_, score, kind) in enumerate(_rows(image.detections)):
        numbers = (f"{value:.6f}" for value in (*_yolo_shape(image, row), score))
        lines.append(" ".join([str(kind), *numbers]) + "\n")
    return "".join(lines)


def _yolo_shape(image: ImagePrediction, row: int) -> list[float]:
    """As YOLO's labels have it for each task, in shares of the picture."""
    found, picture = image.detections[[row]], np.array([image.width, image.height])
    if "angles" in found.extras:
        return list((outlines(found.shapes) / picture).ravel())
    (left, top), (right, bottom) = low, high = found.boxes_xyxy.astype(np.float64).reshape(2, 2) / picture
    if image.masks:
        outline = image.masks[row].outline()
        return (
            list((outline / picture).ravel())
            if len(outline) > 2
            else [left, top, right, top, right, bottom, left, bottom]
        )
    points = found.extras["keypoints"][0] if "keypoints" in found.extras else np.empty((0, 2))
    return [*(low + high) / 2, *high - low, *(points / [*picture, 1][: points.shape[1]]).ravel()]
