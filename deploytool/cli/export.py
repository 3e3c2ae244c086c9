from itertools import zip_longest
from pathlib import Path
from typing import Any

import click

import deploytool
from deploytool.cli.config import spare_config
from deploytool.cli.options import PATH, common_options, model_options, suppression_options
from deploytool.cli.output import emit

# The options that may stand alone, and their values, of which the first is then meant.
OPTIONAL_VALUES = {"--dynamic": ("auto", "batch", "size", "all"), "--embed-preprocess": ("rgb", "bgr", "no")}


class ExportCommand(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """A bare option must not take the model for its value."""
        whole = [
            f"{word}={OPTIONAL_VALUES[word][0]}" if after not in OPTIONAL_VALUES.get(word, [after]) else word
            for word, after in zip_longest(args, args[1:])
        ]
        return super().parse_args(ctx, whole)


@click.command(cls=ExportCommand)
@click.argument("model")
@click.option(
    "-o", "--output", type=PATH, callback=spare_config, required=True, help="The ONNX file to write."
)
@click.option(
    "--target",
    metavar="NAME",
    help="onnxruntime, tensorrt, efficientnms, portable or plugin.  [default: onnxruntime]",
)
@click.option(
    "--outputs",
    metavar="FORM",
    help="tensors, packed (Ultralytics, DeepStream) or flat (Frigate).  [default: tensors]",
)
@click.option(
    "--embed-preprocess",
    metavar="[rgb|bgr|no]",
    callback=lambda _context, _option, order: False if order == "no" else order,
    help="Take resized uint8 [B,H,W,3] pixels, and normalise them in the graph. Alone: rgb.",
)
@click.option(
    "--optimize/--no-optimize",
    default=True,
    help="Run the head only on the cells that pass --conf.  [default: on]",
)
@click.option("--triton-config", type=PATH, help="Also write a config.pbtxt for Triton Inference Server.")
@click.option(
    "--replace", is_flag=True, help="Swap the model's NMS for a new one, by default with its settings."
)
@click.option("--strip", is_flag=True, help="Take the model's NMS off, and write its raw head.")
@click.option(
    "--precision", metavar="fp16", help="Put the network in half precision. Decoding and NMS stay fp32."
)
@click.option(
    "--dynamic",
    metavar="[batch|size|all]",
    help="Free a PyTorch model's sizes. Alone: the batch, and the image size if the model takes others.",
)
@click.option("--opset", type=click.IntRange(9), help="For a PyTorch model.  [default: 17; 18 for .pt2]")
@suppression_options
@model_options
@common_options
def export(model: str, output: Path, as_json: bool, **options: Any) -> None:
    """Splice NMS into a model, check the result and write it as ONNX."""
    from deploytool.reports import terminal

    done = deploytool.export(model, output, **options)
    emit(done, terminal.strip_report if options["strip"] else terminal.export_report, as_json)
