"""The record that an exported model carries of how it was made. A claim to check, never evidence."""

import json
from collections.abc import Mapping
from typing import Annotated, Literal

from pydantic import Field, ValidationError

from deploytool.errors import InputError
from deploytool.spec.frozen import Frozen, complaint
from deploytool.spec.head import Head
from deploytool.spec.preprocess import Preprocess
from deploytool.spec.suppression import Suppression

METADATA_KEY = "deploytool.contract"
FORMAT_VERSION = 1
LARGEST_SIDE = 16_384

Side = Annotated[int, Field(ge=1, le=LARGEST_SIDE)]
Target = Literal["onnxruntime", "portable"]


class Contract(Frozen):
    format_version: Literal[1] = 1
    target: Target
    head: Head
    preprocess: Preprocess
    input_size: tuple[Side, Side] | None  # height, width; None when the input is not an image
    suppression: Suppression
    names: tuple[str, ...] | None
    source_sha256: str


def read_contract(metadata: Mapping[str, str], source: str) -> Contract | None:
    if METADATA_KEY not in metadata:
        return None
    try:
        document = json.loads(metadata[METADATA_KEY])
        version = document["format_version"]
        if version > FORMAT_VERSION:
            raise InputError(
                f"'{source}' has a version {version} contract, and this release reads up to {FORMAT_VERSION}",
                hint="upgrade deploytool",
            )
        return Contract.model_validate(document)
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        cause = " ".join(complaint(error)) if isinstance(error, ValidationError) else repr(error)
        raise InputError(
            f"the contract in '{source}' is damaged", cause, hint="export the model again"
        ) from error
