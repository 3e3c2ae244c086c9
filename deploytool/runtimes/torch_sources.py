"""Which form of PyTorch model a source is. PyTorch loads only once that is known."""

import zipfile
from pathlib import Path

from deploytool.errors import InputError
from deploytool.files import read_start
from deploytool.runtimes.catalogue import Source
from deploytool.runtimes.model import Model
from deploytool.runtimes.packages import require
from deploytool.runtimes.sources import checkpoint_refusal, factory_in, not_a_model

DEVICES = {None: "cpu", "pytorch-cuda": "cuda"}


def open_pytorch(given: Source) -> Model:
    source, rest, device = given.label, given.name, DEVICES[given.runtime]
    if rest.startswith("ultralytics:"):
        path = Path(rest.removeprefix("ultralytics:"))
        read_start(path)  # Ultralytics would download a file that is missing
        require("ultralytics", f"'{source}'")
        from deploytool.runtimes.ultralytics import UltralyticsModel

        return UltralyticsModel(source, path, device)
    if factory := factory_in(source):
        require("torch", f"'{source}'")
        from deploytool.runtimes.factory import from_factory

        return from_factory(source, factory["module"], factory["name"], given.weights, device)
    return _open_archive(source, Path(rest), device)


def _open_archive(label: str, path: Path, device: str) -> Model:
    try:
        with zipfile.ZipFile(path) as archive:
            members = {Path(name).name for name in archive.namelist()}
    except (zipfile.BadZipFile, OSError) as error:
        raise InputError(f"'{path}' is cut short or damaged", hint="save or download it again") from error
    if "recording.json" in members:
        raise InputError(
            f"'{path}' is a recording, which holds no model",
            hint="deploytool verify or predict, which take it as it is",
        )
    scripted = "constants.pkl" in members
    if not scripted and not members & {"archive_format", "serialized_exported_program.json"}:
        raise checkpoint_refusal(path) if "data.pkl" in members else not_a_model(path, "a ZIP archive")
    require("torch", f"'{label}'")
    from deploytool.runtimes.pytorch import from_exported_program, from_torchscript

    return (from_torchscript if scripted else from_exported_program)(label, path, device)
