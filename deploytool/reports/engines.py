"""The terminal report of `build`, and what `inspect` shows of an engine."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from rich.console import RenderableType

from deploytool.reports.text import facts, plain
from deploytool.runtimes.engines.backends import PRODUCTS
from deploytool.spec.engine import EngineContract
from deploytool.spec.frozen import as_flags
from deploytool.spec.tensors import bracketed

if TYPE_CHECKING:
    from deploytool.release.build import Build


def build_report(done: "Build") -> Iterator[RenderableType]:
    size = f"{done.engine_bytes / 1e6:.1f} MB"
    rows: list[tuple[str, object]] = [
        (
            "wrote",
            f"{done.path} ({size}, {done.engine.precision}, {done.seconds:.0f} s)",
        ),
        ("contract", f"{done.contract_path}; keep it beside the engine"),
        *engine_rows(done.engine),
    ]
    if done.contract:
        again = f", lowered again from {done.lowered_from}" if done.lowered_from else ""
        rows += [
            ("target", done.contract.target + again),
            ("NMS", as_flags(done.contract.suppression_as_run.in_effect())),
        ]
    rows += [("warning", plain(line, "yellow")) for line in done.warnings]
    yield facts(
        [*rows, ("next", f"it has not been run: deploytool verify REFERENCE {done.path} --images PATH")]
    )


def engine_rows(engine: EngineContract) -> list[tuple[str, object]]:
    gpus = (
        f", for compute capability {', '.join(engine.compute_capabilities)}"
        if engine.compute_capabilities
        else ""
    )
    apart = "; standard TensorRT cannot load it" if engine.backend == "rtx" else ""
    profile = engine.profile
    best = "" if profile.min == profile.max else f", optimised for {bracketed(profile.opt)}"
    return [
        ("built by", f"{PRODUCTS[engine.backend]} {engine.backend_version}{gpus}{apart}"),
        ("takes", f"{profile}{best}"),
    ]
