"""From what the user typed for MODEL to something that runs."""

import re
from collections.abc import Sequence
from pathlib import Path
from pkgutil import resolve_name

from deploytool.errors import InputError
from deploytool.files import PathLike, read_start
from deploytool.kinds import PICKLE, kind_of
from deploytool.runtimes.catalogue import DEFAULTS, RUNTIMES, Form, Runtime, Source
from deploytool.runtimes.engines.plan import ENGINE_SUFFIXES, is_engine
from deploytool.runtimes.model import Model
from deploytool.runtimes.ort import OnnxModel
from deploytool.spec.options import Request

FACTORY = re.compile(r"(?P<module>.+\.py|[\w.]+):(?P<name>[^\W\d][\w.]*)")
PREFIXES = {each.prefix: runtime for runtime, each in RUNTIMES.items() if each.prefix}
IR_VERSION_FIELD = b"\x08"  # with which an ONNX file starts
CHECKPOINT_SUFFIXES = (".pt", ".pth", ".ckpt", ".pkl", ".bin", ".safetensors")


def open_models(sources: Sequence[PathLike], request: Request, allow_emulated: bool = False) -> list[Model]:
    if request.weights and not any(factory_in(str(source)) for source in sources):
        raise InputError(
            "--weights goes with a factory, and no model here is one", hint="leave --weights out"
        )
    models = [_open(str(source), request.weights, allow_emulated) for source in sources]
    if request.input_shape:
        for model in models:
            model.assume(batch=request.input_shape[0], channels=request.input_shape[1])
    return models


def open_onnx(source: PathLike, command: str) -> OnnxModel:
    path = Path(source)
    if _form(str(source)) != "onnx" or without_prefix(str(source))[0]:
        raise InputError(
            f"{command} takes an ONNX file, not '{source}'", hint="deploytool export MODEL -o OUT.onnx first"
        )
    return OnnxModel.load(path)


def refuse_prefix(source: PathLike, command: str) -> None:
    runtime, rest = without_prefix(str(source))
    if runtime:
        raise InputError(f"{command} needs no runtime chosen", hint=rest)


def without_prefix(source: str) -> tuple[Runtime | None, str]:
    prefix, colon, rest = source.partition(":")
    return (PREFIXES[prefix], rest) if colon and prefix in PREFIXES else (None, source)


def factory_in(source: str) -> re.Match[str] | None:
    rest = without_prefix(source)[1]
    return None if rest.startswith("ultralytics:") else FACTORY.fullmatch(rest)


def _form(source: str) -> Form:
    rest = without_prefix(source)[1]
    if rest.startswith("ultralytics:") or factory_in(source):
        return "pytorch"
    path = Path(rest)
    start = read_start(path)
    if is_engine(path):
        return "engine"
    if path.suffix == ".py":
        raise InputError(f"'{path}' is source code", hint=f"{path}:NAME, where NAME makes the model")
    if start.startswith(b"PK"):
        return "pytorch"
    kind = kind_of(start)
    # A safetensors file starts with a length, which may look like any signature.
    if kind == PICKLE or (path.suffix.lower() in CHECKPOINT_SUFFIXES and (not kind or start[8:9] == b"{")):
        raise checkpoint_refusal(path)
    if kind and not start.startswith(IR_VERSION_FIELD):
        raise not_a_model(path, kind)
    return "onnx"


def _open(label: str, weights: Path | None, allow_emulated: bool) -> Model:
    (runtime, name), form = without_prefix(label), _form(label)
    if not (opener := RUNTIMES[runtime or DEFAULTS[form]].openers.get(form)):
        prefixes = (f"{each.prefix}:" for each in RUNTIMES.values() if each.prefix and form in each.openers)
        raise InputError(f"'{name}' does not run on {runtime}", hint=f"{', '.join(prefixes)} or no prefix")
    model: Model = resolve_name(f"deploytool.runtimes.{opener}")(
        Source(label, name, runtime, weights, allow_emulated)
    )
    return model


def not_a_model(path: Path, kind: str) -> InputError:
    return InputError(
        f"'{path}' is {kind}, not a model that can be opened",
        hint=f"an ONNX, TorchScript or .pt2 file, or an engine whose name ends in {ENGINE_SUFFIXES[0]}",
    )


def checkpoint_refusal(path: Path) -> InputError:
    return InputError(
        f"'{path}' is a checkpoint, not a model that runs by itself",
        "a checkpoint is never unpickled unasked, because that can run any code",
        hint=f"your_model.py:NAME --weights {path} for a state dict, or ultralytics:{path} for one you trust",
    )
