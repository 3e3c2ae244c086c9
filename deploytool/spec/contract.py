"""The record that an exported model carries of how it was made. A claim to check, never evidence."""

import json
from collections.abc import Mapping
from typing import Annotated, Literal, TypeVar

from pydantic import Field, ValidationError, model_validator

from deploytool.errors import InputError
from deploytool.files import LARGEST_TEXT_BYTES
from deploytool.spec.frozen import Frozen, complaint
from deploytool.spec.head import Head
from deploytool.spec.preprocess import ChannelOrder, Preprocess
from deploytool.spec.suppression import TENSORRT_TOPK_LIMIT, Suppression
from deploytool.spec.targets import Target, as_run_on
from deploytool.spec.tensors import OutputForm

METADATA_KEY = "deploytool.contract"
LARGEST_SIDE = 16_384

Side = Annotated[int, Field(ge=1, le=LARGEST_SIDE)]
Stored = TypeVar("Stored", bound=Frozen)


class Contract(Frozen):
    format_version: Literal[1, 2, 3] = 3
    target: Target
    head: Head
    preprocess: Preprocess
    input_size: tuple[Side, Side] | None  # height, width; None when the input is not an image
    suppression: Suppression
    names: tuple[str, ...] | None
    source_sha256: str
    outputs: OutputForm = "tensors"
    embedded_input: ChannelOrder | None = None  # of the uint8 [B,H,W,3] pixels, where the graph normalises

    @property
    def suppression_as_run(self) -> Suppression:
        """The settings with the target's limit as `max_candidates`, unless they state a cap."""
        return as_run_on(self.target, self.suppression)

    @model_validator(mode="after")
    def _has_the_size_that_it_needs(self) -> "Contract":
        if self.input_size is None and (self.head.needs_size or self.embedded_input):
            raise ValueError("input_size should be given")
        return self


def read_contract(metadata: Mapping[str, str], source: str) -> Contract | None:
    if METADATA_KEY not in metadata:
        return None
    if len(metadata[METADATA_KEY]) > LARGEST_TEXT_BYTES:
        raise InputError(
            f"the contract in '{source}' is over {LARGEST_TEXT_BYTES:,} characters",
            hint="export the model again",
        )
    return read_versioned(Contract, metadata[METADATA_KEY], source, "export the model again")


def read_versioned(
    kind: type[Stored], text: str | bytes, source: str, remedy: str, what: str = "contract"
) -> Stored:
    newest = kind.model_fields["format_version"].default
    try:
        document = json.loads(text)
        if (version := document["format_version"]) > newest:
            raise InputError(
                f"'{source}' has a version {version} {what}, and this release reads up to {newest}",
                hint="upgrade deploytool",
            )
        # In format 1, a top-left resize truncated the sides.
        if version == 1 and "preprocess" in document and document["preprocess"]["resize"] == "top-left":
            document["preprocess"]["truncate"] = True
        if version < 3 and "suppression" in document:
            document["suppression"] = {"max_candidates": TENSORRT_TOPK_LIMIT, **document["suppression"]}
        return kind.model_validate(document)
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        cause = " ".join(complaint(error)) if isinstance(error, ValidationError) else repr(error)
        raise InputError(f"the {what} in '{source}' is damaged", cause, hint=remedy) from error
