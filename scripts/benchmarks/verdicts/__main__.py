"""Runs the measurements, a detector to each core, and prints their tables."""

import json
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import click
import onnxruntime
from rich.console import RenderableType

from benchmarks.verdicts.detectors import DETECTORS, Trained
from benchmarks.verdicts.faulty import LADDERS, run_faults, run_ladders
from benchmarks.verdicts.honest import run_honest
from deploytool.reports.text import number, show, table

PARTS = {"honest": run_honest, "faults": run_faults, "smallest": run_ladders}
WITH_FAULTS = ("YOLO11n", "PicoDet-S", "FastestDet", "YOLOX-nano")

Record = dict[str, Any]


class _OneThread(onnxruntime.SessionOptions):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.intra_op_num_threads = 1


def _measure(part: str, detector: Trained, data: Path) -> list[Record]:
    onnxruntime.SessionOptions = _OneThread
    with tempfile.TemporaryDirectory() as folder:
        about = {"part": part, "detector": detector.name, "held_out": detector.held_out}
        records = [about | record for record in PARTS[part](detector, data, Path(folder))]
    click.echo(f"{part}, {detector.name}: {len(records)} runs", err=True)
    return records


def _false_alarms(records: Sequence[Record]) -> Iterator[RenderableType]:
    columns = sorted(
        {(record["conf"], record["photos"]) for record in records}, key=lambda key: (-key[0], key[1])
    )
    rows = []
    for held_out in (True, False):
        half = [record for record in records if record["held_out"] == held_out]
        cells = [[record for record in half if (record["conf"], record["photos"]) == key] for key in columns]
        counts = (f"{sum(bool(run['findings']) for run in runs)} of {len(runs)}" for runs in (*cells, half))
        rows.append(["held out" if held_out else "set on", *counts])
    yield table(["false alarms", *(f"{conf}, {photos}" for conf, photos in columns), "all"], rows)
    for run in (record for record in records if record["findings"]):
        yield "{detector}, {variant}, conf {conf}, {photos} photos: {findings}".format(**run)


def _faults(records: Sequence[Record]) -> Iterator[RenderableType]:
    rows = []
    for key in dict.fromkeys((record["detector"], record["precision"]) for record in records):
        runs = [record for record in records if (record["detector"], record["precision"]) == key]
        harmful = [run for run in runs if not run["harmless"]]
        named = sum(run["causes"][:1] == [run["expected"]] for run in harmful)
        rows.append(
            [*key, runs[0]["held_out"], len(runs), len(harmful), sum(run["caught"] for run in harmful), named]
        )
    yield table(
        ["detector", "precision", "held out", "planted", "change a box", "fail", "right cause first"], rows
    )
    for run in records:
        if not run["harmless"] and run["causes"][:1] != [run["expected"]]:
            yield "{detector}, {precision}, {fault}: {findings}, causes {causes}".format(**run)


def _smallest(records: Sequence[Record]) -> Iterator[RenderableType]:
    rows: dict[tuple[str, str], list[str]] = {}
    for record in records:
        rows.setdefault((record["detector"], record["precision"]), []).append(number(record["smallest"]))
    yield table(["smallest caught", "precision", *LADDERS], [[*key, *sizes] for key, sizes in rows.items()])


@click.command()
@click.argument("data", type=click.Path(exists=True, resolve_path=True, path_type=Path))
@click.option("--part", "parts", type=click.Choice(list(PARTS)), multiple=True, help="[default: all]")
@click.option("--only", metavar="DETECTOR", multiple=True, help="[default: all]")
@click.option("--save", type=click.Path(path_type=Path), help="Write every run's record as JSON.")
def main(data: Path, parts: Sequence[str], only: Sequence[str], save: Path | None) -> None:
    """DATA holds coco/, models/ and zoo/."""
    with ProcessPoolExecutor() as pool:
        jobs = [
            pool.submit(_measure, part, detector, data)
            for part in parts or PARTS
            for detector in DETECTORS
            if (part == "honest" or detector.name in WITH_FAULTS) and (not only or detector.name in only)
        ]
        records: list[Record] = []
        for job in jobs:
            records += job.result()
            if save:
                save.write_text(json.dumps(records, indent=1))
    for part, report in zip(PARTS, (_false_alarms, _faults, _smallest), strict=True):
        if chosen := [record for record in records if record["part"] == part]:
            show([*report(chosen), ""])


if __name__ == "__main__":
    main()
