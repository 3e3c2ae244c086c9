"""`tune` beside a run of the model and of pycocotools for each setting, and its memory on 5000 images."""

import contextlib
import io
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import deploytool
from deploytool.reports.text import show, table

MANY = 5000
PEAK = """
import sys, deploytool
from benchmarks.memory import megabytes
deploytool.tune(*sys.argv[1:])
print(megabytes("VmHWM"))
"""


def one_pass(model: Path, images: Path, labels: Path, results: Path) -> float:
    deploytool.save_predictions(deploytool.predict(model, images, labels=labels), results)
    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO(labels)
        evaluation = COCOeval(truth, truth.loadRes(str(results)), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return float(evaluation.stats[0])


def side_by_side(model: Path, images: Path, labels: Path, folder: Path) -> list[str]:
    """`tune` runs again after every tenth pass. The exports are not timed."""
    ours, theirs, gap = [], 0.0, 0.0
    results = deploytool.tune(model, images, labels).results
    for place, each in enumerate(results):
        exported = deploytool.export(model, folder / "out.onnx", **each.suppression.in_effect()).path
        start = time.perf_counter()
        gap = max(gap, abs(one_pass(exported, images, labels, folder / "results.json") - each.ap))
        theirs += time.perf_counter() - start
        if place % 10 == 5:
            start = time.perf_counter()
            deploytool.tune(model, images, labels)
            ours.append(time.perf_counter() - start)
    mean = sum(ours) / len(ours)
    return [
        model.name,
        str(len(results)),
        f"{mean:.1f}",
        f"{theirs:.0f}",
        f"{theirs / mean:.1f}x",
        f"{gap:.0e}",
    ]


def repeated(images: Path, labels: Path, folder: Path) -> Path:
    """Links to the images, over and over, with their labels."""
    coco = json.loads(labels.read_text())
    sources = [coco["images"][id_ % len(coco["images"])] for id_ in range(MANY)]
    for id_, image in enumerate(sources):
        (folder / f"{id_}.jpg").symlink_to(images / image["file_name"])
    coco["images"] = [image | {"id": id_, "file_name": f"{id_}.jpg"} for id_, image in enumerate(sources)]
    coco["annotations"] = [
        each | {"image_id": id_}
        for id_, image in enumerate(sources)
        for each in coco["annotations"]
        if each["image_id"] == image["id"]
    ]
    (folder / "labels.json").write_text(json.dumps(coco))
    return folder / "labels.json"


@click.command()
@click.argument("model", type=click.Path(exists=True, resolve_path=True, path_type=Path))
@click.argument("images", type=click.Path(exists=True, resolve_path=True, path_type=Path))
@click.option("--memory/--no-memory", default=True)
def main(model: Path, images: Path, memory: bool) -> None:
    """IMAGES is a folder with an instances.json."""
    labels = images / "instances.json"
    with tempfile.TemporaryDirectory() as name:
        headers = ["model", "settings", "tune, s", "a pass each, s", "speed", "largest gap in AP"]
        show([table(headers, [side_by_side(model, images, labels, Path(name))])])
        if memory:
            many, start = repeated(images, labels, Path(name)), time.perf_counter()
            peak = float(subprocess.check_output([sys.executable, "-c", PEAK, model, name, many]))
            show([f"{MANY} images: {peak:.0f} MB at the peak, {time.perf_counter() - start:.0f} s", ""])


if __name__ == "__main__":
    main()
