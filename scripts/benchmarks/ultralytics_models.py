"""Makes Ultralytics' raw and `nms=True` exports of untrained models. Runs in the peers' environment."""

import contextlib
import os
import shutil
import sys
from pathlib import Path

import torch
from ultralytics import YOLO

from benchmarks import ANCHORS, BATCHES, CALIBRATED_ON, CANDIDATES, IOU, WHOLE_MODELS
from benchmarks.untrained import awakened
from deploytool.data.batches import stream
from deploytool.data.images import find_images
from deploytool.spec.preprocess import PRESETS


def write_models(images: Path) -> None:
    batch = next(stream(find_images(images)[CALIBRATED_ON], (640, 640), PRESETS["yolo"], 16, None))
    for name in (name for name in WHOLE_MODELS if not Path(f"{name}-{max(BATCHES)}-nms.onnx").exists()):
        awakened(name, torch.from_numpy(batch.tensor), CANDIDATES / ANCHORS).save(f"{name}.pt")
        for size in BATCHES:
            for kind, options in (("raw", {}), ("nms", {"nms": True, "conf": 0.25, "iou": IOU})):
                written = YOLO(f"{name}.pt").export(format="onnx", batch=size, **options)
                shutil.move(written, f"{name}-{size}-{kind}.onnx")


if __name__ == "__main__":
    folder, photos = map(Path, sys.argv[1:])
    folder.mkdir(parents=True, exist_ok=True)
    os.chdir(folder)
    with contextlib.redirect_stdout(sys.stderr):
        write_models(photos)
