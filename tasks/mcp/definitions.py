"""Validates a server's tool definitions. An LLM API rejects the whole request if one schema is invalid."""

import json
import re
from collections.abc import Collection, Sequence
from typing import Any, cast

from jsonschema import Draft202012Validator, SchemaError

from ...models.common.base import PulseError
from ...models.common.config_errors import format_suggestion
from ...models.common.masking import mask_secrets
from ...models.common.text import truncate_text
from ...models.mcp import McpToolDefinition
from ..tools.base import MAX_DESCRIPTION_LENGTH

MAX_SCHEMA_LENGTH, MAX_SCHEMA_DEPTH = 16_000, 32

_PARAMETER_NAME = re.compile(r"[A-Za-z0-9_.-]{1,64}")
_UNSUPPORTED_ROOT_KEYS = {"allOf", "anyOf", "enum", "not", "oneOf"}


def select_tools(
    available: Sequence[McpToolDefinition], allowlist: Collection[str]
) -> tuple[list[McpToolDefinition], list[str]]:
    """Return the usable definitions in `allowlist`, masked and bounded, and a problem for each other name."""
    definitions = {definition.name: definition for definition in available}
    tools: list[McpToolDefinition] = []
    problems: list[str] = []
    for name in allowlist:
        if not (definition := definitions.get(name)):
            problems.append(f"the server has no tool {name!r}{format_suggestion(name, definitions)}")
            continue
        try:
            schema = _prepare_schema(definition.input_schema)
        except PulseError as error:
            problems.append(f"the input schema of {name} {error}")
            continue
        description = truncate_text(mask_secrets(definition.description.strip()), MAX_DESCRIPTION_LENGTH)
        tools.append(McpToolDefinition(name=name, description=description, input_schema=schema))
    return tools, [truncate_text(problem, 500) for problem in problems]


def _prepare_schema(raw_schema: dict[str, Any]) -> dict[str, Any]:
    if len(json.dumps(raw_schema)) > MAX_SCHEMA_LENGTH:
        raise PulseError(f"is longer than {MAX_SCHEMA_LENGTH:,} characters")
    schema = {"type": "object", "properties": {}} | _normalize_node(raw_schema, 0)
    schema.pop("$schema", None)
    try:
        Draft202012Validator.check_schema(schema)
    except SchemaError as error:
        raise PulseError(f"is not valid JSON Schema 2020-12: {error.message}") from None
    if schema["type"] != "object" or schema.keys() & _UNSUPPORTED_ROOT_KEYS:
        raise PulseError(f"must be an object without a top-level {', '.join(sorted(_UNSUPPORTED_ROOT_KEYS))}")
    for name in schema["properties"]:
        if not _PARAMETER_NAME.fullmatch(name):
            raise PulseError(f"has the parameter {name!r}, which does not match {_PARAMETER_NAME.pattern}")
    return schema


def _normalize_node(node: Any, depth: int) -> Any:
    """Mask the strings of `node`, and give each array schema the `items` that the OpenAI API requires."""
    if depth > MAX_SCHEMA_DEPTH:
        raise PulseError(f"is nested more than {MAX_SCHEMA_DEPTH} levels deep")
    if isinstance(node, list):
        return [_normalize_node(item, depth + 1) for item in cast(list[object], node)]
    if not isinstance(node, dict):
        return mask_secrets(node) if isinstance(node, str) else node
    normalized = {
        key: _normalize_node(item, depth + 1) for key, item in cast(dict[str, object], node).items()
    }
    if normalized.get("type") == "array":
        normalized.setdefault("items", {})
    return normalized
