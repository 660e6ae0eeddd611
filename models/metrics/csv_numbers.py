"""Parses a CSV column of numbers with any decimal separator, digit grouping and units."""

import re
from collections import Counter
from collections.abc import Mapping
from math import isfinite
from typing import Literal

from ..common.base import PulseError

type DecimalSeparator = Literal["point", "comma"]

_MISSING = re.compile(
    r"|[-\u2013\u2014?]+|[+-]?(nan|inf|infinity|∞)|n/?a|n\.a\.|null|nil|none|\\n|undefined|unavailable|unknown"
    r"|missing|no data|#[a-z/0]+[!?]?",
    re.IGNORECASE,
)
_NUMBER = re.compile(
    r"'?(?P<sign>[-+\u2212(]?)[$€£]?\s?(?P<inner_sign>-?)"
    r"(?P<digits>[.,]?\d+(?:[.,]\d+|[\s'\u2019]\d{3}(?!\d))*)\.?"
    r"(?P<exponent>[eE][-+]?\d+)?\s*(?P<unit>(?:[^\W\d]|[%°$€£\ufffd])[^\d()]{0,15})?\)?"
)
_DIGIT_GROUPING = re.compile(r"[\s'\u2019]")
_GROUPED_INTEGER = re.compile(r"[1-9]\d{0,2}(?:[.,]\d{2,3})*[.,]\d{3}")
_SECONDS_BY_UNIT = {
    "ns": 1e-9,
    "µs": 1e-6,
    "us": 1e-6,
    "ms": 1e-3,
    "s": 1,
    "min": 60,
    "mins": 60,
    "h": 3600,
    "hour": 3600,
    "hours": 3600,
    "day": 86_400,
    "days": 86_400,
}
_PREFIXED_UNIT = re.compile(r"(?P<prefix>[kKMGTP])(?P<binary>i?)\s?(?P<base>.*)")
_COUNT_SUFFIXES = {"Mil": "M", "Bil": "G", "Tri": "T"}


def is_missing_value(text: str) -> bool:
    return bool(_MISSING.fullmatch(text))


def is_number(text: str) -> bool:
    return bool(_NUMBER.fullmatch(text))


def parse_numbers(
    cells: Mapping[int, str], decimal: DecimalSeparator | None, *, is_comma_delimited: bool
) -> dict[int, float]:
    """Parse `cells`, which are keyed by line number, and convert them to their most frequent unit."""
    matches: dict[int, re.Match[str]] = {}
    for line, text in cells.items():
        if not (match := _NUMBER.fullmatch(text)):
            raise PulseError(f"line {line}: {text[:60]!r} is not a number; correct it or leave it blank")
        matches[line] = match
    decimal = decimal or _infer_decimal_separator(matches, is_comma_delimited)
    separator, grouping = (".", ",") if decimal == "point" else (",", ".")
    factors = _compute_unit_factors(matches)
    values: dict[int, float] = {}
    for line, match in matches.items():
        integer, _, fraction = _DIGIT_GROUPING.sub("", match["digits"]).partition(separator)
        is_grouping_valid = grouping not in integer or _GROUPED_INTEGER.fullmatch(integer)
        if not is_grouping_valid or (fraction and not fraction.isdecimal()):
            raise PulseError(
                f"line {line}: {match[0]!r} is not a number with a decimal {decimal};"
                " use one decimal separator in the whole column"
            )
        value = float(f"0{integer.replace(grouping, '')}.{fraction}{match['exponent'] or ''}")
        is_negative = match["sign"] not in ("", "+") or match["inner_sign"]
        if isfinite(value := value * factors[match["unit"]]):
            values[line] = -value if is_negative else value
    return values


def _infer_decimal_separator(
    matches: Mapping[int, re.Match[str]], is_comma_delimited: bool
) -> DecimalSeparator:
    ambiguous: tuple[int, str] | None = None
    for line, match in matches.items():
        digits = match["digits"]
        if not (separators := re.findall("[.,]", digits)):
            continue
        is_point = separators[-1] == "."
        if len(separators) > 1 and len(set(separators)) == 1:
            return "comma" if is_point else "point"
        if len(separators) > 1 or match["exponent"] or not _GROUPED_INTEGER.fullmatch(digits):
            return "point" if is_point else "comma"
        # Locales with a decimal comma do not delimit fields with commas.
        if not (is_point and is_comma_delimited):
            ambiguous = ambiguous or (line, match[0])
    if ambiguous:
        raise PulseError(
            f"line {ambiguous[0]}: {ambiguous[1]!r} may have a decimal or a thousands separator;"
            " pass --decimal point or --decimal comma"
        )
    return "point"


def _compute_unit_factors(matches: Mapping[int, re.Match[str]]) -> dict[str | None, float]:
    """Return the factor from each unit to the most frequent one. Grafana scales each value separately."""
    counts: Counter[str | None] = Counter(match["unit"] for match in matches.values())
    scales = {unit: _parse_unit(unit or "") for unit, _ in counts.most_common()}
    if None in scales and all(base for unit, (base, _) in scales.items() if unit):
        del scales[None]  # a bare number among `ms` values is in that unit, but among `K` values it is not
    target_unit, (target_base, target_scale) = next(iter(scales.items()), (None, ("", 1)))
    for unit, (base, _) in scales.items():
        if base != target_base:
            line, match = next(item for item in matches.items() if item[1]["unit"] == unit)
            raise PulseError(
                f"line {line}: the unit of {match[0]!r} cannot be converted to"
                f" {target_unit or 'a plain number'}; export the values without units"
            )
    return {None: 1} | {unit: scale / target_scale for unit, (_, scale) in scales.items()}


def _parse_unit(unit: str) -> tuple[str, float]:
    """Return the base unit and the multiplier: `("B", 1024)` for `KiB`."""
    if unit in _SECONDS_BY_UNIT:
        return "s", _SECONDS_BY_UNIT[unit]
    if match := _PREFIXED_UNIT.fullmatch(_COUNT_SUFFIXES.get(unit, unit)):
        exponent = "KMGTP".index(match["prefix"].upper()) + 1
        return match["base"], (1024 if match["binary"] else 1000) ** exponent
    return unit, 1
