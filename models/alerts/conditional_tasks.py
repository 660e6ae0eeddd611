"""Conditional tasks: user-defined LLM prompts that are sent when a check's data meets a condition."""

import re
import string
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Annotated, Any

from pydantic import BeforeValidator
lazy from jinja2 import TemplateSyntaxError, UndefinedError

from ..common.base import ConfigSection
from ..common.text import truncate_text
lazy from .condition_sandbox import ConditionSandbox, evaluate_with_timeout

MAX_FIELD_LENGTH = 4000

_COMPARED_STATUS = r"(?<![\w.])status\s*[=!]=\s*"
_QUOTED_STATUS = re.compile(rf"""({_COMPARED_STATUS}['"])((?i:ok|warning|warn|error|critical))(?=['"])""")
_LARGE_WIDTH = re.compile(r"\d{6}")

Condition = Callable[[dict[str, Any]], object]


@lru_cache(maxsize=1000)  # also makes two loads of the same configuration compare equal
def compile_condition(source: str) -> Condition:
    """Compile an expression such as `status == "error" and gb_free < 10` to a function."""
    if unquoted_status := re.search(rf"{_COMPARED_STATUS}([A-Za-z]+)", source):
        raise ValueError(f"put quotes around the status, as in status == '{unquoted_status[1].lower()}'")
    # Without normalization, 'ERROR' and 'warning' would never match, and the task would never fire.
    normalized = _QUOTED_STATUS.sub(lambda match: match[1] + match[2].lower().removesuffix("ing"), source)
    try:
        expression = ConditionSandbox().compile_expression(normalized)
    except TemplateSyntaxError as error:
        raise ValueError(f"{source!r} is not an expression: {error.message}") from None

    def evaluate_condition(data: dict[str, Any]) -> object:
        try:
            return evaluate_with_timeout(source, lambda: expression(data))
        except UndefinedError as error:
            raise KeyError(error.message) from None

    return evaluate_condition


def _coerce_condition(value: object) -> object:
    return compile_condition(value) if isinstance(value, str) else value


class ConditionalTask(ConfigSection):
    when: Annotated[Condition, BeforeValidator(_coerce_condition)]
    """An expression over a check's `status`, `message` and data."""
    prompt: str
    """The prompt template. Data fields in braces are substituted, as in `{gb_free:.1f}`."""
    check: str | None = None
    """The check's name, or a glob. Default: every check."""
    channel: str | None = None
    """Default: the channels of the check's alerts."""


def render_prompt(template: str, data: Mapping[str, Any]) -> str:
    """Format `template` like `str.format`, but never raise: a template error must not drop an alert."""
    formatter = string.Formatter()
    try:
        pieces = list(formatter.parse(template))
    except ValueError:
        return template
    text: list[str] = []
    for literal, field, spec, conversion in pieces:
        text.append(literal)
        if field is None:
            continue
        if not field.partition(".")[0].partition("[")[0].replace("-", "_").isidentifier():
            text.append(f"{{{field}{':' if spec else ''}{spec}}}")  # such as JSON quoted in the prompt
            continue
        try:
            value = data[field] if field in data else formatter.get_field(field, (), data)[0]
        except LookupError, AttributeError, TypeError, ValueError:
            text.append(f"({field}: not available)")
            continue
        is_too_wide = _LARGE_WIDTH.search(spec or "")
        try:
            formatted_value = format(
                formatter.convert_field(value, conversion), "" if is_too_wide else spec or ""
            )
        except TypeError, ValueError:
            formatted_value = str(value)
        text.append(truncate_text(formatted_value, MAX_FIELD_LENGTH))
    return "".join(text)
