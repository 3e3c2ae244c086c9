"""Building blocks of the terminal reports. Whatever a file or a user supplied stays plain text."""

import sys
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from rich import box
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from deploytool.errors import printable

WIDTH_IN_A_LOG = 200  # wide enough that a CI log never has a phrase cut in two


class Rows(NamedTuple):
    """A table in no form yet."""

    headers: Sequence[str]
    rows: Sequence[Sequence[object]]


def console(stderr: bool = False) -> Console:
    terminal = (sys.stderr if stderr else sys.stdout).isatty()
    return Console(stderr=stderr, highlight=False, width=None if terminal else WIDTH_IN_A_LOG)


def show(parts: Iterable[RenderableType]) -> None:
    out = console()
    with out.capture() as captured:
        for part in parts:
            out.print(part)
    # Tables are padded to their full width, which only clutters a log.
    out.file.write("".join(line.rstrip() + "\n" for line in captured.get().splitlines()))


def plain(value: object, style: str = "") -> Text:
    return value if isinstance(value, Text) else Text(printable(str(value)), style)


def facts(rows: Iterable[tuple[str, object]]) -> Table:
    """Labels on the left, values on the right."""
    grid = Table.grid(padding=(0, 2))
    grid.add_column(style="bold", no_wrap=True)
    grid.add_column(overflow="fold")
    for label, value in rows:
        grid.add_row(plain(label), plain(value))
    return grid


def table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    result = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for header in headers:
        result.add_column(header, overflow="fold")
    for row in rows:
        result.add_row(*map(plain, row))
    return result


def number(value: object) -> str:
    return "-" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "es" if noun.endswith("x") else "s")


def setting(value: object) -> str:
    if isinstance(value, tuple):
        return " ".join(",".join(map(str, group)) for group in value)
    return {True: "yes", False: "no"}[value] if isinstance(value, bool) else str(value)
