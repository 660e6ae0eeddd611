"""Checks a metric of a Prometheus exporter, or the result of a PromQL query, against thresholds."""

import math
import time
from collections.abc import Callable
from functools import cached_property
from hashlib import sha256
from itertools import islice
from typing import Annotated, Literal, Self

import httpx
from pydantic import AfterValidator, BeforeValidator, FiniteFloat, StringConstraints, model_validator

from ....models.checks import prometheus
from ....models.checks.prometheus import CounterRates, Labels, Selector, SeriesValues
from ....models.checks.readings import Reading, Status
from ....models.checks.series_inventory import SeriesInventory
from ....models.common.base import PulseError, normalize_case
from ....models.common.home import Home
from ....models.common.text import format_count
from ....models.common.times import MINUTE, format_duration
from ....store.checks.known_targets import SERIES_INVENTORIES
from ..base import InspectionTool, ProbeContext
from ..failures import CheckFailure, build_reading, format_excerpt, normalize_cause, require_threshold_order
from ..http_source import HttpSourceCheck, SourceError
from ..persistent_state import PersistentState

MAX_METRICS = 50
MAX_FAILING_SERIES = 100
MAX_INSPECTED_SERIES = 100
MAX_TRACKED_SERIES = 1000
MISSING_SERIES_GRACE_PERIOD = 10 * MINUTE

_QUERY_PATH = "/api/v1/query"
_AGGREGATES: dict[str, Callable[[list[float]], float]] = {
    "sum": sum,
    "min": min,
    "max": max,
    "avg": lambda values: sum(values) / len(values),
}


def _validate_selector(text: str) -> str:
    prometheus.parse_selector(text)
    return text.strip()


