"""Predictions as COCO JSON, YOLO text or pictures."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np

from deploytool.analysis.prediction import ImagePrediction, Predictions
from deploytool.boxes.detections import Detections
from deploytool.boxes.geometry import outlines
from deploytool.drafts import Drafts, write_atomically
from deploytool.errors import InputError
from deploytool.files import PathLike, read_text, refuse_to_overwrite, spare_other_kinds
from deploytool.reports.pictures import picture
from deploytool.spec.options import require_choice

Format = Literal["coco", "yolo", "images"]


def save_predictions(predictions: Predictions, output: PathLike, format: Format = "coco") -> None:
    """`coco` writes one file. `yolo` and `images` write a file per image into a folder."""
    require_choice("format", format, get_args(Format))
    root, inputs = Path(output), predictions.inputs
    if format == "coco":
        refuse_to_overwrite([root], inputs)
        spare_other_kinds(root)
        write_atomically(root, to_coco(predictions).encode())
        return
    paths = [
        root / Path(image.file.name).with_suffix(".txt" if format == "yolo" else ".png")
        for image in predictions.images
    ]
    refuse_to_overwrite(paths, inputs)
    _refuse_collisions(paths, predictions)
    (_spare_labels if format == "yolo" else _spare_photos)(paths, predictions)
    with Drafts() as drafts:
        for path, image in zip(paths, predictions.images, strict=True):
            drafts.write(
                path, _yolo(image).encode() if format == "yolo" else picture(image, predictions.class_name)
            )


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


def _refuse_collisions(paths: list[Path], predictions: Predictions) -> None:
    owners: dict[Path, str] = {}
    for path, image in zip(paths, predictions.images, strict=True):
        if owners.setdefault(path, image.file.name) != image.file.name:
            raise InputError(
                f"'{owners[path]}' and '{image.file.name}' would both be written to '{path}'",
                hint="rename one of them",
            )


def _spare_labels(paths: list[Path], predictions: Predictions) -> None:
    """A row of ours has a score, so one value more than a label's, however long its outline is."""
    for path, image in zip(paths, predictions.images, strict=True):
        row = read_text(path, may_be_empty=True).strip().partition("\n")[0] if path.is_file() else ""
        keypoints = image.detections.extras.get("keypoints", np.empty((0, 0)))
        if row and (len(row.split()) == 5 or (len(row.split()) - math.prod(keypoints.shape[1:])) % 2):
            raise InputError(f"'{path}' holds labels, not predictions", hint="another folder for -o")


def _spare_photos(paths: list[Path], predictions: Predictions) -> None:
    folders = {image.file.path.parent.resolve() for image in predictions.images}
    if taken := next((path for path in paths if path.exists() and path.parent.resolve() in folders), None):
        raise InputError(
            f"writing '{taken}' would overwrite a file among the images", hint="another folder for -o"
        )
