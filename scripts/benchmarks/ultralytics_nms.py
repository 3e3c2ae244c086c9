"""Cuts the post-processing out of real `nms=True` exports. Runs in the peers' environment."""

import contextlib
import os
import sys
from pathlib import Path

import onnx
from ultralytics import YOLO

from benchmarks import ANCHORS, CLASSES, CONFS, IOU


def write_tail(conf: float, path: Path) -> None:
    whole = YOLO("yolo11n.yaml").export(format="onnx", nms=True, conf=conf, iou=IOU)
    graph = onnx.shape_inference.infer_shapes(onnx.load(whole)).graph
    (head,) = {
        value.name
        for value in graph.value_info
        if [dim.dim_value for dim in value.type.tensor_type.shape.dim] == [1, 4 + CLASSES, ANCHORS]
    }
    onnx.utils.extract_model(whole, path, [head], [graph.output[0].name])


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    os.chdir(folder)
    with contextlib.redirect_stdout(sys.stderr):
        for each in CONFS:
            write_tail(each, Path(f"conf-{each}.onnx"))
