"""Renders the configuration's JSON Schema as a Markdown page."""

import json
from collections.abc import Iterator

from ...models.config.json_schema import JsonSchema
from .schema import ENV_REFERENCE, SAVED_BLOCK_TITLE

_INTRODUCTION = """\
# Configuration reference

Every key of `pulse.toml`, generated from the models by `pulse schema --markdown`.
[Configuration](configuration.md) describes the value formats, and links to a page for each table.

A key that takes a list also accepts a single value. In a check, a channel, a collector, a tool and `[brain]`,
`{ env = "NAME" }` can replace any value except `type` and a channel's routing keys."""
_TYPES = {"string": "string", "integer": "integer", "boolean": "boolean", "object": "table"}
_FORMATS = {"password": "secret", "path": "path"}
_BOUNDS = {"minimum": "from", "exclusiveMinimum": "over", "maximum": "to"}


def render_reference(schema: JsonSchema) -> str:
    keys: JsonSchema = schema["properties"]
    tables = {key: child for key, child in keys.items() if _is_table(child)}
    top_level_rows = _render_rows({key: keys[key] for key in keys if key not in tables})
    parts = [_INTRODUCTION, "## Top-level keys", top_level_rows]
    for key, table in tables.items():
        entry_schema = table.get("additionalProperties")
        parts += [f"## `[{key}.NAME]`" if entry_schema else f"## `[{key}]`", _get_description(table)]
        body: JsonSchema = entry_schema or table
        if "anyOf" in body:
            parts += _render_variants(key, body["anyOf"])
        else:
            parts.append(_render_rows(body["properties"], *body.get("required", ())))
    return "\n\n".join(filter(None, parts))


def _is_table(schema: JsonSchema) -> bool:
    return all(variant.get("type") == "object" for variant in schema.get("anyOf", [schema]))


def _render_variants(section: str, variants: list[JsonSchema]) -> Iterator[str]:
    """Yield the keys shared by all variants, then each variant's own or overridden keys."""
    first, *others = (item["properties"] for item in variants if item["title"] != SAVED_BLOCK_TITLE)
    shared: JsonSchema = {}
    for key in first:
        if others and key != "type" and all(key in item for item in others):
            versions = [item[key] for item in (first, *others)]
            if versions.count(common := max(versions, key=versions.count)) > 1:
                shared[key] = common
    yield _render_rows(shared)
    for variant in variants:
        title = variant["title"]
        heading = f'`type = "{title}"`' if "type" in variant.get("required", ()) else title
        yield f"### {section}: {heading}"
        yield _get_description(variant)
        own_keys = {key: item for key, item in variant["properties"].items() if shared.get(key) != item}
        own_keys.pop("type", None)
        yield _render_rows(own_keys, *variant.get("required", ()))


def _render_rows(keys: JsonSchema, *required: str) -> str:
    cells = [_format_cells(key, child, key in required) for key, child in _flatten_properties(keys)]
    rows = [f"| {' | '.join(row)} |" for row in cells]
    return "\n".join(["| Key | Type | Default | Description |", "|---|---|---|---|", *rows]) if rows else ""


def _flatten_properties(keys: JsonSchema, prefix: str = "") -> Iterator[tuple[str, JsonSchema]]:
    for key, schema in keys.items():
        yield prefix + key, schema
        yield from _flatten_properties(schema.get("properties", {}), f"{prefix}{key}.")


def _format_cells(key: str, schema: JsonSchema, required: bool) -> list[str]:
    default = f"`{json.dumps(schema['default'], ensure_ascii=False)}`" if "default" in schema else ""
    cells = (f"`{key}`", _format_type(schema), "required" if required else default, _get_description(schema))
    return [cell.replace("|", "\\|") for cell in cells]


def _get_description(schema: JsonSchema) -> str:
    return " ".join(schema.get("description", "").split())


def _format_type(schema: JsonSchema) -> str:
    if "title" in schema:
        return schema["title"]
    if "anyOf" in schema:
        return _format_type(next(variant for variant in schema["anyOf"] if variant != ENV_REFERENCE))
    if schema["type"] == "array":
        return f"list: {_format_type(schema['items'])}"
    if isinstance(schema.get("additionalProperties"), dict):
        return f"table: {_format_type(schema['additionalProperties'])}"
    bounds = [f"{word} {schema[key]:,}" for key, word in _BOUNDS.items() if key in schema]
    return " ".join([_FORMATS.get(schema.get("format", "")) or _TYPES.get(schema["type"], "number"), *bounds])
