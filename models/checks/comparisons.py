"""The operators and functions of conditions, over JSON values."""

import json
import math
import operator
import re
from collections.abc import Callable, Sized
from decimal import Decimal
from typing import Any, cast

from ..common.expressions import TimedPattern
from .json_paths import MISSING

_NUMBER = re.compile(r"[+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d{1,3})?", re.ASCII)
_MAX_NUMBER_LENGTH = 100


def convert_to_text(value: object) -> str:
    """Return a string as it is, and any other value as compact JSON."""
    if isinstance(value, str):
        return value
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=str)


def convert_to_number(value: object) -> float | None:
    """Return the number that `value` is or spells. A boolean and NaN are not numbers."""
    if isinstance(value, Decimal):
        value = str(value)
    if isinstance(value, str):
        text = value.strip()
        if len(text) > _MAX_NUMBER_LENGTH or not _NUMBER.fullmatch(text):
            return None
        return int(text) if text.lstrip("+-").isdecimal() else float(text)
    if isinstance(value, bool) or (isinstance(value, float) and math.isnan(value)):
        return None
    return value if isinstance(value, int | float) else None


def is_same_json(actual: object, expected: object) -> bool:
    """Compare by JSON equality, in which `true` does not equal 1."""
    return actual == expected and isinstance(actual, bool) == isinstance(expected, bool)


def convert_booleans(value: object) -> object:
    """Return `value` with each boolean as 0 or 1, also inside a list."""
    if isinstance(value, list):
        return list(map(convert_booleans, cast(list[object], value)))
    return int(value) if isinstance(value, bool) else value


def _is_equal(actual: object, expected: object) -> bool:
    """Compare by JSON equality, except that a string equals the number or boolean that it spells."""
    if isinstance(actual, str) == isinstance(expected, str):
        return is_same_json(actual, expected)
    if isinstance(actual, bool) or isinstance(expected, bool):
        return convert_to_text(actual) == convert_to_text(expected)
    number = convert_to_number(actual)
    return number is not None and number == convert_to_number(expected)


def _has_element(container: object, element: object) -> bool:
    if isinstance(container, list):
        return any(_is_equal(item, element) for item in cast(list[object], container))
    return convert_to_text(element) in convert_to_text(container)


def _build_ordering(compare: Callable[[float, float], bool]) -> Callable[[object, object], bool]:
    def compare_numbers(actual: object, expected: object) -> bool:
        left, right = convert_to_number(actual), convert_to_number(expected)
        return left is not None and right is not None and compare(left, right)

    return compare_numbers


def _matches_pattern(actual: object, pattern: TimedPattern) -> bool:
    return pattern.search(convert_to_text(actual))


def _get_length(value: object) -> object:
    if value is MISSING or value is None:
        return MISSING
    return len(cast(Sized, value) if isinstance(value, list | dict) else convert_to_text(value))


OPERATORS: dict[str, Callable[[object, Any], bool]] = {
    "==": _is_equal,
    "<": _build_ordering(operator.lt),
    "<=": _build_ordering(operator.le),
    ">": _build_ordering(operator.gt),
    ">=": _build_ordering(operator.ge),
    "in": lambda actual, options: _has_element(options, actual),
    "contains": _has_element,
    "like": _matches_pattern,
    "matches": _matches_pattern,
}

FUNCTIONS: dict[str, Callable[[object], object]] = {
    "len": _get_length,
    "size": lambda value: _get_length(
        convert_to_text(cast(object, value)) if isinstance(value, dict) else value
    ),
    "has": lambda value: value is not MISSING and value is not None,
    "text": lambda value: MISSING if value is MISSING else convert_to_text(value),
}
