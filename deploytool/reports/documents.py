"""Results as JSON documents."""

import json
from typing import Any

from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema, to_jsonable_python

SCHEMA_VERSION = 1


def to_json(result: Any) -> str:
    document = {"schema_version": SCHEMA_VERSION, **to_jsonable_python(result, inf_nan_mode="null")}
    # JSON has no NaN, and a failing candidate's boxes may hold some.
    return json.dumps(json.loads(json.dumps(document), parse_constant=lambda _: None), indent=2)


def schema_of(kind: type) -> dict[str, Any]:
    """The JSON Schema of what `to_json` gives for that kind of result."""
    schema = TypeAdapter[Any](kind).json_schema(mode="serialization", schema_generator=_Schema)
    schema["properties"] = {"schema_version": {"const": SCHEMA_VERSION}, **schema["properties"]}
    schema["required"].insert(0, "schema_version")
    return {"$schema": _Schema.schema_dialect, **schema}


class _Schema(GenerateJsonSchema):
    def float_schema(self, schema: core_schema.FloatSchema) -> JsonSchemaValue:
        return {"type": ["number", "null"]}

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        """Later releases may add keys."""
        return {
            key: value for key, value in super().model_schema(schema).items() if key != "additionalProperties"
        }
