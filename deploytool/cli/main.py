"""The entry point, and the exit statuses that pipelines rely on."""

import gc
import sys
import traceback
from collections.abc import Sequence

import click

import deploytool
from deploytool.cli.build import build
from deploytool.cli.diagnose import diagnose
from deploytool.cli.export import export
from deploytool.cli.fuse import fuse
from deploytool.cli.inspect import inspect
from deploytool.cli.predict import predict
from deploytool.cli.record import record
from deploytool.cli.tune import tune
from deploytool.cli.verify import verify
from deploytool.errors import DeploytoolError, InputError, printable

INTERNAL_ERROR, INTERRUPTED = 4, 130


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
    except click.ClickException as error:
        error.show()
        return InputError.exit_status
    except DeploytoolError as error:
        click.echo(f"error: {printable(str(error))}", err=True)
        return error.exit_status
    except KeyboardInterrupt:
        click.echo("interrupted", err=True)
        return INTERRUPTED
    except BrokenPipeError:
        return INTERNAL_ERROR
    except Exception:
        click.echo(f"{traceback.format_exc()}internal error: this is a bug in deploytool", err=True)
        return INTERNAL_ERROR


def main() -> None:
    # Most objects live to the end, and looking through them for garbage costs a tenth of an export.
    gc.set_threshold(100_000)
    status = run(sys.argv[1:])
    gc.freeze()
    sys.exit(status)
