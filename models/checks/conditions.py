"""Conditions on a JSON document, such as `queue.depth < 100`.

A condition is one comparison, or several joined by `or`. A comparison is `OPERAND OPERATOR VALUE`.

- OPERAND is a path (`a.b`, `a[0]`, `a[-1]`, `a["x.y"]`, `a[*].b` for every element, `$` for the whole
  document), optionally inside `len()`, `size()`, `has()` or `text()`.
  `has(a)` alone means `has(a) == true`. `size()` is `len()` with an object measured in characters.
- OPERATOR is `==`, `!=`, `<`, `<=`, `>` or `>=`; or `in`, `contains`, `like` (a glob) or `matches` (a regular
  expression), each optionally after `not`.
- VALUE is JSON, a single-quoted string, or an operand whose path starts with `$`.

A missing value fails every comparison, `!=` too. Only `has()` accepts one.
"""

import fnmatch
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, NamedTuple, cast

from pydantic import BeforeValidator, Field, PlainSerializer, PlainValidator

from ..common.base import coerce_to_list
from ..common.expressions import TimedPattern
from .comparisons import FUNCTIONS, OPERATORS, convert_booleans, convert_to_number, is_same_json
from .json_paths import (
    MISSING,
    PATH,
    STRING_LITERAL,
    PathStep,
    parse_path,
    parse_string_literal,
    select_values,
)

MAX_CONDITION_LENGTH = 2000
MAX_CONDITIONS = 100

_FUNCTION = re.compile(r"\w+\(")
_OPERATOR = re.compile(r"[=!]=|[<>]=?|(?:not\s+)?(?:in|contains|like|matches)\b", re.IGNORECASE)
_OR = re.compile(r"or\s", re.IGNORECASE)
_STRING = re.compile(STRING_LITERAL)
_ARRAY = re.compile(rf"""\[(?:{STRING_LITERAL}|[^\[\]"'])*+\]""")
_VALUE_HINT = 'a number, a quoted string, true, false, null or a list such as ["a", "b"]'


class Document(NamedTuple):
    """The subject of conditions."""

    value: object
    text: str | None = None
    """The source of `value`, which `text($)`, `like` and `matches` use for the whole document."""
    is_sql_result: bool = False
    """Whether `true` equals 1 and `false` equals 0, and NULL fails `!=` and the `not` operators."""


class ObservedValue(NamedTuple):
    """One value that a comparison was evaluated on."""

    label: str
    """The operand with each `[*]` replaced by an index, such as `len(nodes[2].peers)`."""
    path: str
    actual: object
    """A JSON value or `MISSING`. It is not masked."""
    operator: str
    expected: object
    is_satisfied: bool
    expected_path: str
    """The path that `expected` was read from, or `path` if it is a literal."""


@dataclass(frozen=True)
class Operand:
    steps: tuple[PathStep, ...]
    functions: tuple[str, ...] = ()
    """Innermost first."""

    def resolve_values(self, document: Document, as_text: bool = False) -> Iterator[tuple[str, str, object]]:
        """Yield `(label, path, value)` for each value that the operand selects."""
        uses_source = not self.steps and (self.functions[0] == "text" if self.functions else as_text)
        root = document.text if uses_source and document.text is not None else document.value
        for path, value in select_values(root, self.steps):
            label = path
            for name in self.functions:
                label, value = f"{name}({label})", FUNCTIONS[name](value)
            yield label, path, value


@dataclass(frozen=True)
class Comparison:
    operand: Operand
    operator: str
    expected: object
    """A JSON value or an `Operand`."""
    pattern: TimedPattern | None = None
    is_strict: bool = False
    """Whether `"1"` differs from `1`, as in a `json` table."""

    def evaluate_document(self, document: Document) -> Iterator[ObservedValue]:
        expected, expected_path = self.expected, None
        if isinstance(expected, Operand):
            _, expected_path, expected = next(expected.resolve_values(document))
        name = "==" if self.operator == "!=" else self.operator.removeprefix("not ")
        compare, is_negated = is_same_json if self.is_strict else OPERATORS[name], name != self.operator
        for label, path, actual in self.operand.resolve_values(document, as_text=self.pattern is not None):
            is_present = actual is not MISSING and expected is not MISSING
            has_null = actual is None or (expected is None and expected_path is not None)
            is_present = is_present and not (document.is_sql_result and is_negated and has_null)
            operands = actual, self.pattern or expected
            if document.is_sql_result and isinstance(actual, int) and name in ("==", "in"):
                operands = map(convert_booleans, operands)
            is_satisfied = is_present and compare(*operands) != is_negated
            yield ObservedValue(
                label, path, actual, self.operator, expected, is_satisfied, expected_path or path
            )


@dataclass(frozen=True)
class Condition:
    text: str
    alternatives: tuple[Comparison, ...]

    def __str__(self) -> str:
        return self.text

    @property
    def requires_json(self) -> bool:
        """Whether the condition has a path other than `$`, which a plain-text document cannot have."""
        return any(comparison.operand.steps for comparison in self.alternatives)

    def evaluate_document(self, document: Document) -> list[ObservedValue]:
        """Return the observations of the first alternative that holds, or else those of all alternatives."""
        all_observations: list[ObservedValue] = []
        for comparison in self.alternatives:
            observations = list(comparison.evaluate_document(document))
            if all(observation.is_satisfied for observation in observations):
                return observations
            all_observations += observations
        return all_observations


