"""The entry point, and the exit statuses that pipelines rely on."""

import io
import os
import sys
import traceback
from collections.abc import Sequence
from contextlib import suppress

import click

import deploytool
from deploytool.cli.build import build
from deploytool.cli.diagnose import diagnose
from deploytool.cli.export import export
from deploytool.cli.fuse import fuse
from deploytool.cli.inspect import inspect
from deploytool.cli.predict import predict
from deploytool.cli.process import own_process
from deploytool.cli.record import record
from deploytool.cli.tune import tune
from deploytool.cli.verify import verify
from deploytool.errors import CannotRunError, DeploytoolError, InputError, as_input_error, printable

INTERNAL_ERROR, INTERRUPTED = 4, 130
COMPLETION = "_DEPLOYTOOL_COMPLETE"


@click.group(
    commands=[inspect, export, build, verify, record, predict, diagnose, tune, fuse],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@click.version_option(deploytool.__version__, prog_name="deploytool")
def cli() -> None:
    """Find missing NMS in a detector, splice it in, and prove that the boxes match.

    \b
    A MODEL is an .onnx, .engine, .pt2 or TorchScript file, a factory (file.py:name
    or package.module:name, with --weights), ultralytics:FILE.pt or a recording. To
    run it on a GPU, put torch-cuda:, ort-cuda:, ort-trt:, trt: or trt-rtx: before it.

    \b
    Exit status: 0 success, 1 the gate failed, 2 bad usage or input,
    3 could not run, 4 internal error, 130 interrupted.
    """


def run(arguments: Sequence[str]) -> int:
    # Not cli.main(), which turns an interrupt or a closed pipe into 1, the status of a failed gate.
    try:
        with cli.make_context("deploytool", list(arguments)) as context:
            status = int(cli.invoke(context) or 0)
        sys.stdout.flush()
        return status
    except click.exceptions.Exit as done:
        return done.exit_code
    except BaseException as error:  # a model's own code may even call sys.exit(0)
        status, message = _explained(error)
    with suppress(OSError):
        click.echo(printable(message), err=True, nl=bool(message))
    return status


def _explained(error: BaseException) -> tuple[int, str]:
    match error:
        case click.ClickException():
            shown = io.StringIO()
            error.show(shown)
            return InputError.exit_status, shown.getvalue().rstrip()
        case DeploytoolError():
            return error.exit_status, f"error: {error}"
        case KeyboardInterrupt():
            return INTERRUPTED, "interrupted"
        case MemoryError():
            return (
                CannotRunError.exit_status,
                "error: out of memory\n  try: more of it, or a smaller batch or input",
            )
        case OSError() if refusal := as_input_error(error):
            return _explained(refusal)
    return INTERNAL_ERROR, f"{traceback.format_exc()}internal error: this is a bug in deploytool"


def main() -> None:
    if COMPLETION in os.environ:
        cli.main(prog_name="deploytool", complete_var=COMPLETION)
    own_process(lambda: run(sys.argv[1:]), on_a_crash=INTERNAL_ERROR)
