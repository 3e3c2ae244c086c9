"""Post-processing alone, on real heads, timed in turns with a peer."""

import time
from collections.abc import Iterator
from pathlib import Path

import click
import cv2
import numpy as np
import onnxruntime

from benchmarks import ANCHORS, CONFS, IOU, METHODS
from benchmarks.contenders import Contender, opencv_hard, opencv_soft, ours, ultralytics
from deploytool.boxes.geometry import Floats
from deploytool.data.batches import stream
from deploytool.data.images import find_images
from deploytool.reports.text import show, table
from deploytool.runtimes.ort import OnnxModel
from deploytool.spec.preprocess import PRESETS
from deploytool.spec.suppression import Suppression


def real_heads(model: Path, images: Path, most: int | None = None) -> list[Floats]:
    """YOLOv5's most confident anchors, in their own order, laid out as [1,84,8400]."""
    network, heads = OnnxModel.load(model), []
    for batch in stream(find_images(images)[:most], (640, 640), PRESETS["yolo"], 1, None):
        rows = next(iter(network.run(batch.tensor).values()))[0]
        scores = rows[:, 5:] * rows[:, 4:5]
        best = np.sort(np.argsort(-scores.max(1))[:ANCHORS])
        heads.append(np.ascontiguousarray(np.hstack([rows[best, :4], scores[best]]).T[None]))
    return heads


def race(contenders: list[Contender], heads: list[Floats], repeats: int) -> tuple[list[float], list[int]]:
    """Per contender: the mean over heads of its median time in ms, and its boxes in all."""
    seconds = np.zeros((len(contenders), len(heads), repeats))
    boxes = np.zeros((len(contenders), len(heads)), int)
    buffer = heads[0].copy()
    for image, head in enumerate(heads):
        for repeat in range(repeats):
            for index, contender in enumerate(contenders):
                buffer[:] = head  # just written, as it is when it comes from the network
                if contender.takes_corners:
                    buffer[:, :2] = head[:, :2] - head[:, 2:4] / 2
                    buffer[:, 2:4] = head[:, :2] + head[:, 2:4] / 2
                start = time.perf_counter()
                boxes[index, image] = contender.run(buffer)
                seconds[index, image, repeat] = time.perf_counter() - start
    return (np.median(seconds, 2).mean(1) * 1000).tolist(), boxes.sum(1).tolist()


def peers_of(spec: Suppression, embedded: Contender) -> Iterator[Contender]:
    if spec.nms == "hard":
        yield from (embedded, opencv_hard(spec))
    elif spec.conf == max(CONFS):
        yield embedded
    else:
        yield from (opencv_soft(spec, call_per_class) for call_per_class in (False, True))


@click.command()
@click.argument("model", type=click.Path(exists=True, path_type=Path))
@click.argument("images", type=click.Path(exists=True, path_type=Path))
@click.argument("peer", type=click.Path(exists=True, path_type=Path))
@click.option("--threads", default=1)
@click.option("--repeats", default=7)
def main(model: Path, images: Path, peer: Path, threads: int, repeats: int) -> None:
    cv2.setNumThreads(threads)
    heads, rows = real_heads(model, images), []
    for conf in CONFS:
        embedded = ultralytics((peer / f"conf-{conf}.onnx").read_bytes(), threads)
        for spec in (Suppression(nms=method, conf=conf, iou=IOU) for method in METHODS):
            for other in peers_of(spec, embedded):
                times, boxes = race([ours(spec, threads), other], heads, repeats)
                figures = [*(f"{ms:.3f}" for ms in times), f"{times[1] / times[0]:.2f}x", *boxes]
                rows.append([conf, spec.nms, other.name, *figures])
    headers = ["conf", "method", "peer", "our ms", "peer's ms", "speed", "our boxes", "peer's boxes"]
    show(
        [
            f"{len(heads)} heads, ONNX Runtime {onnxruntime.__version__}, {threads} thread(s)",
            table(headers, rows),
            "",
        ]
    )


if __name__ == "__main__":
    main()