def parse_condition(value: object) -> Condition:
    """Parse the text form of a condition. Raise `ValueError` with the position of a syntax error."""
    if isinstance(value, Condition):
        return value
    if not isinstance(value, str) or len(value) > MAX_CONDITION_LENGTH:
        raise ValueError(
            f'a condition is a string of at most {MAX_CONDITION_LENGTH:,} characters, like "depth < 100"'
        )
    text = value.strip()
    try:
        return Condition(text, _ConditionParser(text).parse_alternatives())
    except ValueError as error:
        raise ValueError(f"{text!r} is not a valid condition: {error}") from None


def build_table_conditions(table: Mapping[str, object], steps: tuple[PathStep, ...] = ()) -> list[Condition]:
    """Return a strict equality for each leaf of a `json` table."""
    conditions: list[Condition] = []
    for key, expected in table.items():
        path = (*steps, PathStep(f".{key}", key, is_table_key=True))
        if isinstance(expected, dict) and expected:  # an unquoted `db.status` is a TOML table
            conditions += build_table_conditions(cast(dict[str, object], expected), path)
        else:
            comparison = Comparison(Operand(path), "==", cast(object, expected), is_strict=True)
            conditions.append(Condition(key, (comparison,)))
    return conditions


class _ConditionParser:
    def __init__(self, text: str) -> None:
        self._remainder = text

    def parse_alternatives(self) -> tuple[Comparison, ...]:
        alternatives = [self._parse_comparison()]
        while self._consume_token(_OR):
            alternatives.append(self._parse_comparison())
        if self._remainder:
            raise self._build_error("`or` or the end; conditions that must all hold are separate list items")
        return tuple(alternatives)

    def _consume_token(self, pattern: re.Pattern[str]) -> str:
        match = pattern.match(self._remainder)
        self._remainder = self._remainder[match.end() if match else 0 :].lstrip()
        return match[0] if match else ""

    def _build_error(self, expected: str) -> ValueError:
        position = repr(self._remainder[:20]) if self._remainder else "the end"
        return ValueError(f"at {position}, expected {expected}")

    def _parse_comparison(self) -> Comparison:
        operand = self._parse_operand()
        operator = " ".join(self._consume_token(_OPERATOR).lower().split())
        if not operator:
            if operand.functions[-1:] == ("has",):
                return Comparison(operand, "==", True)
            raise self._build_error("an operator: ==, !=, <, <=, >, >=, in, contains, like or matches")
        expected = self._parse_value()
        return Comparison(operand, operator, expected, _compile_expected_value(operator, expected))

    def _parse_operand(self) -> Operand:
        functions: list[str] = []
        while name := self._consume_token(_FUNCTION).removesuffix("(").lower():
            if name not in FUNCTIONS:
                raise ValueError(f"{name}() is not a function; expected len(), size(), has() or text()")
            functions.insert(0, name)
        if not (path := self._consume_token(PATH)):
            raise self._build_error("a path such as nodes[0].up, or $ for the whole document")
        for _ in functions:
            if not self._consume_token(re.compile(r"\)")):
                raise self._build_error("a closing parenthesis")
        return Operand(parse_path(path), tuple(functions))

    def _parse_value(self) -> object:
        if self._remainder.startswith("$") or _FUNCTION.match(self._remainder):
            operand = self._parse_operand()
            if any(step.key is None for step in operand.steps):
                raise ValueError("[*] is allowed only on the left of the operator")
            return operand
        original = self._remainder
        try:
            if literal := self._consume_token(_STRING):
                return parse_string_literal(literal)
            if array := self._consume_token(_ARRAY):
                return json.loads(_STRING.sub(lambda item: json.dumps(parse_string_literal(item[0])), array))
            value, end_index = json.JSONDecoder().raw_decode(original)
        except ValueError, RecursionError:
            self._remainder = original
            raise self._build_error(_VALUE_HINT) from None
        if original[end_index : end_index + 1].strip():
            raise self._build_error(_VALUE_HINT)
        self._remainder = original[end_index:].lstrip()
        return value


def _compile_expected_value(operator: str, expected: object) -> TimedPattern | None:
    """Validate the type of `expected` for `operator`. Return its pattern if the operator takes one."""
    name = operator.removeprefix("not ")
    if name in ("like", "matches"):
        if not isinstance(expected, str):
            raise ValueError(f"`{name}` requires a quoted pattern")
        return TimedPattern(expected if name == "matches" else rf"\A{fnmatch.translate(expected)}")
    if not isinstance(expected, Operand):
        if name[0] in "<>" and convert_to_number(expected) is None:
            raise ValueError(f"`{name}` requires a number")
        if name == "in" and not isinstance(expected, list):
            raise ValueError('`in` requires a list, such as ["a", "b"]')
    return None


_ConditionField = Annotated[Condition, PlainValidator(parse_condition), PlainSerializer(str, str)]
Conditions = Annotated[
    tuple[_ConditionField, ...], Field(max_length=MAX_CONDITIONS), BeforeValidator(coerce_to_list)
]
