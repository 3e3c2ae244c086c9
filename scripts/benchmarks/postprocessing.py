"""Post-processing alone, on real heads, with every contender timed in turn on each of them."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
import cv2
import numpy as np
import onnxruntime

from benchmarks import ANCHORS, CLASSES, CONFS, IOU
from deploytool.boxes.geometry import Floats
from deploytool.data.batches import stream
from deploytool.data.images import find_images
from deploytool.graph.select import HeadFacts
from deploytool.graph.splice import postprocessing_alone
from deploytool.heads.families import YOLOV8
from deploytool.reports.text import show, table
from deploytool.runtimes.ort import OnnxModel
from deploytool.spec.head import Head
from deploytool.spec.preprocess import PRESETS
from deploytool.spec.suppression import Suppression

Contender = Callable[[Floats], int]  # post-processes a head and returns the number of boxes
HEAD = Head(**YOLOV8.model_dump(), classes=CLASSES)
PEER = "Ultralytics nms=True"


def real_heads(model: Path, images: Path) -> list[Floats]:
    """YOLOv5's most confident anchors, in their own order, laid out as [1,84,8400]."""
    network, heads = OnnxModel.load(model), []
    for batch in stream(find_images(images), (640, 640), PRESETS["yolo"], 1, None):
        rows = next(iter(network.run(batch.tensor).values()))[0]
        scores = rows[:, 5:] * rows[:, 4:5]
        best = np.sort(np.argsort(-scores.max(1))[:ANCHORS])
        heads.append(np.ascontiguousarray(np.hstack([rows[best, :4], scores[best]]).T[None]))
    return heads


def on_onnxruntime(model: bytes, threads: int, count: Callable[[Any], int]) -> Contender:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or idle contenders steal cores
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    name = session.get_inputs()[0].name
    return lambda head: count(session.run(None, {name: head})[0])


def ours(spec: Suppression, threads: int) -> Contender:
    model = postprocessing_alone(HeadFacts(HEAD, ANCHORS), "onnxruntime", spec, opset=17).model
    return on_onnxruntime(model.SerializeToString(), threads, lambda num_dets: int(num_dets[0, 0]))


def on_the_host(spec: Suppression) -> Contender:
    def run(head: Floats) -> int:
        best = head[0, 4:].max(0)
        passed = np.flatnonzero(best > spec.conf)
        rows = head[0][:, passed].T
        boxes_xywh: Any = np.hstack([rows[:, :2] - rows[:, 2:4] / 2, rows[:, 2:4]])
        scores: Any = best[passed]
        kept = cv2.dnn.NMSBoxesBatched(boxes_xywh, scores, rows[:, 4:].argmax(1), spec.conf, spec.iou)
        return len(kept[: spec.max_det])

    return run


def race(contenders: dict[str, Contender], heads: list[Floats], repeats: int) -> dict[str, tuple[float, int]]:
    """Per contender: the mean over heads of its median time in ms, and its boxes in all."""
    seconds = np.zeros((len(contenders), len(heads), repeats))
    boxes = np.zeros((len(contenders), len(heads)), int)
    buffer = heads[0].copy()
    for image, head in enumerate(heads):
        for repeat in range(repeats):
            for index, (name, run) in enumerate(contenders.items()):
                buffer[:] = head  # just written, as it is when it comes from the network
                if name == PEER:  # with nms=True, its network emits corners
                    buffer[:, :2] = head[:, :2] - head[:, 2:4] / 2
                    buffer[:, 2:4] = head[:, :2] + head[:, 2:4] / 2
                start = time.perf_counter()
                boxes[index, image] = run(buffer)
                seconds[index, image, repeat] = time.perf_counter() - start
    times = np.median(seconds, 2).mean(1) * 1000
    return dict(zip(contenders, zip(times.tolist(), boxes.sum(1).tolist(), strict=True), strict=True))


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
        spec = Suppression(conf=conf, iou=IOU)
        embedded = (peer / f"conf-{conf}.onnx").read_bytes()
        contenders = {
            PEER: on_onnxruntime(embedded, threads, lambda table: int(np.count_nonzero(table[0, :, 4]))),
            "NumPy + cv2.dnn.NMSBoxesBatched": on_the_host(spec),
            "deploytool hard": ours(spec, threads),
        }
        results = race(contenders, heads, repeats)
        for name, (ms, boxes) in results.items():
            rows.append([conf, name, f"{ms:.3f}", f"{results[PEER][0] / ms:.2f}x", boxes])
    title = f"{len(heads)} heads, ONNX Runtime {onnxruntime.__version__}, {threads} thread(s)"
    show([title, table(["conf", "post-processing", "ms per image", "speed", "boxes"], rows)])


if __name__ == "__main__":
    main()
