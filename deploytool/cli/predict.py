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
    labels_option,
    model_options,
    suppression_options,
)
from deploytool.cli.progress import progress_bar
from deploytool.errors import InputError, printable


@click.command()
@click.argument("model")
@image_options()
@click.option(
    "-o",
    "--output",
    type=PATH,
    callback=spare_config,
    help="A .json file for coco, or a folder for yolo and images.",
)
@click.option(
    "--format", "form", type=click.Choice(["coco", "yolo", "images"]), help="[default: coco for a .json file]"
)
@labels_option("To take image and category ids from")
@click.option(
    "--before", metavar="RAW_MODEL", help="With images: draw this model's boxes, unsuppressed, on the left."
)
@emulation_option
@suppression_options
@model_options
@common_options
def predict(
    model: str,
    images: Path,
    output: Path | None,
    form: Any,
    before: str | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Detect objects, in the pixels of the original images.

    A model without NMS gets the NumPy reference's; --nms none shows its boxes as they are.
    """
    from deploytool.data.images import find_images
    from deploytool.reports import destination, detections, documents, terminal, text

    form = _format(form, output, before)
    if output:
        files = find_images(images)
        paths = destination.checked_paths(output, form, files, [images, *(file.path for file in files)])
    with progress_bar("predicting") as progress:
        found = deploytool.predict(model, images, before=before, progress=progress, **options)
    if found.suppressed_on_host and found.settings.suppression.nms != "none":
        click.echo(printable(f"note: '{model}' has no NMS, so the NumPy reference applied it"), err=True)
    for warning in found.warnings:
        click.echo(printable(f"warning: {warning}"), err=True)
    if output:
        deploytool.save_predictions(found, output, form)
        if others := destination.left_over(output, form, paths):
            note = f"{text.counted(len(others), 'file')} of an earlier run, such as '{others[0]}'"
            click.echo(printable(f"note: '{output}' also holds {note}"), err=True)
    if as_json:
        click.echo(documents.to_json(detections.to_document(found)))
    elif form and not output:
        click.echo(detections.to_coco(found))
    else:
        text.show(terminal.prediction_report(found, per_image=not output))


def _format(form: str | None, output: Path | None, before: str | None) -> Any:
    """Settled before the model runs, which may take minutes."""
    if output and not form:
        if output.suffix.lower() != ".json":
            raise InputError(f"cannot tell what to write to '{output}'", hint="--format coco, yolo or images")
        form = "coco"
    if form in ("yolo", "images") and not output:
        raise InputError(f"--format {form} writes a file per image", hint="-o FOLDER")
    if before and form != "images":
        raise InputError("--before is drawn into pictures", hint="--format images -o FOLDER")
    return form
