"""How far rounding moves the candidates of a YOLOv5 model."""

from collections.abc import Iterator
from pathlib import Path

import click
import numpy as np
import onnx

from benchmarks.rounding import quantised, rounded_to_half
from deploytool.boxes.decode import decode_batch
from deploytool.boxes.geometry import Floats
from deploytool.compare.closeness import corner_slack, score_slack
from deploytool.data.batches import stream
from deploytool.data.images import find_images
from deploytool.heads.families import YOLOV5
from deploytool.reports.text import show, table
from deploytool.runtimes.model import Model
from deploytool.runtimes.ort import OnnxModel
from deploytool.runtimes.sources import open_models
from deploytool.spec.options import Request
from deploytool.spec.preprocess import PRESETS
from deploytool.spec.tensors import Precision
from deploytool.spec.tolerances import TOLERANCES

CONF = 0.25


def tensors(images: Path, step: int = 1) -> Iterator[Floats]:
    return (
        batch.tensor for batch in stream(find_images(images)[::step], (640, 640), PRESETS["yolo"], 1, None)
    )


@click.command()
@click.argument("model", type=click.Path(exists=True, path_type=Path))
@click.argument("images", type=click.Path(exists=True, path_type=Path))
def main(model: Path, images: Path) -> None:
    """MODEL is an ONNX file with its TorchScript twin beside it."""
    exact, torch = open_models([model, model.with_suffix(".torchscript")], Request())
    others: dict[Precision, Model] = {
        "fp32": torch,
        "fp16": OnnxModel("fp16", rounded_to_half(onnx.load(model))),
        "int8": OnnxModel("int8", quantised(onnx.load(model), tensors(images, step=8))),
    }
    drifts: dict[Precision, list[Floats]] = {precision: [] for precision in others}
    for tensor in tensors(images):
        raws = [next(iter(each.run(tensor).values())) for each in (exact, *others.values())]
        head = YOLOV5.with_classes(raws[0].shape[2] - 5)
        expected, *rounded = (decode_batch(raw, head)[0] for raw in raws)
        anchor, kind = np.nonzero(expected.scores > CONF)
        scores, boxes = expected.scores[anchor, kind], expected.boxes_xyxy[anchor]
        for precision, actual in zip(others, rounded, strict=True):
            score, corners = (
                np.abs(actual.scores[anchor, kind] - scores),
                np.abs(actual.boxes_xyxy[anchor] - boxes),
            )
            limits = TOLERANCES[precision]
            within = (score <= score_slack(scores, limits)) & (corners <= corner_slack(boxes, limits)).all(1)
            drifts[precision].append(np.stack([score, corners.max(1), within], 1))
    rows = []
    for precision, parts in drifts.items():
        score, corner, within = np.concatenate(parts).T
        figures = (
            f"{value:.2g}" for values in (score, corner) for value in np.percentile(values, [50, 99, 100])
        )
        rows.append([precision, *figures, f"{within.mean():.2%}"])
    headers = [
        "precision",
        "score: median",
        "99%",
        "most",
        "corner px: median",
        "99%",
        "most",
        "within tolerance",
    ]
    show([f"{len(score)} candidates above {CONF}", table(headers, rows)])


if __name__ == "__main__":
    main()
