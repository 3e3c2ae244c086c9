from pathlib import Path
from typing import Any

import click

import deploytool
from deploytool.cli.config import spare_config
from deploytool.cli.options import (
    PATH,
    check_option,
    common_options,
    image_options,
    labels_option,
    list_option,
    model_options,
    report_option,
    suppression_options,
)
from deploytool.cli.output import emit
from deploytool.cli.progress import progress_bar


@click.command()
@click.argument("model")
@image_options()
@labels_option("The ground truth", required=True)
@click.option("-o", "--output", type=PATH, callback=spare_config, help="A .toml file for export --config.")
@click.option("--min-precision", type=float, help="Pick --conf for this precision, not for the best F1.")
@list_option("--methods", str, "The methods to try.  [default: all]")
@list_option("--ious", float, "The IoU thresholds to try.  [default: from 0.3 to 0.8]")
@list_option("--sigmas", float, "The sigmas to try.  [default: from 0.1 to 0.8]")
@report_option("html", "Write a page with the intervals and the precision-recall curves.")
@suppression_options
@model_options
@check_option
@common_options
def tune(model: str, html: Path | None, as_json: bool, **options: Any) -> None:
    """Find the suppression settings that score best.

    The suppression options, or an export's own, are the setting that another must beat beyond noise.
    """
    from deploytool.reports import tuning

    with progress_bar("tuning", in_logs=True) as progress:
        done = deploytool.tune(model, progress=progress, **options)
    if html:
        deploytool.save_reports(done, html=html)
    emit(done, tuning.tuning_report, as_json)
