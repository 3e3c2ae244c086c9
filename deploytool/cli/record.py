from pathlib import Path
from typing import Any

import click

import deploytool
from deploytool.cli.config import spare_config
from deploytool.cli.options import (
    PATH,
    common_options,
    emulation_option,
    image_options,
    model_options,
    suppression_options,
)
from deploytool.cli.output import emit
from deploytool.cli.progress import progress_bar


@click.command()
@click.argument("model")
@image_options()
@click.option(
    "-o", "--output", type=PATH, callback=spare_config, required=True, help="The recording to write."
)
@emulation_option
@suppression_options
@model_options
@common_options
def record(model: str, images: Path, output: Path, as_json: bool, **options: Any) -> None:
    """Save a run, for verify to use later or on another machine.

    A raw head is kept well below --conf, so verify can apply other settings to it.
    Final boxes are kept as they are, so an option that differs from what made them is refused.
    """
    from deploytool.reports import verdict

    with progress_bar("recording") as progress:
        done = deploytool.record(model, images, output, progress=progress, **options)
    emit(done, verdict.record_report, as_json)
