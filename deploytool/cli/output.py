"""A command's result on standard output."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, TypeVar

import click

if TYPE_CHECKING:
    from rich.console import RenderableType

Result = TypeVar("Result")


def emit(result: Result, report: Callable[[Result], Iterable["RenderableType"]], as_json: bool) -> None:
    from deploytool.reports import documents, text

    if as_json:
        click.echo(documents.to_json(result))
    else:
        text.show(report(result))
