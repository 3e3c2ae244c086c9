"""Results as JSON documents."""

import json
from typing import Any

from pydantic_core import to_jsonable_python

SCHEMA_VERSION = 1


def to_json(result: Any) -> str:
    document = {"schema_version": SCHEMA_VERSION, **to_jsonable_python(result, inf_nan_mode="null")}
    # JSON has no NaN, and a failing candidate's boxes may hold some.
    return json.dumps(json.loads(json.dumps(document), parse_constant=lambda _: None), indent=2)
