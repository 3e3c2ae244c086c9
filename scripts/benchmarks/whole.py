"""Whole models, timed in turns with the peer's export, the raw model, or themselves unoptimised."""

import json
import tempfile
import time
from collections.abc import Iterator, Mapping
from itertools import product
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np

import deploytool
from benchmarks import BATCHES, CANDIDATES, CLASSES, IOU, TIMED_ON, WHOLE_MODELS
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
    photos: list[Floats]


def races(yolov5: Path, peer: Path, batch: int, photos: Mapping[str, list[Floats]]) -> Iterator[Race]:
    def exported(source: Path, conf: float, optimize: bool = True) -> bytes:
        with tempfile.TemporaryDirectory() as folder:
            return deploytool.export(
                source, Path(folder) / "m.onnx", conf=conf, iou=IOU, optimize=optimize
            ).path.read_bytes()

    for name in WHOLE_MODELS:
        raw, theirs = (peer / f"{name}-{batch}-{kind}.onnx" for kind in ("raw", "nms"))
        yield Race(name, "Ultralytics nms=True", exported(raw, 0.25), theirs.read_bytes(), photos[name])
        if name == WHOLE_MODELS[0]:
            yield Race(
                f"{name}, contrast as it is",
                "Ultralytics nms=True",
                exported(raw, 0.25),
                theirs.read_bytes(),
                photos["yolov5n"],
            )
    yield Race("yolov5n", "the raw model", exported(yolov5, 0.25), yolov5.read_bytes(), photos["yolov5n"])
    for name, source in (("yolo11n", peer / f"yolo11n-{batch}-raw.onnx"), ("yolov5n", yolov5)):
        yield Race(
            f"{name} at 0.001",
            "--no-optimize",
            exported(source, 0.001),
            exported(source, 0.001, False),
            photos["yolov5n"],
        )


def with_usual_candidates(model: Path, photos: list[Floats], classes: int) -> list[Floats]:
    """An untrained model finds nothing in most photos and thousands of boxes in a few, by their contrast.

    So each photo's is set to give about as many as a trained model finds.
    """
    run, results = session_for(model.read_bytes(), 2), []
    for photo in photos:
        low, high = 0.0, 4.0
        for _ in range(10):
            gain = (low + high) / 2
            image = (photo - photo.mean()) * np.float32(gain) + photo.mean()
            found = np.count_nonzero(run(image)[0, 4 : 4 + classes].max(0) > 0.25)
            if abs(found - CANDIDATES) <= CANDIDATES / 6:
                break
            low, high = (gain, high) if found < CANDIDATES else (low, gain)
        results.append(image)
    return results


def milliseconds(race: Race, size: int, threads: int, repeats: int) -> tuple[float, float]:
    """Per image: the mean over batches of the least time. Other work on the machine only ever adds."""
    batches = [
        np.concatenate(race.photos[start : start + size])
        for start in range(0, len(race.photos) - size + 1, size)
    ]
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
    plain = [each.tensor for each in stream(files, (640, 640), PRESETS["yolo"], 1, None)]
    photos = {"yolov5n": plain} | {
        name: with_usual_candidates(peer / f"{name}-1-raw.onnx", plain, CLASSES) for name in WHOLE_MODELS
    }
    times: dict[tuple[str, str], list[tuple[float, float]]] = {}
    for size in BATCHES:
        for race, threads in product(races(model, peer, size, photos), (1, 2)):
            times.setdefault(race[:2], []).append(milliseconds(race, size, threads, repeats))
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
