"""Builds the JSON Schema of a model's TOML form. `title` is the display name of a type."""

from datetime import time, timedelta
from typing import Any, cast

from pydantic import BaseModel, TypeAdapter
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import core_schema

from ..common.times import format_duration

JsonSchema = dict[str, Any]

STRING_SCHEMA: JsonSchema = {"type": "string"}
_ID_SCHEMA: JsonSchema = {"type": ["string", "integer"], "title": "id"}
_TIME_SCHEMA: JsonSchema = STRING_SCHEMA | {"title": "time of day"}


def allow_one_or_many(schema: JsonSchema) -> JsonSchema:
    array = schema if schema.get("type") == "array" else {"type": "array", "items": schema}
    return {"anyOf": [array, array["items"]]}


def build_enum_schema(*words: str) -> JsonSchema:
    """Return a case-insensitive enum: `enum` for editor completion, and a pattern for other letter cases."""
    patterns = ("".join(f"[{c}{c.upper()}]" if c.isalpha() else c for c in word) for word in words)
    return {
        "title": ", ".join(f"`{word}`" for word in words),
        "anyOf": [{"enum": list(words)}, STRING_SCHEMA | {"pattern": f"^({'|'.join(patterns)})$"}],
    }


# The input schemas of before-validators, which pydantic cannot infer, by validator function name.
_VALIDATOR_SCHEMAS: dict[str, JsonSchema] = {
    "parse_duration": {"type": ["string", "number"], "pattern": r"\d\s*[A-Za-z]", "title": "duration"},
    "parse_percent": {"type": ["number", "string"], "minimum": 0, "maximum": 100, "title": "percentage"},
    "parse_size": {"type": ["string", "number"], "title": "size"},
    "parse_time_of_day": _TIME_SCHEMA,
    "parse_weekday": STRING_SCHEMA | {"title": "weekday"},
    "parse_zone": STRING_SCHEMA | {"title": "time zone"},
    "parse_pattern": STRING_SCHEMA | {"title": "regular expression"},
    "_compile_pattern": STRING_SCHEMA | {"title": "regular expression"},
    "_coerce_condition": STRING_SCHEMA | {"title": "expression"},
    "_parse_metric_patterns": {
        "anyOf": [allow_one_or_many(STRING_SCHEMA), {"type": "boolean"}],
        "title": "text, a list, or `true`",
    },
    "parse_condition": STRING_SCHEMA | {"title": "condition"},
    "_parse_chat_id": _ID_SCHEMA,
    "_parse_boundary": STRING_SCHEMA | {"title": "time of day, or date and time"},
    "_parse_command": allow_one_or_many({"type": ["string", "number"]}) | {"title": "command"},
    "_parse_function": STRING_SCHEMA | {"title": "function"},
    "_parse_statuses": allow_one_or_many(_ID_SCHEMA | {"title": "HTTP status"}),
    "_coerce_to_strings": allow_one_or_many(_ID_SCHEMA | {"title": "text"}),
    "_parse_optional_time": {"anyOf": [_TIME_SCHEMA, {"const": False}], "title": "time of day, or `false`"},
    "build_user_ids_validator": allow_one_or_many(_ID_SCHEMA),
}


def build_table_schema(model: type[BaseModel]) -> JsonSchema:
    model.model_rebuild()
    raw_schema = TypeAdapter(model).json_schema(schema_generator=_TomlSchemaGenerator)
    schema: JsonSchema = _resolve_references(raw_schema, raw_schema.get("$defs", {}))
    for name, field in model.model_fields.items():
        # A subclass that only overrides a default inherits the field's description.
        fields = (base.model_fields.get(name) for base in model.__mro__ if issubclass(base, BaseModel))
        if description := next((info.description for info in fields if info and info.description), None):
            schema["properties"][field.alias or name]["description"] = description
    return {key: schema[key] for key in ("type", "description", "properties", "required") if key in schema}


class _TomlSchemaGenerator(GenerateJsonSchema):
    def function_before_schema(self, schema: core_schema.BeforeValidatorFunctionSchema) -> JsonSchema:
        if override := _VALIDATOR_SCHEMAS.get(name := _get_validator_name(schema)):
            return dict(override)
        inner = super().function_before_schema(schema)
        if name == "normalize_case" and "enum" in inner:
            return build_enum_schema(*inner["enum"])
        return allow_one_or_many(inner) if inner.get("type") == "array" else inner

    def function_plain_schema(self, schema: core_schema.PlainValidatorFunctionSchema) -> JsonSchema:
        return dict(_VALIDATOR_SCHEMAS[_get_validator_name(schema)])

    def nullable_schema(self, schema: core_schema.NullableSchema) -> JsonSchema:
        """Omit the null variant, since TOML has no null."""
        return self.generate_inner(schema["schema"])

    def default_schema(self, schema: core_schema.WithDefaultSchema) -> JsonSchema:
        inner, default = self.generate_inner(schema["schema"]), schema.get("default")
        if isinstance(default, BaseModel) or default in (None, "", (), [], {}):
            return inner
        if isinstance(default, timedelta):
            default = format_duration(default).replace(" ", "").replace("min", "m")
        elif isinstance(default, time):
            default = f"{default:%H:%M}"
        return inner | {"default": self.encode_default(default)}

    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchema:
        return {key: value for key, value in super().model_schema(schema).items() if key != "title"}

    def field_title_should_be_set(self, schema: object) -> bool:
        return False


def _get_validator_name(schema: Any) -> str:
    """Return the validator function's name or, for a closure, the name of its factory."""
    return getattr(schema["function"]["function"], "__qualname__", "").partition(".")[0]


def _resolve_references(value: object, definitions: JsonSchema) -> Any:
    if isinstance(value, list):
        return [_resolve_references(item, definitions) for item in cast(list[object], value)]
    if not isinstance(value, dict):
        return value
    schema = dict(cast(JsonSchema, value))
    if reference := schema.pop("$ref", None):
        schema = definitions[reference.rpartition("/")[2]] | schema
    return {key: _resolve_references(item, definitions) for key, item in schema.items()}
