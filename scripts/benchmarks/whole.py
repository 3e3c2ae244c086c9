"""Whole models, timed in turns with the peer's export, the raw model, or themselves unoptimised."""

import json
import tempfile
import time
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np

import deploytool
from benchmarks import BATCHES, IOU, TIMED_ON, WHOLE_MODELS
from benchmarks.contenders import session_for
from deploytool.boxes.geometry import Floats
from deploytool.data.batches import stream
from deploytool.data.images import find_images
from deploytool.reports.text import show, table
from deploytool.spec.preprocess import PRESETS


class Race(NamedTuple):
    work: str
    against: str
    ours: bytes
    theirs: bytes


def races(yolov5: Path, peer: Path, batch: int) -> Iterator[Race]:
    def exported(source: Path, conf: float, optimize: bool = True) -> bytes:
        with tempfile.TemporaryDirectory() as folder:
            return deploytool.export(
                source, Path(folder) / "m.onnx", conf=conf, iou=IOU, optimize=optimize
            ).path.read_bytes()

    for name in WHOLE_MODELS:
        raw, theirs = (peer / f"{name}-{batch}-{kind}.onnx" for kind in ("raw", "nms"))
        yield Race(name, "Ultralytics nms=True", exported(raw, 0.25), theirs.read_bytes())
    yield Race("yolov5n", "the raw model", exported(yolov5, 0.25), yolov5.read_bytes())
    for name, source in (("yolo11n", peer / f"yolo11n-{batch}-raw.onnx"), ("yolov5n", yolov5)):
        yield Race(
            f"{name} at 0.001", "--no-optimize", exported(source, 0.001), exported(source, 0.001, False)
        )


def milliseconds(race: Race, batches: list[Floats], threads: int, repeats: int) -> tuple[float, float]:
    """Per image: the mean over batches of the least time. Other work on the machine only ever adds."""
    runs = [session_for(model, threads) for model in (race.ours, race.theirs)]
    seconds = np.zeros((len(batches), repeats, len(runs)))
    for batch, repeat, (index, run) in product(range(len(batches)), range(repeats), enumerate(runs)):
        start = time.perf_counter()
        run(batches[batch])
        seconds[batch, repeat, index] = time.perf_counter() - start
    ours, theirs = seconds.min(1).mean(0) * 1000 / len(batches[0])
    return ours, theirs


@click.command()
@click.argument("model", type=click.Path(exists=True, path_type=Path))
@click.argument("images", type=click.Path(exists=True, path_type=Path))
@click.argument("peer", type=click.Path(exists=True, path_type=Path))
@click.option("--repeats", default=2)
@click.option("--save", type=click.Path(path_type=Path), help="The ratios as JSON, for the chart.")
def main(model: Path, images: Path, peer: Path, repeats: int, save: Path | None) -> None:
    files = find_images(images)[TIMED_ON]
    times: dict[tuple[str, str], list[tuple[float, float]]] = {}
    for size in BATCHES:
        batches = [
            each.tensor
            for each in stream(files, (640, 640), PRESETS["yolo"], size, None)
            if len(each.files) == size
        ]
        for race, threads in product(races(model, peer, size), (1, 2)):
            times.setdefault(race[:2], []).append(milliseconds(race, batches, threads, repeats))
    settings = [
        f"batch {size}, {threads} thread{'s' * (threads > 1)}" for size, threads in product(BATCHES, (1, 2))
    ]
    rows = [
        [*work, *(f"{ours:.1f} ms, {theirs / ours:.2f}x" for ours, theirs in each)]
        for work, each in times.items()
    ]
    show([f"{len(files)} photos", table(["work", "against", *settings], rows), ""])
    if save:
        ratios = {
            " against ".join(work): [theirs / ours for ours, theirs in each] for work, each in times.items()
        }
        save.write_text(json.dumps({"settings": settings, "ratios": ratios}))


if __name__ == "__main__":
    main()
