"""The chosen setting as a config file, with all that `export` needs to give the boxes that were scored."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomli_w
from pydantic_core import to_jsonable_python

from deploytool.data.names import spelled
from deploytool.drafts import write_atomically
from deploytool.errors import InputError, storable
from deploytool.heads.settings import Settings
from deploytool.ownership import sealed
from deploytool.spec.options import Request
from deploytool.spec.suppression import Suppression


def options_for_export(spec: Suppression, settings: Settings, request: Request) -> dict[str, Any]:
    """As keyword arguments."""
    options: dict[str, Any] = spec.in_effect()
    # Also when it is now empty, or --replace would keep the groups of the old contract.
    if settings.suppression.class_group:
        options["class_group"] = [spelled(group, settings.names) for group in options.get("class_group", ())]
    options |= {
        **settings.preprocess.options,
        "input_shape": [each for each in request.input_shape or () if each] or None,
        "weights": request.weights and str(request.weights),
        "anchors": request.anchors or None,
        "names": settings.names if settings.is_stated("names") else None,
        "head": request.head,
    }
    return {
        name: value
        for name, value in to_jsonable_python(options, exclude_none=True).items()
        if value is not None
    }


def write_config(path: Path, options: Mapping[str, Any]) -> None:
    values = {name.replace("_", "-"): value for name, value in options.items()}
    if "weights" in values:
        values["weights"] = os.path.relpath(Path(values["weights"]).resolve(), path.parent.resolve())
        if storable(values["weights"]) != values["weights"]:
            raise InputError(f"TOML cannot hold the path '{values['weights']}'", hint="a name in UTF-8")
    write_atomically(path, sealed(tomli_w.dumps(values).encode()))
