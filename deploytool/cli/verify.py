from pathlib import Path
from typing import Any

import click

import deploytool
from deploytool.cli.options import (
    check_option,
    common_options,
    emulation_option,
    image_options,
    labels_option,
    model_options,
    report_option,
    suppression_options,
)
from deploytool.cli.output import emit
from deploytool.cli.progress import progress_bar


@click.command()
@click.argument("reference")
@click.argument("candidates", nargs=-1, required=True)
@image_options("A folder, a list file or a glob. Recordings alone need none.")
@click.option(
    "--min-boxes", default=1, show_default=True, help="The fewest reference boxes that make a test."
)
@click.option("--require", metavar="RUNTIME", multiple=True, help="Exit 3 unless this runtime executes.")
@emulation_option
@labels_option("To measure AP on each runtime")
@click.option("--max-ap-drop", type=float, help="The most AP that a candidate may lose.  [default: 0.01]")
@check_option
@report_option("html", "Write a page with plots and the worst images.")
@report_option("junit", "Write JUnit XML.")
@report_option("markdown", "Write a summary for a CI page.")
@click.option(
    "--precision", metavar="fp32|fp16|bf16|int8", help="The tolerances to use.  [default: the coarser side's]"
)
@click.option("--score-tolerance", type=float, help="How far any score may drift.")
@click.option("--box-tolerance", metavar="PX", type=float, help="How far any corner may drift.")
@click.option("--box-share-tolerance", type=float, help="And further, as a share of the box's side.")
@click.option("--iou-tolerance", type=float, help="How far an overlap may drift.")
@click.option("--max-excused", type=float, help="The share of boxes that may be excused.")
@suppression_options
@model_options
@common_options
def verify(
    reference: str, candidates: tuple[str, ...], images: Path | None, as_json: bool, **options: Any
) -> int:
    """Prove that each candidate gives the reference's boxes.

    The suppression options state what you expect. A candidate that was exported with others fails.
    """
    from deploytool.reports import saving, verdict

    reports = {form: path for form in saving.SUFFIXES if (path := options.pop(form))}
    with progress_bar("verifying") as progress:
        result = deploytool.verify(reference, candidates, images, progress=progress, **options)
    if reports:
        deploytool.save_reports(result, **reports)
    emit(result, verdict.verdict_report, as_json)
    return 0 if result.passed else 1
