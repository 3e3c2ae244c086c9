from typing import Any

import click

import deploytool
from deploytool.cli.options import common_options, model_options


@click.command()
@click.argument("model")
@model_options
@common_options
def inspect(model: str, as_json: bool, **options: Any) -> None:
    """Show a model's head, and whether its NMS is missing."""
    from deploytool.reports import documents, terminal, text

    found = deploytool.inspect(model, **options)
    if as_json:
        click.echo(documents.to_json(found))
    else:
        text.show(terminal.inspection_report(found))
