"""Generates the JSON Schema of `pulse.toml` from its models."""

from collections.abc import Mapping

from pydantic import BaseModel

from ...blocks.brain import Brain
from ...blocks.channels import CHANNEL_TYPES, load_channel_class
from ...blocks.collectors import COLLECTOR_TYPES, get_collector_class
from ...models.alerts.conditional_tasks import ConditionalTask
from ...models.config.json_schema import STRING_SCHEMA, JsonSchema, build_enum_schema, build_table_schema
from ...models.config.settings import ChannelRoute, Config
from ...models.schedules.scheduled_tasks import ScheduledTask
from ..checks import get_check_class, list_check_types
from ..tools import TOOL_TYPES, get_tool_class
from ..tools.mcp_settings import McpClientSettings

ENV_REFERENCE: JsonSchema = {"$ref": "#/definitions/env"}
SAVED_BLOCK_TITLE = "saved Block"
_BLOCK = STRING_SCHEMA | {"description": "The type and the name of a saved Block, like `slack-channel/ops`."}


def build_config_schema() -> JsonSchema:
    """Return the schema in draft 7, which editors support best. Table variants are a titled `anyOf`."""
    schema = _build_table(build_table_schema(Config))
    keys = schema["properties"]
    route = build_table_schema(ChannelRoute)["properties"]
    del route["type"]
    type_key = {"type": STRING_SCHEMA}  # optional with `block`
    variants = {
        "checks": _build_typed_tables({name: get_check_class(name) for name in list_check_types()}),
        "channels": _build_typed_tables({name: load_channel_class(name) for name in CHANNEL_TYPES}, **route)
        | _build_saved_block(route | type_key),
        "collectors": _build_typed_tables({name: get_collector_class(name) for name in COLLECTOR_TYPES})
        | _build_saved_block(type_key),
        "tasks": {
            "conditional": _build_table(build_table_schema(ConditionalTask)),
            "scheduled": _build_table(build_table_schema(ScheduledTask)),
        },
        "tools": {name: _build_tool_table(name) for name in TOOL_TYPES.values()},
    }
    for key, tables in variants.items():
        keys[key]["additionalProperties"] = _build_any_of(tables)
    keys["mcp"]["additionalProperties"] = _build_table(_build_env_schema(McpClientSettings))
    brains = {"inline": _build_table(_build_env_schema(Brain))} | _build_saved_block({})
    keys["brain"] = {"description": Config.model_fields["brain"].description or ""} | _build_any_of(brains)
    variable = STRING_SCHEMA | {"description": "The environment variable that holds the value."}
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "pulse.toml",
        **schema,
        "definitions": {"env": _build_table({"properties": {"env": variable}, "required": ["env"]})},
    }


def _build_typed_tables(models: Mapping[str, type[BaseModel]], **extra_keys: JsonSchema) -> JsonSchema:
    tables: dict[str, JsonSchema] = {}
    for name, model in sorted(models.items()):
        schema = _build_env_schema(model)
        schema["properties"] |= {"type": build_enum_schema(name)} | extra_keys
        # `host` may include the port.
        required = [key for key in schema.get("required", ()) if key != "port"]
        tables[name] = _build_table(schema | {"required": ["type", *required]})
    return tables


def _build_saved_block(extra_keys: JsonSchema) -> dict[str, JsonSchema]:
    schema = {"properties": {"block": _BLOCK} | extra_keys, "required": ["block"]}
    return {SAVED_BLOCK_TITLE: _build_table(schema)}


def _build_tool_table(tool_type: str) -> JsonSchema:
    schema = _build_env_schema(get_tool_class(tool_type))
    aliases = [alias for alias, target in TOOL_TYPES.items() if target == tool_type]
    schema["properties"]["type"] = build_enum_schema(*aliases)
    return _build_table(schema)


def _build_table(schema: JsonSchema) -> JsonSchema:
    return {"type": "object", **schema, "additionalProperties": False}


def _build_any_of(tables: Mapping[str, JsonSchema]) -> JsonSchema:
    return {"anyOf": [{"title": title, **table} for title, table in tables.items()]}


def _build_env_schema(model: type[BaseModel]) -> JsonSchema:
    """Return the schema of `model`, with `{ env = "NAME" }` allowed in place of any value."""
    schema = build_table_schema(model)
    properties = {key: _allow_env_reference(child) for key, child in schema["properties"].items()}
    return schema | {"properties": properties}


def _allow_env_reference(schema: JsonSchema) -> JsonSchema:
    annotations = {key: schema[key] for key in ("description", "default") if key in schema}
    value = {key: item for key, item in schema.items() if key not in annotations}
    return annotations | {"anyOf": [_allow_nested_env(value), ENV_REFERENCE]}


def _allow_nested_env(schema: JsonSchema) -> JsonSchema:
    schema = dict(schema)
    for key in ("items", "additionalProperties"):
        if isinstance(schema.get(key), dict):
            schema[key] = _allow_env_reference(schema[key])
    if "anyOf" in schema:
        schema["anyOf"] = [_allow_nested_env(child) for child in schema["anyOf"]]
    return schema
