"""Translates Uptime Kuma's keywords, JSON queries and DNS conditions."""

import re
from typing import cast

from .check_settings import (
    RECORD_CHARACTER,
    build_record_condition,
    escape_record_text,
    format_literal,
    format_path,
    format_string,
)
from .kuma_records import Monitor
from .plan import Settings
from .secret_values import Secret, UnsupportedError, protect_text, redact_text

_PATH_STEP = re.compile(r"\.(?:([^\W\d]\w*)|`([^`]+)`)|\[(-?\d{1,9})\]")
_RECORD_PATTERNS = {
    "equals": '{}"',
    "contains": f"{RECORD_CHARACTER}*{{}}",
    "starts_with": "{}",
    "ends_with": f'{RECORD_CHARACTER}*{{}}"',
}
_MAX_GROUP_DEPTH = 20


def translate_keyword(monitor: Monitor) -> Settings:
    if not monitor.keyword:
        raise UnsupportedError("its keyword is empty")
    value = protect_text(monitor.keyword)
    if '":' not in monitor.keyword:
        return {"lacks" if monitor.invert_keyword else "contains": value}
    # Kuma searches a JSON body after removing its whitespace.
    tokens = filter(None, re.split(r"([:,{}\[\]])", monitor.keyword))
    pattern = format_string(r"\s*".join(map(re.escape, tokens)))
    condition = f"$ {'not ' if monitor.invert_keyword else ''}matches {pattern}"
    return {"conditions": [Secret(condition) if isinstance(value, Secret) else condition]}


def translate_json_query(monitor: Monitor) -> Settings:
    """Translate a JSONata expression that is a path, optionally inside `$count()`."""
    query, operator, expected = monitor.json_path.strip(), monitor.json_path_operator, monitor.expected_value
    source = f"{query} {operator} {expected}"
    count_call = re.fullmatch(r"\$count\((.*)\)", query)
    path = count_call[1].strip() if count_call else query
    accessors = path[1:] if path.startswith("$") else path if path[:1] in ("", "[") else f".{path}"
    if _PATH_STEP.sub("", accessors) or operator not in ("==", "!=", "<", "<=", ">", ">=", "contains"):
        raise UnsupportedError(f"the JSON query `{redact_text(source)}` is not a path or its $count()")
    steps = (int(index) if index else key or quoted for key, quoted, index in _PATH_STEP.findall(accessors))
    path = format_path(steps).removeprefix("$.")
    operand = f"len({path})" if count_call else path
    if operator == "contains":
        conditions = [f"text({operand}) contains {format_string(expected)}"]
    else:
        conditions = [f"{operand} {operator} {format_literal(expected)}"]
    if operator == "!=" and not count_call:
        conditions.append(f"has({path})")  # Kuma fails on null
    is_secret = isinstance(protect_text(source), Secret)
    return {"conditions": [Secret(conditions[0]), *conditions[1:]] if is_secret else conditions}


def translate_dns_conditions(record_type: str, conditions: list[Settings]) -> Settings:
    """Return settings that pass if one record satisfies the whole expression."""
    if record_type in ("CAA", "SOA", "SRV"):
        raise UnsupportedError(f"the format of {record_type} records differs")
    if len(conditions) == 1 and conditions[0].get("operator") == "equals":
        return {"values": protect_text(str(conditions[0].get("value")))}
    condition = build_record_condition(record_type, _build_lookaheads(conditions, 0))
    return {"conditions": [protect_text(condition)]}


def describe_conditions(conditions: object, depth: int = 0) -> str:
    """Format Kuma's tree of conditions for a comment."""
    words: list[str] = []
    for node in _list_nodes(conditions, depth):
        expression = redact_text(f"{node.get('variable')} {node.get('operator')} {node.get('value')}")
        is_group = node.get("type") == "group"
        words += (
            str(node.get("andOr", "and")),
            f"({describe_conditions(node.get('children'), depth + 1)})" if is_group else expression,
        )
    return " ".join(words[1:])


def _build_lookaheads(conditions: object, depth: int) -> str:
    """Combine the conditions from left to right, without precedence, as Kuma does."""
    pattern = ""
    for node in _list_nodes(conditions, depth):
        operator = str(node.get("operator"))
        if node.get("type") == "group":
            term = _build_lookaheads(node.get("children"), depth + 1)
        elif template := _RECORD_PATTERNS.get(operator.removeprefix("not_")):
            assertion = "?!" if operator.startswith("not_") else "?="
            term = f"({assertion}{template.format(escape_record_text(str(node.get('value'))))})"
        else:
            raise UnsupportedError(f"the operator {operator} is unknown")
        pattern = f"(?:{pattern}|{term})" if pattern and node.get("andOr") == "or" else pattern + term
    return pattern


def _list_nodes(conditions: object, depth: int) -> list[Settings]:
    nodes = cast(list[object], conditions) if isinstance(conditions, list) else [None]
    if depth > _MAX_GROUP_DEPTH or not all(isinstance(node, dict) for node in nodes):
        raise UnsupportedError("its conditions are malformed or nested too deeply")
    return cast(list[Settings], nodes)