class PrometheusCheck(HttpSourceCheck):
    """`url` is an exporter's metrics page with `metric`, and a Prometheus server with `query`."""

    inspection_tool = InspectionTool(
        "prometheus_series",
        "The current series of the check's metric or query. For an exporter, `part` may be another selector.",
    )

    metric: Annotated[str, AfterValidator(_validate_selector)] | None = None
    """A selector for an exporter's series, such as `node_load1` or `errors_total{code=~"5.."}`."""
    query: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=5000)] | None = (
        None
    )
    """A PromQL expression that returns an instant vector or a scalar."""
    rate: bool | None = None
    """Whether to use the per-second increase of `metric`. Default: true for a counter."""
    aggregate: Annotated[Literal["sum", "min", "max", "avg"] | None, BeforeValidator(normalize_case)] = None
    """Combine the series into one value. Default: evaluate each."""
    label: Annotated[str, StringConstraints(pattern=r"^\w{1,100}$")] | None = None
    """The value's name in messages and history, such as `queue_depth` or `latency_ms`."""
    allow_missing_series: bool = False
    """Whether a series may disappear while others remain, without a new series replacing it."""
    warn: FiniteFloat | None = None
    """Warn above this value."""
    error: FiniteFloat | None = None
    """Fail above this value."""
    critical: FiniteFloat | None = None
    """Fail as critical above this value."""
    warn_below: FiniteFloat | None = None
    """Warn below this value."""
    error_below: FiniteFloat | None = None
    """Fail below this value."""
    critical_below: FiniteFloat | None = None
    """Fail as critical below this value."""

    _validate_upper = require_threshold_order("warn", "error", "critical")
    _validate_lower = require_threshold_order("warn_below", "error_below", "critical_below", descending=True)

    @model_validator(mode="after")
    def _validate_source(self) -> Self:
        if (self.metric is None) == (self.query is None):
            raise ValueError(
                "set exactly one of metric (for an exporter) and query (for a Prometheus server)"
            )
        if self.query and self.rate is not None:
            raise ValueError("rate applies only to metric; in a query, use rate()")
        return self

    @cached_property
    def _selector(self) -> Selector | None:
        return prometheus.parse_selector(self.metric) if self.metric else None

    def list_warnings(self, home: Home) -> list[str]:
        limits = (
            self.warn,
            self.error,
            self.critical,
            self.warn_below,
            self.error_below,
            self.critical_below,
        )
        if self.alert_on_anomaly or any(limit is not None for limit in limits):
            return []
        return ["it has no threshold, so any value passes; set one, such as `error` or `error_below`"]

    def run_probe(self, probe: ProbeContext) -> Reading:
        deadline, warnings = self.compute_deadline(), list[str]()
        try:
            if self._selector:
                name, series = self._read_exporter(probe, self._selector, deadline)
            else:
                name, (series, warnings) = "value", self._run_query(probe, deadline)
        except SourceError as error:
            return error.failure.to_reading()
        except ValueError as error:
            text = format_excerpt(str(error), 400)
            return CheckFailure(Status.UNKNOWN, f"{self.address}: {text}", normalize_cause(text)).to_reading()
        if not series:
            text = f"{self.address} has no series for {format_excerpt(self.metric or self.query or '')}"
            return CheckFailure(Status.UNKNOWN, text, "no series").to_reading()
        failures = [CheckFailure(Status.WARN, format_excerpt(text), "query warning") for text in warnings]
        failures += self._list_missing_series(probe, series)
        return self._evaluate_values(self._name_series(name, series), failures)

    def inspect_target(self, probe: ProbeContext, part: str) -> str:
        deadline = self.compute_deadline()
        try:
            if self._selector:
                is_selector = part and (" " not in part or "{" in part) and part != self.label
                selector = prometheus.parse_selector(part) if is_selector else self._selector
                body = self._scrape_exporter(probe, deadline)
                if not (series := prometheus.select_series(body, selector)):  # `part` may name a rate
                    selector, series = self._selector, prometheus.select_series(body, self._selector)
                name = selector.name
            else:
                name, series = "value", self._run_query(probe, deadline)[0]
        except (SourceError, ValueError) as error:
            raise PulseError(str(error)) from None
        items = islice(series.items(), MAX_INSPECTED_SERIES)
        lines = [
            format_excerpt(f"{name} {_format_labels(labels)}: {value:.10g}", 500) for labels, value in items
        ]
        return "\n".join([f"{len(series):,} series", *lines])

    def _scrape_exporter(self, probe: ProbeContext, deadline: float) -> bytes:
        url = httpx.URL(self.url)
        url = url.copy_with(path="/metrics") if url.path == "/" else url
        response = self.send_request(probe, url, deadline, {"accept": "text/plain;version=0.0.4,*/*;q=0.1"})
        self.require_success(response)
        return response.body

    def _read_exporter(
        self, probe: ProbeContext, selector: Selector, deadline: float
    ) -> tuple[str, SeriesValues]:
        """Return the value's name and its series. A counter without an earlier sample is scraped twice."""
        start_time = time.monotonic()
        body = self._scrape_exporter(probe, deadline)
        values = prometheus.select_series(body, selector)
        if not values or not (prometheus.is_counter(body, selector.name) if self.rate is None else self.rate):
            return selector.name, values
        counters: CounterRates = probe.saved_state.setdefault("counters", CounterRates())
        now_s, window_s = probe.now.timestamp(), 0.95 * self.every.total_seconds()
        if not (rates := counters.add_sample(values, now_s, window_s)):
            time.sleep(min(1, self.timeout.total_seconds() / 4))
            now_s += time.monotonic() - start_time
            values = prometheus.select_series(self._scrape_exporter(probe, deadline), selector)
            rates = counters.add_sample(values, now_s, window_s)
        return f"{selector.name.removesuffix('_total')}_per_second", rates

    def _run_query(self, probe: ProbeContext, deadline: float) -> tuple[SeriesValues, list[str]]:
        url = httpx.URL(self.url)
        url = url.copy_with(path=url.path.rstrip("/").removesuffix(_QUERY_PATH) + _QUERY_PATH)
        parameters = {"query": self.query, "timeout": f"{self.timeout.total_seconds():g}"}
        response = self.send_request(probe, url.copy_merge_params(parameters), deadline, {})
        if response.status not in (400, 422):  # the body of these says what is wrong with the query
            self.require_success(response)
        return prometheus.parse_query_response(response.body)

    def _list_missing_series(self, probe: ProbeContext, series: SeriesValues) -> list[CheckFailure]:
        if self.allow_missing_series or len(series) > MAX_TRACKED_SERIES:
            return []
        names = {format_excerpt(_format_labels(labels)) for labels in series}
        scope = sha256(repr((self.address, self.metric, self.query)).encode()).hexdigest()[:16]
        state = PersistentState(probe, SERIES_INVENTORIES, probe.name, self.timeout / 25)
        inventory = state.load_value()
        if not inventory or inventory.scope != scope:
            inventory = SeriesInventory(scope=scope, expected=frozenset(names))
        state.save_value(inventory := inventory.with_series(names, probe.now))
        return [
            CheckFailure(
                Status.WARN if probe.now - since < MISSING_SERIES_GRACE_PERIOD else Status.UNKNOWN,
                f"the series {{{name}}} has been missing for {format_duration(probe.now - since)}",
                "series missing",
                name,
            )
            for name, since in sorted(inventory.missing_since.items())[:MAX_FAILING_SERIES]
        ]

    def _name_series(self, default_name: str, series: SeriesValues) -> dict[str, float]:
        """Key each value by its metric name in Pulse, which omits the labels that the selector fixes."""
        if self.aggregate:
            values = list(series.values())
            total = math.nan if any(map(math.isnan, values)) else _AGGREGATES[self.aggregate](values)
            return {self.label or default_name: total}
        fixed = self._selector.fixed_labels if self._selector else {}
        named: dict[str, float] = {}
        for labels, value in sorted(series.items()):
            name = self.label or dict(labels).get("__name__", default_name)
            distinct = tuple(item for item in labels if item[0] != "__name__" and item[0] not in fixed)
            key = f"{name} {_format_labels(distinct)}".strip()
            named[f"{key} #{len(named)}" if key in named else key] = value
        return named

    def _evaluate_values(self, values: dict[str, float], failures: list[CheckFailure]) -> Reading:
        violations = [
            (name, *limit) for name, value in values.items() if (limit := self._find_violation(value))
        ]
        violations.sort(key=lambda violation: -violation[1].rank)
        for name, status, limit_text in violations[:MAX_FAILING_SERIES]:
            shown_name = format_excerpt(name)
            cause = f"{shown_name.partition(' ')[0]} {limit_text}"
            failures.append(
                CheckFailure(
                    status, f"{shown_name} is {_format_value(values[name])} ({limit_text})", cause, shown_name
                )
            )
        finite = {name: value for name, value in values.items() if math.isfinite(value)}
        # The label values of a series can contain secrets, and metric names are not masked elsewhere.
        metrics = {format_excerpt(name): value for name, value in islice(finite.items(), MAX_METRICS)}
        summaries = [f"{name} is {_format_value(value)}" for name, value in islice(metrics.items(), 3)]
        if len(values) > len(summaries):
            summaries.append(f"and {format_count(len(values) - len(summaries), 'other')}")
        data: dict[str, object] = {"series": len(values), "values": metrics}
        if len(values) == 1 and finite:
            data["value"] = next(iter(finite.values()))
        return build_reading(failures, "; ".join(summaries), data, metrics)

    def _find_violation(self, value: float) -> tuple[Status, str] | None:
        limits = (
            (Status.CRITICAL, self.critical, self.critical_below),
            (Status.ERROR, self.error, self.error_below),
            (Status.WARN, self.warn, self.warn_below),
        )
        for status, upper, lower in limits:
            if upper is not None and value > upper:
                return status, f"{status} over {_format_value(upper)}"
            if lower is not None and value < lower:
                return status, f"{status} under {_format_value(lower)}"
        return None if math.isfinite(value) else (Status.UNKNOWN, "not a finite number")


def _format_labels(labels: Labels) -> str:
    return ",".join(f"{name}={value}" for name, value in labels)


def _format_value(value: float) -> str:
    return f"{value:,.0f}" if 1e5 <= abs(value) < 1e18 else f"{value:.6g}".replace("nan", "NaN")


CHECK = PrometheusCheck
