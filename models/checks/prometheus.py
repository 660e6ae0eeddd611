"""Selects series from Prometheus's text format and from query responses, and computes counter rates."""

import json
import re
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

lazy from prometheus_client.parser import text_fd_to_metric_families

from ..common.expressions import TimedPattern

MAX_SERIES = 10_000

_NAME = r"[a-zA-Z_:][a-zA-Z0-9_:]*"
_MATCHER = re.compile(
    r"""\s*([a-zA-Z_]\w*)\s*(=~|!~|!=|=)\s*("(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')\s*(?:,|$)"""
)
_ESCAPES = {"\\": "\\", '"': '"', "'": "'", "n": "\n"}

type Labels = tuple[tuple[str, str], ...]
"""Sorted by name."""
type SeriesValues = dict[Labels, float]


class Matcher(NamedTuple):
    label: str
    operator: str
    value: str
    pattern: TimedPattern | None

    def matches_labels(self, labels: Mapping[str, str]) -> bool:
        actual = labels.get(self.label, "")
        is_match = bool(self.pattern.search(actual)) if self.pattern else actual == self.value
        return is_match != self.operator.startswith("!")


class Selector(NamedTuple):
    name: str
    matchers: tuple[Matcher, ...]

    @property
    def fixed_labels(self) -> dict[str, str]:
        return {matcher.label: matcher.value for matcher in self.matchers if matcher.operator == "="}


def parse_selector(text: str) -> Selector:
    """Parse `name{label="value", other=~"regex"}`, as in PromQL."""
    error = ValueError(
        f"{text!r} is not a selector such as 'up' or 'up{{job=\"a\"}}'; for PromQL, use `query`"
    )
    if not (match := re.fullmatch(rf"\s*({_NAME})\s*(?:\{{(.*)\}}\s*)?", text, re.DOTALL)):
        raise error
    matchers: list[Matcher] = []
    source, index = (match[2] or "").strip(), 0
    while index < len(source):
        if not (item := _MATCHER.match(source, index)):
            raise error
        value = re.sub(r"\\(.)", lambda escape: _ESCAPES.get(escape[1], escape[0]), item[3][1:-1])
        pattern = TimedPattern(rf"\A(?:{value})\Z", re.DOTALL) if "~" in item[2] else None
        matchers.append(Matcher(item[1], item[2], value, pattern))
        index = item.end()
    return Selector(match[1], tuple(matchers))


def iter_sample_lines(body: bytes, name: str) -> Iterator[bytes]:
    """Yield the samples of the metric `name`. A byte search skips all other lines without parsing them."""
    pattern = re.compile(rb"\n(" + re.escape(name.encode()) + rb"[{ \t][^\r\n]*)")
    return (match[1] for match in pattern.finditer(b"\n" + body.removeprefix(b"\xef\xbb\xbf")))


def select_series(body: bytes, selector: Selector) -> SeriesValues:
    """Return the matching samples of an exporter's `body`. Raise `ValueError` if one is malformed."""
    required = [
        f'"{value}"'.encode()
        for value in selector.fixed_labels.values()
        if value and not set(value) & set('\\"\n')
    ]
    lines: list[str] = []
    for line in iter_sample_lines(body, selector.name):
        if all(text in line for text in required):
            lines.append(line.decode(errors="replace"))
            if len(lines) > MAX_SERIES:
                raise ValueError(
                    f'{selector.name} has more than {MAX_SERIES:,} series; add a label="value" matcher'
                )
    try:
        # Declared as a gauge, because the parser would append `_total` to a counter's name.
        families = list(text_fd_to_metric_families([f"# TYPE {selector.name} gauge", *lines]))  # pyright: ignore[reportArgumentType]
    except (ValueError, IndexError) as error:
        raise ValueError(f"a sample of {selector.name} is malformed: {error}") from None
    return {
        tuple(sorted(sample.labels.items())): float(sample.value)
        for family in families
        for sample in family.samples
        if all(matcher.matches_labels(sample.labels) for matcher in selector.matchers)
    }


def is_counter(body: bytes, name: str) -> bool:
    """Return whether `name` is a counter, or a cumulative series of a histogram or summary."""

    def get_type(family: str) -> bytes | None:
        match = re.search(rb"# TYPE " + re.escape(family.encode()) + rb"[ \t]+(\w+)", body)
        return match and match[1]

    if (declared := get_type(name)) not in (None, b"untyped", b"unknown"):
        return declared == b"counter"
    family, _, suffix = name.rpartition("_")
    return suffix == "total" or (
        suffix in ("bucket", "count", "sum") and get_type(family) in (b"histogram", b"summary")
    )


def parse_query_response(body: bytes) -> tuple[SeriesValues, list[str]]:
    """Return the series and warnings of an instant query. Raise `ValueError` for any other response."""
    try:
        document: Any = json.loads(body)
        if document["status"] != "success":
            raise _QueryError(f"the query was rejected: {document['error']}")
        result_type, result = document["data"]["resultType"], document["data"]["result"]
        if result_type == "scalar":
            return {(): float(result[1])}, []
        if result_type != "vector":
            raise _QueryError(f"the query returns a {result_type}; expected an instant vector or a scalar")
        if len(result) > MAX_SERIES:
            raise _QueryError(f"the query returns more than {MAX_SERIES:,} series; aggregate them")
        items: list[Any] = result
        # A native histogram has no `value`.
        series = {
            tuple(sorted(item["metric"].items())): float(item.get("value", (0, "NaN"))[1]) for item in items
        }
        return series, [str(warning) for warning in document.get("warnings") or ()]
    except _QueryError as error:
        raise ValueError(str(error)) from None
    except ValueError, LookupError, TypeError, AttributeError, RecursionError:
        raise ValueError("the response is not from Prometheus's query API; check `url`") from None


class _QueryError(Exception):
    pass


@dataclass
class CounterRates:
    """Computes per-second rates over a window, so that an early probe does not average over seconds only."""

    _last: SeriesValues = field(default_factory=dict[Labels, float])
    _last_s: float | None = None
    _steps: deque[tuple[float, SeriesValues]] = field(default_factory=deque[tuple[float, SeriesValues]])
    """The duration of each interval between samples, and the increase of each series in it."""

    def add_sample(self, values: SeriesValues, time_s: float, window_s: float) -> SeriesValues:
        """Return the rate of each series that has an earlier sample. A decrease is a counter reset."""
        if self._last_s is not None and time_s > self._last_s:
            increases = {
                labels: value if value < self._last[labels] else value - self._last[labels]
                for labels, value in values.items()
                if labels in self._last
            }
            self._steps.append((time_s - self._last_s, increases))
        else:
            self._steps.clear()
        self._last, self._last_s = values, time_s
        while len(self._steps) > 1 and sum(step[0] for step in self._steps) - self._steps[0][0] >= window_s:
            self._steps.popleft()
        rates: SeriesValues = {}
        for labels in values:
            if steps := [(seconds, step[labels]) for seconds, step in self._steps if labels in step]:
                rates[labels] = sum(step[1] for step in steps) / sum(step[0] for step in steps)
        return rates
