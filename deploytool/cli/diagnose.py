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
@click.argument("model")
@image_options("A folder, a list file or a glob. A results file needs none.")
@labels_option("To tell duplicates from objects")
@click.option("--overlap", default=0.6, show_default=True, help="Two boxes are a pair above this IoU.")
@click.option("--first-category", type=int, help="0 or 1: the id of the first class in a results file.")
@report_option("html", "Write a page with plots, examples and the worst images.")
@emulation_option
@suppression_options
@model_options
@check_option
@common_options
def diagnose(model: str, images: Path | None, html: Path | None, as_json: bool, **options: Any) -> None:
    """Explain why one object gets two boxes.

    MODEL may also be a COCO results file. Pairs are counted before and after the suppression.
    """
    from deploytool.reports import doubles

    with progress_bar("diagnosing") as progress:
        found = deploytool.diagnose(model, images, progress=progress, **options)
    if html:
        deploytool.save_reports(found, html=html)
    emit(found, doubles.diagnosis_report, as_json)
