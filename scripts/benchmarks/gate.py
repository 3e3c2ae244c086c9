"""What `verify` costs beyond the inference of its models, in time and in memory."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import click
import numpy as np
import onnxruntime
import torch

import deploytool
from deploytool.data.batches import stream
from deploytool.data.images import find_images
from deploytool.heads.detector import FREE_BATCH
from deploytool.reports.text import show, table
from deploytool.spec.preprocess import PRESETS

PEAK = """
import sys, deploytool
from benchmarks.memory import megabytes
assert deploytool.verify(*sys.argv[1:]).passed
print(megabytes("VmHWM"))
"""


def bare(scripted: Path, exported: Path, batches: list[np.typing.NDArray[np.float32]]) -> None:
    """Loads each model and runs it on tensors that are ready. It reads no image and compares nothing."""
    module = torch.jit.load(scripted).eval()  # type: ignore[no-untyped-call]
    with torch.no_grad(), torch.jit.optimized_execution(False):  # type: ignore[attr-defined]
        for batch in batches:
            for image in batch:
                module(torch.from_numpy(image[None]))
    session = onnxruntime.InferenceSession(exported, providers=["CPUExecutionProvider"])
    for batch in batches:
        session.run(None, {"images": batch})


def tensors(images: Path) -> list[np.typing.NDArray[np.float32]]:
    return [
        batch.tensor for batch in stream(find_images(images), (640, 640), PRESETS["yolo"], FREE_BATCH, None)
    ]


def gate(
    scripted: Path, candidate: Path, images: Path, html: Path | None = None, passes: bool = True
) -> None:
    verdict = deploytool.verify(scripted, candidate, images, conf=0.25, input_shape=[640])
    assert verdict.passed == passes
    if html:
        deploytool.save_reports(verdict, html=html)


def seconds(contenders: dict[str, Callable[[], None]], repeats: int) -> dict[str, float]:
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(repeats):
        for name, run in contenders.items():
            start = time.perf_counter()
            run()
            times[name].append(time.perf_counter() - start)
    return {name: float(np.median(each)) for name, each in times.items()}


def peak_megabytes(model: Path, exported: Path, images: Path, count: int, folder: Path) -> float:
    files, linked = find_images(images), folder / str(count)
    linked.mkdir()
    for index in range(count):
        (linked / f"{index}.jpg").symlink_to(files[index % len(files)].path)
    return float(subprocess.check_output([sys.executable, "-c", PEAK, model, exported, linked]))


@click.command()
@click.argument("model", type=click.Path(exists=True, resolve_path=True, path_type=Path))
@click.argument("images", type=click.Path(exists=True, resolve_path=True, path_type=Path))
@click.option("--repeats", default=3)
@click.option("--memory/--no-memory", default=True)
def main(model: Path, images: Path, repeats: int, memory: bool) -> None:
    """MODEL is an ONNX file with its TorchScript twin beside it."""
    scripted = model.with_suffix(".torchscript")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        exported = deploytool.export(model, folder / "out.onnx").path
        wrong = deploytool.export(model, folder / "wrong.onnx", conf=0.28).path
        peaks = [peak_megabytes(model, exported, images, count, folder) for count in (200, 2000) if memory]
        contenders: dict[str, Callable[[], None]] = {
            "bare inference": partial(bare, scripted, exported, tensors(images)),
            "verify": partial(gate, scripted, exported, images),
            "verify that fails, with a diagnosis": partial(gate, scripted, wrong, images, passes=False),
            "the same, with its HTML page": partial(
                gate, scripted, wrong, images, folder / "report.html", passes=False
            ),
        }
        times = seconds(contenders, repeats)
    rows = [[name, f"{each:.2f}", f"{each / times['bare inference']:.2f}x"] for name, each in times.items()]
    show([table(["work", "seconds", "of bare inference"], rows)])
    if peaks:
        show(["peak memory: {:.0f} MB for 200 images, {:.0f} MB for 2000".format(*peaks), ""])


if __name__ == "__main__":
    main()
