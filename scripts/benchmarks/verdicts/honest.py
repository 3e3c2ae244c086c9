"""False alarms: honest candidates that the gate fails."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxslim
from onnxruntime.transformers.float16 import convert_float_to_float16

import deploytool
from benchmarks.rounding import rounded_to_half
from benchmarks.verdicts.detectors import Trained

CONFS = (0.25, 0.01)
SAMPLES = {4: 4, 40: 2}  # how many of each size, beside all the photos


def listed(photos: Sequence[Path], path: Path) -> Path:
    path.write_text("".join(f"{photo}\n" for photo in photos))
    return path


def run_honest(detector: Trained, data: Path, folder: Path) -> Iterator[dict[str, Any]]:
    """Yields a record for each candidate, threshold and sample."""
    raw, _ = detector.prepare(data, folder)
    candidates = dict(_candidates(detector, raw, folder))
    photos = sorted((data / "coco").glob("*.jpg"))
    rng = np.random.default_rng(list(detector.name.encode()))
    samples = [photos]
    for size, count in SAMPLES.items():
        samples += [
            [photos[index] for index in part]
            for part in rng.permutation(len(photos))[: size * count].reshape(count, -1)
        ]
    for sample in samples:
        images = listed(sample, folder / "photos.txt")
        try:
            verdict = deploytool.verify(raw, list(candidates.values()), images, **detector.options)
        except deploytool.InputError as error:
            if "--min-boxes" not in error.problem:
                raise
            continue  # no face in four photos
        for (variant, conf), comparison in zip(candidates, verdict.comparisons, strict=True):
            yield {
                "variant": variant,
                "conf": conf,
                "photos": len(sample),
                "precision": comparison.precision,
                "findings": [f"{finding.code}: {finding.message}" for finding in comparison.findings],
            }


def _candidates(detector: Trained, raw: Path, folder: Path) -> Iterator[tuple[tuple[str, float], Path]]:
    converted, rounded = folder / "converted.onnx", folder / "rounded.onnx"
    onnx.save(convert_float_to_float16(onnx.load(raw), keep_io_types=True), converted)
    onnx.save(rounded_to_half(onnx.load(raw)), rounded)
    sources: dict[str, tuple[Path, dict[str, Any]]] = {
        "fp32": (raw, {}),
        "simplified": (raw, {"optimize": False}),
        "deploytool's fp16": (raw, {"precision": "fp16"}),
        "ONNX Runtime's fp16": (converted, {}),
        "rounded activations": (rounded, {}),
    }
    for conf in CONFS:
        for index, (variant, (source, options)) in enumerate(sources.items()):
            path = folder / f"{index}-{conf}.onnx"
            try:
                deploytool.export(source, path, conf=conf, **detector.options, **options)
            except deploytool.DeploytoolError as error:
                print(f"{detector.name}, {variant}: not exported: {error}", flush=True)
                continue
            if variant == "simplified":
                onnx.save(onnxslim.slim(onnx.load(path)), path)
            yield (variant, conf), path
