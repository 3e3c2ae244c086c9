"""The terminal reports of `verify` and `record`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from rich.console import RenderableType

from deploytool.parity.results import Verdict
from deploytool.reports import summary
from deploytool.reports.text import facts, plain, table
from deploytool.runtimes.catalogue import title_of

if TYPE_CHECKING:
    from deploytool.runs.record import Recorded


def verdict_report(verdict: Verdict) -> Iterator[RenderableType]:
    yield facts(summary.setup(verdict))
    for comparison in verdict.comparisons:
        yield ""
        yield facts([("candidate", summary.describe_run(comparison.candidate)), *summary.details(comparison)])
        for each in (*summary.tables(comparison), *summary.worst_images(comparison)):
            yield from ("", table(each.headers, each.rows))
        if comparison.findings:
            yield ""
        for problem, hint in summary.problems(comparison):
            yield plain(problem, "red")
            yield from [plain(f"  try: {hint}")] if hint else []
    yield ""
    yield plain(summary.headline(verdict), "bold green" if verdict.passed else "bold red")


def record_report(done: "Recorded") -> Iterator[RenderableType]:
    model, (height, width) = done.model, done.model.input_size
    holds = f"its raw head, for --conf {done.lowest_conf:g} or more" if model.head else "its final boxes"
    rows: list[tuple[str, object]] = [
        ("wrote", f"{done.path} ({done.file_bytes / 1e3:,.0f} KB)"),
        (
            "model",
            f"{model.label} on {title_of(model.runtime)} {model.runtime_version}"
            + summary.EMULATED * model.emulated,
        ),
        ("images", f"{done.images}, at {height}x{width}"),
        ("preprocess", f"{done.preprocess} ({done.preprocess_origin})"),
        ("holds", holds),
    ]
    if done.crashes:
        rows.append(
            ("warning", plain(f"the model crashed on {done.crashes} images, so verify will fail", "yellow"))
        )
    yield facts(rows)
