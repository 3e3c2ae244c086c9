from pathlib import Path
from typing import Any

import click

import deploytool
from deploytool.cli.options import PATH, common_options, model_options, suppression_options


@click.command()
@click.argument("model")
@click.option("-o", "--output", type=PATH, required=True, help="The ONNX file to write.")
@click.option(
    "--target",
    metavar="NAME",
    default="onnxruntime",
    show_default=True,
    help="onnxruntime, or portable for fixed shapes.",
)
@click.option(
    "--dynamic",
    metavar="[batch|size|all]",
    is_flag=False,
    flag_value="auto",
    help="Free a PyTorch model's sizes. Alone: the batch, and the image size if the model takes others.",
)
@click.option("--opset", type=click.IntRange(9), help="For a PyTorch model.  [default: 17; 18 for .pt2]")
@suppression_options
@model_options
@common_options
def export(model: str, output: Path, as_json: bool, **options: Any) -> None:
    """Splice NMS into a model, check the result and write it as ONNX."""
    from deploytool.reports import documents, terminal, text

    done = deploytool.export(model, output, **options)
    if as_json:
        click.echo(documents.to_json(done))
    else:
        text.show(terminal.export_report(done))
