"""The terminal report of `fuse`."""

from collections.abc import Iterator

from rich.console import RenderableType

from deploytool.analysis.ensemble import Fusion
from deploytool.reports.text import counted, facts, plain, table


def fusion_report(done: Fusion) -> Iterator[RenderableType]:
    rows = ((each.path, f"{each.weight:g}", each.images, each.boxes, each.used) for each in done.members)
    yield from (table(["results", "weight", "images", "boxes", "used"], rows), "")
    yield facts(
        [
            ("wrote", f"{done.path}: {counted(done.boxes, 'box')} in {counted(done.images, 'image')}"),
            ("fused", f"--iou {done.iou} --scoring {done.scoring}"),
            *(("warning", plain(line, "yellow")) for line in done.warnings),
        ]
    )
