"""Whole commands beside their peers, and the memory that the export of a large model takes."""

import subprocess
import sys
import tempfile
from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path

import click
import numpy as np
import onnx

import deploytool
from benchmarks.gate import seconds
from benchmarks.memory import cost_of
from deploytool.reports.text import show, table

Command = Sequence[object]
LARGE_BYTES = 250_000_000
LOADER = """
from deploytool.data.batches import stream
from deploytool.data.images import find_images
from deploytool.spec.preprocess import PRESETS

def load_data():
    for batch in stream(find_images({images!r}), (640, 640), PRESETS["yolo"], 1, None):
        yield {{"images": batch.tensor}}
"""


def run(command: Command, folder: Path) -> None:
    subprocess.run(list(map(str, command)), cwd=folder, check=True, capture_output=True)


def races(
    model: Path, images: Path, peer: Path, folder: Path
) -> list[tuple[str, str, Command, Command, int]]:
    """The work, the peer, the two commands, and how often to run them."""
    ours, own, tools = Path(sys.executable).with_name("deploytool"), Path(sys.executable).parent, peer.parent
    raw, checkpoint = peer / "yolo11n-1-raw.onnx", folder / "yolo11n.pt"
    checkpoint.write_bytes((peer / checkpoint.name).read_bytes())
    export = [ours, "export", raw, "-o", "ours.onnx"]
    deploytool.export(model, folder / "out.onnx")
    deploytool.export(model, folder / "dense.onnx", optimize=False)
    deploytool.record(model, images, folder / "raw.rec")
    (folder / "loader.py").write_text(LOADER.format(images=str(images)))
    # Polygraphy compares tensors, so its reference has to be an export too. It takes one model at a time.
    both = " && ".join(
        f"{own / 'polygraphy'} run {name} --onnxrt --data-loader-script loader.py {results} --atol 1e9"
        for name, results in (("dense.onnx", "--save-outputs a.json"), ("out.onnx", "--load-outputs a.json"))
    )
    return [
        (
            "export",
            "trtyolo-export",
            export,
            [tools / "venv/bin/trtyolo-export", "-i", raw, "-o", "a.onnx"],
            7,
        ),
        (
            "export",
            "yolo export",
            export,
            [Path.cwd() / ".venv-peers/bin/yolo", "export", f"model={checkpoint}", "format=onnx", "nms=True"],
            5,
        ),
        (
            "verify",
            "polygraphy run",
            [ours, "verify", "raw.rec", "out.onnx", "--images", images],
            ["sh", "-c", both],
            3,
        ),
        ("--help", "import click", [ours, "--help"], [sys.executable, "-c", "import click"], 21),
    ]


def enlarged(source: Path, path: Path) -> Path:
    """With 1x1 convolutions after its last pooling, of as many weights as a large model has."""
    model, rng, width = onnx.load(source), np.random.default_rng(0), 1536
    place, pool = [(place, node) for place, node in enumerate(model.graph.node) if node.op_type == "MaxPool"][
        -1
    ]
    channels = next(
        each.dims[1] // 4
        for node in model.graph.node[place:]
        if node.op_type == "Conv"
        for each in model.graph.initializer
        if each.name == node.input[1]
    )
    widths = [channels, *[width] * round(LARGE_BYTES / 4 / width**2), channels]
    names = [*(f"large{index}" for index in range(len(widths) - 1)), pool.output[0]]
    pool.output[0] = names[0]
    for index, (inputs, outputs) in enumerate(pairwise(widths)):
        weights = rng.standard_normal((outputs, inputs, 1, 1), np.float32) / np.float32(inputs**0.5)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, f"weights{index}"))
        model.graph.node.insert(
            place + 1 + index,
            onnx.helper.make_node("Conv", [names[index], f"weights{index}"], [names[index + 1]]),
        )
    onnx.save(model, path)
    return path


@click.command()
@click.argument("model", type=click.Path(exists=True, resolve_path=True, path_type=Path))
@click.argument("images", type=click.Path(exists=True, resolve_path=True, path_type=Path))
@click.argument("peer", type=click.Path(exists=True, resolve_path=True, path_type=Path))
def main(model: Path, images: Path, peer: Path) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder, rows = Path(name), []
        for work, other, *commands, repeats in races(model, images, peer, folder):
            ours, theirs = seconds(
                {str(each): partial(run, each, folder) for each in commands}, repeats
            ).values()
            rows.append([work, other, f"{ours:.3f}", f"{theirs:.3f}", f"{theirs / ours:.2f}x"])
        large = enlarged(model, folder / "large.onnx")
        size, (peak, _) = (
            large.stat().st_size / 1e6,
            cost_of("export", large, folder / "large-out.onnx", shows="optimized"),
        )
    show([table(["command", "peer", "our seconds", "peer's seconds", "speed"], rows)])
    show([f"export of {size:.0f} MB peaks at {peak:.0f} MB, {peak / size:.1f} times that", ""])


if __name__ == "__main__":
    main()
