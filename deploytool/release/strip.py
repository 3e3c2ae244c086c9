"""`export --strip`: the model with its raw head as the only output."""

from dataclasses import dataclass
from pathlib import Path

import onnx

from deploytool.drafts import Drafts
from deploytool.errors import InputError
from deploytool.graph.opset import opset_of
from deploytool.graph.save import save_onnx
from deploytool.heads.probe import InputShape
from deploytool.heads.recognise import Reading
from deploytool.release.earlier import STRIPPED_KEY
from deploytool.release.recovery import Recovered, Removal
from deploytool.release.written import Written
from deploytool.spec.frozen import flag
from deploytool.spec.metadata import as_notes
from deploytool.spec.options import Request


@dataclass(frozen=True)
class Stripped(Written):
    reading: Reading
    removed: Removal


def refuse_idle_options(request: Request, **others: object) -> None:
    others |= {"class_group": request.class_group, "preprocess": request.preprocess}
    if idle := [
        *request.suppression,
        *request.preprocessing,
        *(name for name, value in others.items() if value),
    ]:
        raise InputError(
            f"{flag(idle[0])} has no effect with --strip, which only takes the NMS off",
            hint="leave it out of the flags and of any --config, or use --replace alone",
        )


def write_raw_head(
    label: str, recovered: Recovered | None, shape: InputShape, request: Request, path: Path
) -> Stripped:
    if recovered is None:
        raise InputError(f"'{label}' has no NMS to take off", hint="use it as it is, or leave --strip out")
    model, settings = recovered.model, recovered.settle(request)
    # The contract goes, and may have been all that held the names and the image size.
    names = None if settings.origins.get("names") == "metadata" else settings.names
    notes = as_notes(names, shape.size if shape.origin in ("given", "contract") else None)
    onnx.helper.set_model_props(model.proto, {**model.metadata, **notes, STRIPPED_KEY: "true"})
    opset = opset_of(model.proto)
    with Drafts() as drafts:
        data = save_onnx(model.proto, path, drafts)
    return Stripped(
        source=label,
        path=path,
        opset=opset,
        data_file=data,
        precision=model.precision,
        input=model.input,
        outputs=model.outputs,
        reading=recovered.reading,
        removed=recovered.removal,
    )
