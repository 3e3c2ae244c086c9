"""The options that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click
from click.core import ParameterSource

from deploytool.cli.config import load_config
from deploytool.files import require_valid_path

Command = TypeVar("Command", bound=Callable[..., Any])


class _NamedPath(click.Path):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        """An unset variable in a pipeline would otherwise mean the current folder."""
        require_valid_path(param.opts[-1] if param else "a path", value)
        return self.fail("it is empty", param, ctx) if value == "" else super().convert(value, param, ctx)


PATH = _NamedPath(path_type=Path)


def _all_of(*options: Callable[[Any], Any]) -> Callable[[Command], Command]:
    def decorate(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def _shape(_context: click.Context, _option: click.Parameter, text: str | None) -> tuple[int, ...] | None:
    if text is None:
        return None
    try:
        return tuple(map(int, text.lower().strip("[]() ").replace("x", " ").replace(",", " ").split()))
    except ValueError:
        raise click.BadParameter(f"'{text}' is not a shape such as 1,3,640,640") from None


def shape_option(name: str, purpose: str) -> Callable[[Command], Command]:
    return click.option(name, metavar="B,C,H,W", callback=_shape, help=purpose)


def list_option(name: str, kind: type, purpose: str) -> Callable[[Command], Command]:
    def parse(context: click.Context, option: click.Parameter, text: str | None) -> list[Any] | None:
        each = click.types.convert_type(kind)
        return (
            None if text is None else [each(word, option, context) for word in text.replace(",", " ").split()]
        )

    return click.option(name, metavar="A,B", callback=parse, help=purpose)


def labels_option(purpose: str, required: bool = False) -> Callable[[Command], Command]:
    forms = "COCO or LVIS JSON, YOLO's data.yaml, or a folder of YOLO or Pascal VOC labels"
    return click.option("--labels", type=PATH, required=required, help=f"{purpose}: {forms}.")


def report_option(form: str, purpose: str) -> Callable[[Command], Command]:
    """Its path is checked before the run, which may take minutes."""

    def check(_context: click.Context, _option: click.Parameter, path: Path | None) -> Path | None:
        if path:
            from deploytool.reports.saving import require_report_path

            require_report_path(form, path)
        return path

    return click.option(f"--{form}", type=PATH, callback=check, help=purpose)


def _unless_absent(context: click.Context, option: click.Parameter, values: tuple[str, ...]) -> Any:
    """An empty list in a config file says that there are none."""
    return None if context.get_parameter_source(str(option.name)) is ParameterSource.DEFAULT else values


def _weights(context: click.Context, _option: click.Parameter, path: Path | None) -> Path | None:
    """A config file also serves the commands that are given the export, which needs no weights."""
    if path is None or context.get_parameter_source("weights") is not ParameterSource.DEFAULT_MAP:
        return path
    from deploytool.runtimes.sources import factory_in

    given = context.params
    models = [given.get(name) for name in ("model", "reference", "before")] + list(
        given.get("candidates", ())
    )
    return path if any(factory_in(str(model)) for model in models) else None


model_options = _all_of(
    click.option(
        "--head",
        metavar="NAME",
        type=click.UNPROCESSED,
        help="Read the outputs as this head (yolov5, yolov8, yolox, detr, ...) instead of recognising it.",
    ),
    click.option(
        "--anchors", metavar='"W,H ...; ..."', help="A head's anchors in pixels, with ; between levels."
    ),
    shape_option("--input-shape", "For the sizes that the model leaves open. H,W will do."),
    click.option(
        "--weights", type=PATH, callback=_weights, help="A state dict or safetensors file for a factory."
    ),
    click.option(
        "--names",
        metavar="A,B|FILE",
        type=click.UNPROCESSED,
        help="Class names, or a file: one on each line, a data.yaml, JSON with id2label, or COCO labels.",
    ),
    click.option(
        "--preprocess", metavar="PRESET", help="yolo, yolox, stretch, imagenet, ssd, ...  [default: by head]"
    ),
    click.option(
        "--resize",
        metavar="HOW",
        help="letterbox, top-left or stretch. This and the next seven change the preset.",
    ),
    click.option("--interpolation", metavar="HOW", help="linear, cubic or area."),
    click.option("--pad", type=int, help="The grey around a resized picture, 0 to 255."),
    click.option("--margin", metavar="PX", type=int, help="How much of each side the picture leaves free."),
    click.option("--truncate/--no-truncate", default=None, help="Round a resized side down."),
    click.option("--channels", metavar="rgb|bgr", help="The order that the model takes."),
    click.option("--mean", metavar="A,B,C", help="Subtracted from pixels of 0 to 255, in that order."),
    click.option("--std", metavar="A,B,C", help="What they are then divided by."),
)

suppression_options = _all_of(
    click.option(
        "--nms", metavar="METHOD", help="hard, diou, soft-linear, soft-gaussian or none.  [default: hard]"
    ),
    click.option("--conf", type=float, help="Keep scores above this.  [default: 0.25]"),
    click.option(
        "--iou", type=float, help="Suppress overlaps above this.  [default: 0.45; 0.7 for Ultralytics]"
    ),
    click.option("--max-det", type=int, help="The most boxes per image.  [default: 300]"),
    click.option(
        "--max-candidates",
        type=int,
        help="The most boxes that enter suppression.  [default: all that the target can take]",
    ),
    click.option("--agnostic/--no-agnostic", default=None, help="Let boxes of all classes compete."),
    click.option(
        "--multi-label/--no-multi-label",
        default=None,
        help="Let an anchor offer every class, not only its best.",
    ),
    click.option(
        "--class-group",
        metavar="A,B",
        multiple=True,
        callback=_unless_absent,
        help="Let these classes compete. Repeatable.",
    ),
    click.option("--diou-beta", type=float, help="The power of DIoU's distance penalty.  [default: 1]"),
    click.option("--sigma", type=float, help="The width of soft-gaussian's decay.  [default: 0.5]"),
    click.option("--small-box", metavar="PX", type=float, help="Boxes with a side under this are small."),
    click.option("--small-box-iou", type=float, help="The IoU threshold between two small boxes."),
    click.option(
        "--pixel-offset/--no-pixel-offset", default=None, help="Add 1 to widths and heights in IoU."
    ),
    click.option("--min-area", type=float, help="Drop boxes of fewer square pixels.  [default: 0]"),
    click.option("--merge-iou", type=float, help="Finally, merge boxes of a class that overlap above this."),
    click.option("--merge-ratio", type=float, help="Merge only sizes within this factor.  [default: 1.5]"),
)


def image_options(purpose: str | None = None) -> Callable[[Command], Command]:
    """`purpose` is the help of an `--images` that may be left out."""
    return _all_of(
        click.option(
            "--images",
            type=PATH,
            required=not purpose,
            help=purpose or "A folder, an image, a list file or a quoted glob.",
        ),
        click.option(
            "--pixel-range",
            metavar="LOW,HIGH",
            help="Black and white in images of more than 8 bits, such as 0,4095 for 12-bit data.",
        ),
    )


check_option = click.option(
    "--check/--no-check", default=True, help="Refuse results or labels whose boxes do not fit.  [default: on]"
)
emulation_option = click.option(
    "--allow-emulated",
    is_flag=True,
    help="Let standard operators stand in for EfficientNMS_TRT on ONNX Runtime.",
)

common_options = _all_of(
    click.option("--json", "as_json", is_flag=True, help="Print one JSON document."),
    click.option(
        "--config",
        type=PATH,
        is_eager=True,
        expose_value=False,
        callback=load_config,
        help="A TOML file of options. Flags win.",
    ),
)
