"""The fused kernel beside torchvision's `batched_nms`, on real heads, timed in turns."""

import importlib
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import click
import numpy as np
import torch
from torchvision.ops import batched_nms

from benchmarks import CONFS, IOU, METHODS
from benchmarks.postprocessing import real_heads
from deploytool.data.batches import stream
from deploytool.data.images import find_images
from deploytool.reports.text import show, table
from deploytool.spec.preprocess import PRESETS
from deploytool.spec.suppression import Suppression
from models.detector import Detector
from models.scenes import write_scenes

BATCHES = (1, 16)
Anchors = tuple[torch.Tensor, torch.Tensor, torch.Tensor]  # boxes [B,N,4], best scores [B,N], their classes
Call = Callable[[], Any]


def heads(count: int) -> tuple[str, torch.Tensor]:
    """[count,4+C,N]."""
    if data := os.environ.get("DEPLOYTOOL_TEST_DATA"):
        found = real_heads(Path(data, "models", "yolov5n", "yolov5n.onnx"), Path(data, "coco"), count)
        return "YOLOv5n on COCO photos", torch.from_numpy(np.concatenate(found))
    network = Detector().eval().requires_grad_(False)
    network.load_state_dict(torch.load(Path(__file__).parents[2] / "models" / "weights.pt"))
    with tempfile.TemporaryDirectory() as folder:
        write_scenes(Path(folder), count, seed=3)
        (batch,) = stream(find_images(folder), (256, 256), PRESETS["yolo"], count, None)
    return "the reference detector on generated scenes", network(torch.from_numpy(batch.tensor))


def decoded(head: torch.Tensor) -> Anchors:
    scores, classes = head[:, 4:].max(1)
    boxes = torch.cat([head[:, :2] - head[:, 2:4] / 2, head[:, :2] + head[:, 2:4] / 2], 1)
    return boxes.transpose(1, 2).contiguous(), scores, classes


def peers(anchors: Anchors, spec: Suppression) -> dict[str, Call]:
    """`batched_nms` takes one list of candidates. It is spared both caps, and a split by image."""
    boxes, scores, classes = anchors

    def candidates() -> Anchors:
        image, row = torch.nonzero(scores > spec.conf, as_tuple=True)
        return boxes[image, row], scores[image, row], classes[image, row] * len(scores) + image

    def image_by_image() -> Iterator[torch.Tensor]:
        for image in range(len(scores)):
            (rows,) = torch.nonzero(scores[image] > spec.conf, as_tuple=True)
            yield batched_nms(boxes[image, rows], scores[image, rows], classes[image, rows], spec.iou)

    ready = candidates()
    return {
        "batched_nms, candidates given": lambda: batched_nms(*ready, spec.iou),
        "filter + batched_nms, one call": lambda: batched_nms(*candidates(), spec.iou),
        "filter + batched_nms per image": lambda: list(image_by_image()),
    }


def microseconds(calls: dict[str, Call], repeats: int) -> dict[str, float]:
    """From the call to the end of its work on the GPU. The first round compiles, and is left out."""
    finish: Call = torch.cuda.synchronize if torch.cuda.is_available() else lambda: None
    seconds: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(repeats + 1):
        for name, call in calls.items():
            finish()
            start = time.perf_counter()
            call()
            finish()
            seconds[name].append(time.perf_counter() - start)
    return {name: float(np.median(each[1:])) * 1e6 for name, each in seconds.items()}


def race(head: torch.Tensor, conf: float, repeats: int) -> dict[str, float]:
    fused = importlib.import_module("deploytool.plugins.pytorch").FusedNMS
    anchors = decoded(head)
    ours = {method: fused(method, conf=conf, iou=None if "gaussian" in method else IOU) for method in METHODS}
    calls: dict[str, Call] = {method: partial(nms, *anchors) for method, nms in ours.items()}
    return microseconds(calls | peers(anchors, Suppression(conf=conf, iou=IOU)), repeats)


@click.command()
@click.option("--images", default=64)
@click.option("--repeats", default=9)
def main(images: int, repeats: int) -> None:
    origin, every_head = heads(images)
    on_gpu, rows = torch.cuda.is_available(), []
    for conf, batch in product(CONFS, BATCHES):
        races = [
            race(part.cuda() if on_gpu else part, conf, repeats) for part in torch.split(every_head, batch)
        ]
        times = {name: float(np.mean([each[name] for each in races])) for name in races[0]}
        rows += [[conf, batch, name, f"{us:.0f}", f"{us / times['hard']:.2f}x"] for name, us in times.items()]
    machine = torch.cuda.get_device_name() if on_gpu else "NO GPU, so these times mean nothing"
    show(
        [
            f"{machine}; {images} heads of {origin}",
            table(["conf", "batch", "contender", "µs", "of our hard NMS's time"], rows),
        ]
    )


if __name__ == "__main__":
    main()
