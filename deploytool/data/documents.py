"""Parsing users' JSON files, and saying what a file is when it is not what was asked for."""

import json
import mimetypes
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from deploytool.errors import InputError, gist
from deploytool.files import LARGEST_FILE_BYTES, read_text
from deploytool.kinds import MARKUP, kind_of
from deploytool.spec.frozen import complaint_with_place

COCO_LABELS, COCO_RESULTS = "a COCO labels file", "a COCO results file"
IMAGE_LIST = "a list of images"
OTHER_JSON = "JSON of another kind"
# A JSON object, or the first of a list of them, is known by its keys.
OBJECTS = {
    COCO_LABELS: {"images", "categories"},
    "a COCO file without categories": {"images", "annotations"},
    "a LabelMe file": {"shapes", "imagePath"},
    "a Hugging Face config": {"id2label"},
}
ROWS = {
    COCO_RESULTS: {"image_id", "score"},
    "a list of COCO annotations without scores": {"image_id", "bbox"},
    "a list of COCO categories": {"id", "name"},
    "a Label Studio export": {"data", "annotations"},
}
# Other text is known by how it starts.
STARTS = {
    "a Pascal VOC file": r"(<\?xml.*?>\s*)?<annotation[\s>]",
    "a CVAT XML file": r"(<\?xml.*?>\s*)?<annotations[\s>]",
    "a TensorFlow label map": r"item\s*\{",
    "one image's YOLO labels": r"\d+([ \t]+-?\d*\.\d+){4}",
}
TELLING_CHARACTERS = 4096

Parsed = TypeVar("Parsed")


def read_json(path: Path, wanted: str, hint: str) -> Any:
    """Parses the file, which should be what `wanted` says.

    Pydantic's own parser refuses the lone surrogates that stand for a file name that is not UTF-8.
    """
    text = read_text(path, LARGEST_FILE_BYTES)
    try:
        return json.loads(text, object_hook=_without_outline)
    except (ValueError, RecursionError) as error:
        if (kind := _kind_by_start(text)) or not text.lstrip().startswith(("{", "[")):
            raise wrong_kind(path, kind or "plain text", wanted, hint) from error
        fault = "is not valid JSON" if text.rstrip().endswith(("}", "]")) else "is cut short"
        raise InputError(f"'{path}' {fault}", gist(error), hint=hint) from error


def read_validated(path: Path, schema: TypeAdapter[Parsed], wanted: str, hint: str) -> Parsed:
    """Parses a JSON file and checks it against the schema."""
    document = read_json(path, wanted, hint)
    try:
        return schema.validate_python(document)
    except ValidationError as error:
        if (kind := kind_of_document(document)) == wanted:
            raise InputError(
                f"'{path}' is {wanted}, but has a bad entry", complaint_with_place(error), hint="correct it"
            ) from error
        if kind != OTHER_JSON:
            raise wrong_kind(path, kind, wanted, hint) from error
        outermost = {"dict": "an object", "list": "a list"}.get(type(document).__name__, "a single value")
        cause = complaint_with_place(error) if error.errors()[0]["loc"] else f"it holds {outermost}"
        raise InputError(f"'{path}' is valid JSON, but not {wanted}", cause, hint=hint) from error


def _without_outline(entry: dict[str, Any]) -> dict[str, Any]:
    """Keeps only whether there is a segmentation: none is read, and they are most of a COCO file."""
    if "segmentation" in entry and "bbox" in entry:
        entry["segmentation"] = bool(entry["segmentation"])
    return entry


def wrong_kind(path: Path, kind: str, wanted: str, hint: str) -> InputError:
    return InputError(f"'{path}' is {kind}, not {wanted}", hint=hint)


def kind_of_text(text: str) -> str | None:
    """Says which of the known formats the text is in, if any."""
    if text.lstrip().startswith(("{", "[")):
        with suppress(ValueError, RecursionError):
            return kind_of_document(json.loads(text, object_hook=_without_outline))
    return _kind_by_start(text)


def kind_of_document(document: object) -> str:
    """Says what parsed JSON is."""
    kinds, entry = (ROWS, document[0]) if isinstance(document, list) and document else (OBJECTS, document)
    present = entry.keys() if isinstance(entry, dict) else set()
    return next((kind for kind, keys in kinds.items() if keys <= present), OTHER_JSON)


def _kind_by_start(text: str) -> str | None:
    first, _, rest = text.strip().partition("\n")
    if first.startswith(("{", "[")) and rest.lstrip().startswith(first[0]):
        with suppress(ValueError, RecursionError):
            json.loads(first)
            return "JSON Lines (a document on each line)"
    start = text.lstrip()[:TELLING_CHARACTERS]
    if kind := next((kind for kind, pattern in STARTS.items() if re.match(pattern, start)), None):
        return kind
    if (kind := kind_of(start.encode())) in MARKUP.values():
        return kind
    media, _ = mimetypes.guess_type("image" + Path(first[-20:].strip('"\r ')).suffix)
    return IMAGE_LIST if media and media.startswith("image/") else None
