from pathlib import Path
from typing import Any

import click

import deploytool
from deploytool.cli.config import spare_config
from deploytool.cli.options import PATH, common_options, shape_option
from deploytool.cli.output import emit
from deploytool.cli.progress import progress_bar


@click.command()
@click.argument("model")
@click.option(
    "-o",
    "--output",
    type=PATH,
    callback=spare_config,
    required=True,
    help="The .engine, .plan or .trt file to write.",
)
@click.option(
    "--backend",
    metavar="tensorrt|rtx",
    default="tensorrt",
    show_default=True,
    help="TensorRT-RTX builds without a GPU, but only TensorRT-RTX loads its engines.",
)
@click.option(
    "--target", metavar="NAME", help="Lower NMS again for this target.  [default: the file's, if it builds]"
)
@click.option(
    "--precision", metavar="fp16", help="Put the network in half precision. Decoding and NMS stay fp32."
)
@shape_option(
    "--min-shape", "The smallest input, where sizes are free.  [default: one image of half the size]"
)
@shape_option("--input-shape", "The input to optimise for.  [default: one image of the exported size]")
@shape_option("--max-shape", "The largest input.  [default: 8 images of that size]")
@click.option(
    "--compute-capability",
    metavar="8.9",
    multiple=True,
    help="With rtx: a GPU to build for. Repeatable.  [default: 8.0 and later]",
)
@click.option(
    "--timing-cache",
    type=PATH,
    callback=spare_config,
    help="A file of kernel timings that makes later builds faster.",
)
@common_options
def build(model: str, output: Path, as_json: bool, **options: Any) -> None:
    """Build a TensorRT engine from an ONNX file."""
    from deploytool.reports import engines

    with progress_bar("building", in_logs=True) as progress:
        done = deploytool.build(model, output, progress=progress, **options)
    emit(done, engines.build_report, as_json)
