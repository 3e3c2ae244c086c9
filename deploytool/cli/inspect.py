from typing import Any

import click

import deploytool
from deploytool.cli.options import common_options, image_options, model_options
from deploytool.cli.output import emit
from deploytool.cli.progress import progress_bar


@click.command()
@click.argument("model")
@click.option("--strict", is_flag=True, help="Exit 1 if there is a finding. A missing NMS is one.")
@click.option("--ignore", metavar="CODE", multiple=True, help="Leave out these findings. Repeatable.")
@image_options("Try the plausible preprocessings on some of these.")
@model_options
@common_options
def inspect(model: str, strict: bool, as_json: bool, **options: Any) -> int:
    """Show a model's head, whether its NMS is missing, and what is wrong with one that is there."""
    from deploytool.reports import terminal

    with progress_bar("trying") as progress:
        found = deploytool.inspect(model, progress=progress, **options)
    emit(found, terminal.inspection_report, as_json)
    return 1 if strict and found.findings else 0
