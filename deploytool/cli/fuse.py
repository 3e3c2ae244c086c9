from pathlib import Path
from typing import Any

import click

import deploytool
from deploytool.cli.options import PATH, check_option, common_options, list_option
from deploytool.cli.output import emit


@click.command()
@click.argument("results", nargs=-1, required=True, type=PATH)
@click.option("-o", "--output", type=PATH, required=True, help="The COCO results file to write.")
@list_option("--weights", float, "One for each file.  [default: equal]")
@click.option("--iou", default=0.55, show_default=True, help="A box joins a fused one above this overlap.")
@click.option("--min-score", default=0.0, show_default=True, help="Leave out the boxes under this score.")
@click.option(
    "--scoring",
    metavar="HOW",
    default="avg",
    help="avg, max, box-and-model-avg or absent-model-aware-avg.  [default: avg]",
)
@check_option
@common_options
def fuse(results: tuple[Path, ...], as_json: bool, **options: Any) -> None:
    """Fuse several models' COCO results into one, by weighted boxes fusion."""
    from deploytool.reports import fusion

    done = deploytool.fuse(results, **options)
    emit(done, fusion.fusion_report, as_json)
