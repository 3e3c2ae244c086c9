"""The terminal report of `verify`."""

from collections.abc import Iterator

from rich.console import RenderableType

from deploytool.parity.results import Box, Comparison, Run, Verdict
from deploytool.reports.text import facts, number, plain, table
from deploytool.spec.frozen import as_flags, flag

IMAGES_SHOWN = 5
RUNTIME_NAMES = {
    "pytorch": "PyTorch",
    "pytorch-cuda": "PyTorch (CUDA)",
    "onnxruntime": "ONNX Runtime",
    "onnxruntime-cuda": "ONNX Runtime (CUDA provider)",
    "onnxruntime-tensorrt": "ONNX Runtime (TensorRT provider)",
    "tensorrt": "TensorRT",
    "tensorrt-rtx": "TensorRT-RTX",
}
EMULATED = ", with EfficientNMS_TRT emulated"
OBSERVATIONS = {
    "conf": ("lowest_score", "lowest"),
    "iou": ("highest_iou", "highest"),
    "max_det": ("most_boxes", "most"),
}


def verdict_report(verdict: Verdict) -> Iterator[RenderableType]:
    height, width = verdict.input_size
    yield facts(
        [("reference", _run(verdict.reference)), ("images", f"{verdict.images}, at {height}x{width}")]
    )
    for comparison in verdict.comparisons:
        yield ""
        yield from _comparison(comparison)
    failed = sum(not comparison.passed for comparison in verdict.comparisons)
    ran = " and ".join(RUNTIME_NAMES[runtime] for runtime in verdict.runtimes)
    if any(run.emulated for run in (verdict.reference, *(each.candidate for each in verdict.comparisons))):
        ran += EMULATED
    yield ""
    if verdict.passed:
        yield plain(f"PASS: the boxes agree on {verdict.images} images. Ran on {ran}.", "bold green")
    else:
        yield plain(
            f"FAIL: {failed} of {len(verdict.comparisons)} candidates failed. Ran on {ran}.", "bold red"
        )


def _comparison(comparison: Comparison) -> Iterator[RenderableType]:
    settings, counts, drift = comparison.settings, comparison.counts, comparison.drift
    worst = (drift.score, drift.box_px, drift.lowest_iou)
    yield facts(
        [
            ("candidate", _run(comparison.candidate)),
            ("expected", as_flags(settings.suppression.in_effect())),
            ("preprocess", f"{settings.preprocess} ({settings.origins['preprocess']})"),
            ("tolerances", comparison.precision),
            ("drift", "score {}, box {} px, lowest IoU {}".format(*map(number, worst))),
            ("not verified", f"{' and '.join(comparison.not_verified)}, which both sides share"),
        ]
    )
    yield ""
    yield table(
        ["boxes", "reference", "candidate", "matched", "missing", "extra", "excused"],
        [
            [
                "",
                counts.reference,
                counts.candidate,
                counts.matched,
                counts.missing,
                counts.extra,
                counts.excused,
            ]
        ],
    )
    yield ""
    yield table(
        ["threshold", "expected", "contract", "graph", "seen in reference", "seen in candidate"],
        _thresholds(comparison),
    )
    if comparison.worst_images:
        yield ""
        yield table(
            ["worst images", "reference", "candidate", "best missing box", "best extra box"],
            [
                [
                    each.image,
                    each.reference_boxes,
                    each.candidate_boxes,
                    *(_box(box, settings.names) for box in (each.best_missing, each.best_extra)),
                ]
                for each in comparison.worst_images[:IMAGES_SHOWN]
            ],
        )
    for finding in comparison.findings:
        yield ""
        yield plain(f"{finding.code}: {finding.message}", "red")
        yield plain(f"  try: {finding.hint}")


def _thresholds(comparison: Comparison) -> Iterator[list[str]]:
    spec = comparison.settings.suppression
    for name, (field, word) in OBSERVATIONS.items():
        if name not in spec.idle_fields():
            stated = (getattr(spec, name), comparison.declared.get(name), comparison.in_graph.get(name))
            seen = (
                getattr(side, field)
                for side in (comparison.observed_in_reference, comparison.observed_in_candidate)
            )
            yield [
                flag(name),
                *map(number, stated),
                *("-" if value is None else f"{word} {number(value)}" for value in seen),
            ]


def _run(run: Run) -> str:
    return f"{run.model} on {RUNTIME_NAMES[run.runtime]} {run.runtime_version}" + EMULATED * run.emulated


def _box(box: Box | None, names: tuple[str, ...] | None) -> str:
    if box is None:
        return "-"
    name = (
        names[box.class_index] if names and 0 <= box.class_index < len(names) else f"class {box.class_index}"
    )
    return f"{name} {box.score:.3f} at {','.join(f'{value:.0f}' for value in box.xyxy)}"
