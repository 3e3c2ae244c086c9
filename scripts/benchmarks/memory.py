"""The memory that post-processing adds, at a batch of 8 with 8400 candidates each. Linux only."""

import re
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np

import deploytool
from benchmarks import ANCHORS, METHODS
from benchmarks.contenders import HEAD, session_for, spliced_part
from deploytool.reports.text import show, table
from deploytool.spec.suppression import Suppression
from deploytool.spec.targets import Target

TARGETS: tuple[Target, ...] = ("onnxruntime", "portable")  # the others are for a GPU


def megabytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6


def added_by(model: bytes, spread: int) -> float:
    """Every anchor passes, all in one class. `spread` is the side of the square that holds their centres."""
    rng = np.random.default_rng(0)
    head = np.full((8, HEAD.channels, ANCHORS), 1e-6, np.float32)
    for channel, (low, high) in enumerate([(0, spread), (0, spread), (20, 60), (20, 60), (0.3, 1)]):
        head[:, channel] = rng.uniform(low, high, (8, ANCHORS))
    before = megabytes("VmRSS")
    session_for(model, threads=1)(head)
    return megabytes("VmHWM") - before


def in_a_fresh_process(model: bytes, spread: int) -> float:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(added_by, model, spread).result()


def cost_of(command: str, *arguments: Path, shows: str = "", **options: bool) -> tuple[float, float]:
    """Returns the peak MB and the CPU seconds of a whole process that runs one of deploytool's commands.

    `shows` names a field of the result that must be true for the figures to count.
    """
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(_run_command, command, arguments, shows, options).result()


def _run_command(
    command: str, arguments: tuple[Path, ...], shows: str, options: dict[str, bool]
) -> tuple[float, float]:
    result = getattr(deploytool, command)(*arguments, **options)
    assert not shows or getattr(result, shows)
    return megabytes("VmHWM"), time.process_time()


def main() -> None:
    rows = []
    for method in METHODS:
        models = [spliced_part(Suppression(nms=method), target) for target in TARGETS]
        worst = [max(in_a_fresh_process(model, spread) for spread in (10, 5000)) for model in models]
        rows.append([method, *(f"{value:.0f}" for value in worst)])
    show(["MB added, the worse of one cluster and scattered boxes", table(["method", *TARGETS], rows)])


if __name__ == "__main__":
    main()
