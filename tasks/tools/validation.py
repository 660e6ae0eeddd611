"""Validates a tool's arguments against its JSON Schema, with a timeout on the schema's patterns."""

from collections.abc import Iterator, Mapping
from typing import Any

from jsonschema import Draft202012Validator, ValidationError, validate, validators
from referencing import Registry

from ...models.common.expressions import TimedPattern, limit_search_time

_MAX_SEARCH_TIME_S = 5


def validate_arguments(arguments: Mapping[str, Any], schema: dict[str, Any]) -> None:
    """Raise `ValidationError` if `arguments` violate `schema`, or `ExpressionTimeoutError`."""
    with limit_search_time(_MAX_SEARCH_TIME_S):
        # The default registry would fetch a `$ref` to a URL, which an MCP server's schema may contain.
        validate(arguments, schema, _Validator, registry=Registry[Any]())


def _check_pattern(validator: Any, pattern: str, instance: Any, _: Any) -> Iterator[ValidationError]:
    if validator.is_type(instance, "string") and not TimedPattern(pattern).search(instance):
        yield ValidationError(f"{instance!r} does not match {pattern!r}")


def _check_pattern_properties(
    validator: Any, subschemas: dict[str, Any], instance: Any, _: Any
) -> Iterator[ValidationError]:
    if validator.is_type(instance, "object"):
        for pattern, subschema in subschemas.items():
            for key in filter(TimedPattern(pattern).search, instance):
                yield from validator.descend(instance[key], subschema, path=key, schema_path=pattern)


def _check_additional_properties(
    validator: Any, subschema: Any, instance: Any, schema: dict[str, Any]
) -> Iterator[ValidationError]:
    """Apply `patternProperties` before the default implementation, which would search with `re`."""
    if validator.is_type(instance, "object"):
        patterns = [TimedPattern(pattern) for pattern in schema.get("patternProperties", ())]
        unmatched = {key: instance[key] for key in instance if not any(item.search(key) for item in patterns)}
        check_default: Any = Draft202012Validator.VALIDATORS["additionalProperties"]
        yield from check_default(
            validator, subschema, unmatched, {"properties": schema.get("properties", {})}
        )


_Validator: Any = validators.extend(  # pyright: ignore[reportUnknownMemberType, reportUnknownVariableType]
    Draft202012Validator,
    {
        "pattern": _check_pattern,
        "patternProperties": _check_pattern_properties,
        "additionalProperties": _check_additional_properties,
    },
)
