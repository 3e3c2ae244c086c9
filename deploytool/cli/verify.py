from pathlib import Path
from typing import Any

import click

import deploytool
from deploytool.cli.options import (
    common_options,
    emulation_option,
    images_option,
    model_options,
    suppression_options,
)
from deploytool.cli.progress import progress_bar


@click.command()
@click.argument("reference")
@click.argument("candidates", nargs=-1, required=True)
@images_option
@click.option(
    "--precision", metavar="fp32|fp16|int8", help="The tolerances to use.  [default: the candidate's]"
)
@click.option(
    "--min-boxes", default=1, show_default=True, help="The fewest reference boxes that make a test."
)
@click.option("--require", metavar="RUNTIME", multiple=True, help="Exit 3 unless this runtime executes.")
@emulation_option
@suppression_options
@model_options
@common_options
def verify(reference: str, candidates: tuple[str, ...], images: Path, as_json: bool, **options: Any) -> int:
    """Prove that each candidate gives the reference's boxes.

    The suppression options state what you expect. A candidate that was exported with others fails.
    """
    from deploytool.reports import documents, text, verdict

    with progress_bar("verifying") as progress:
        result = deploytool.verify(reference, candidates, images, progress=progress, **options)
    if as_json:
        click.echo(documents.to_json(result))
    else:
        text.show(verdict.verdict_report(result))
    return 0 if result.passed else 1
