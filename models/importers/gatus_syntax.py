"""Parses Gatus's conditions, and evaluates them on a known value as Gatus does."""

import fnmatch
import operator
import re
from contextlib import suppress
from dataclasses import dataclass

from ..common.go_durations import parse_go_duration
from .secret_values import UnsupportedError

_ORDERINGS = {"<=": operator.le, ">=": operator.ge, ">": operator.gt, "<": operator.lt}
_MIRRORED_OPERATORS = {"<": ">", "<=": ">=", ">": "<", ">=": "<="}
_PLACEHOLDER = re.compile(
    r"(?:(?-i:(len|has))\()?\[(STATUS|IP|DNS_RCODE|RESPONSE_TIME|BODY|CONNECTED|CERTIFICATE_EXPIRATION"
    r"|DOMAIN_EXPIRATION|CONTEXT)\]((?:[.\[].*)?)(?(1)\))",
    re.IGNORECASE | re.DOTALL,
)
_PATH_STEP = re.compile(r"""\.?\[(\d{1,9})\]|\.?\[(["'])(.*?)\2\]|\.([^.\[\]]+)""")


@dataclass(frozen=True)
class Placeholder:
    name: str
    function: str
    """`len`, `has` or empty."""
    path: tuple[str | int, ...]


@dataclass(frozen=True)
class GatusCondition:
    subject: Placeholder
    operator: str
    expected: str
    """The other operand as it is written."""

    @property
    def is_equality(self) -> bool:
        return self.operator in ("==", "!=")

    @property
    def glob(self) -> str | None:
        """The argument of `pat()`, in the syntax of `fnmatch`."""
        if (pattern := self._get_argument("pat")) is None:
            return None
        return re.sub(r"\\(.)|\[\^", _translate_glob_token, pattern)

    @property
    def substring(self) -> str | None:
        """The text in `pat(*TEXT*)`, if it has no wildcard."""
        match = re.fullmatch(r"\*([^*?\[]+)\*", self.glob or "")
        return match[1] if match else None

    @property
    def options(self) -> list[str]:
        """The arguments of `any()`, or else the single expected value."""
        arguments = self._get_argument("any")
        return [self.expected] if arguments is None else [option.strip() for option in arguments.split(",")]

    @property
    def number(self) -> float:
        """The expected value of an ordering. A duration is in milliseconds, and other text is 0."""
        if seconds := parse_go_duration(self.expected):
            return round(seconds * 1000)
        if re.fullmatch(r"[+-]?(?:\d{1,19}\.?\d{0,19}|\.\d{1,19})(?:e\d{1,2})?", self.expected, re.ASCII):
            with suppress(ValueError):
                return int(self.expected)
            return float(self.expected)
        return 0

    def accepts_value(self, value: str) -> bool:
        if not self.is_equality:
            return _ORDERINGS[self.operator](int(value) if value.isdecimal() else 0, self.number)
        is_equal = value in self.options if self.glob is None else fnmatch.fnmatchcase(value, self.glob)
        return is_equal == (self.operator == "==")

    def _get_argument(self, function: str) -> str | None:
        is_call = (
            self.is_equality and self.expected.startswith(f"{function}(") and self.expected.endswith(")")
        )
        return self.expected[len(function) + 1 : -1] if is_call else None


def parse_condition(text: str) -> GatusCondition:
    """Parse `text` with a placeholder on the left. Gatus tries the operators in this order."""
    for symbol in ("==", "!=", *_ORDERINGS):
        if f" {symbol} " in text:
            left, right = (operand.strip() for operand in text.split(f" {symbol} ")[:2])
            if subject := parse_placeholder(left):
                return GatusCondition(subject, symbol, right)
            if subject := parse_placeholder(right):
                return GatusCondition(subject, _MIRRORED_OPERATORS.get(symbol, symbol), left)
            raise UnsupportedError("it has no placeholder")
    raise UnsupportedError("it has no operator with a space on each side")


def parse_placeholder(operand: str) -> Placeholder | None:
    if not (match := _PLACEHOLDER.fullmatch(operand)):
        return None
    if _PATH_STEP.sub("", match[3]):
        raise UnsupportedError("its JSON path is invalid")
    steps = (int(index) if index else quoted or key for index, _, quoted, key in _PATH_STEP.findall(match[3]))
    return Placeholder(match[2].upper(), match[1] or "", tuple(steps))


def _translate_glob_token(match: re.Match[str]) -> str:
    if match[1] is None:
        return "[!"
    return f"[{match[1]}]" if match[1] in "*?[" else match[1]
