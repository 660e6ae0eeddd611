"""Assertions that several check types share: conditions on a document, latency limits and expiry."""

import math
from collections.abc import Iterable, Iterator
from datetime import datetime, timedelta
from typing import Any, NamedTuple

from ...models.checks.comparisons import convert_to_number
from ...models.checks.conditions import Condition, Document, ObservedValue
from ...models.checks.json_paths import MISSING, format_json
from ...models.checks.readings import MAX_MAGNITUDE, Status
from ...models.common.masking import mask_data, mask_prefix
from ...models.common.times import Duration, format_duration
from .base import Check, ProbeContext
from .failures import MAX_LISTED_ITEMS, CheckFailure, format_excerpt, normalize_cause, require_threshold_order

MAX_CONDITION_METRICS = 20


class ConditionReport(NamedTuple):
    failures: list[CheckFailure]
    values: dict[str, Any]
    """The masked scalars that the conditions selected, by label. Those selected by `[*]` are omitted."""
    metrics: dict[str, float]
    """The first `MAX_CONDITION_METRICS` numbers that were compared by `<`, `<=`, `>` or `>=`."""


def check_conditions(conditions: Iterable[Condition], document: Document) -> ConditionReport:
    """Evaluate `conditions`. Each failure is critical, and shows the masked value that was observed."""
    report = ConditionReport([], {}, {})
    for condition in conditions:
        observations = condition.evaluate_document(document)
        violations = [observation for observation in observations if not observation.is_satisfied]
        report.failures.extend(map(_build_failure, violations[: MAX_LISTED_ITEMS + 1]))
        if "[*]" not in condition.text:
            for observation in observations:
                _record_value(observation, report)
    return report


def _mask_value(path: str, value: object) -> object:
    if value is MISSING or (isinstance(value, float) and not math.isfinite(value)):
        return value
    # A whole body may have megabytes, of which only an excerpt is shown.
    [masked] = mask_data({path: mask_prefix(value, 200) if isinstance(value, str) else value}).values()
    return masked


def _mask_actual(observation: ObservedValue) -> object:
    is_derived = observation.label.startswith(("len(", "has("))
    return observation.actual if is_derived else _mask_value(observation.path, observation.actual)


def _build_failure(observation: ObservedValue) -> CheckFailure:
    masked_values = _mask_actual(observation), _mask_value(observation.expected_path, observation.expected)
    actual, expected = (format_excerpt(format_json(value)) for value in masked_values)
    summary = f"{observation.label} is {actual}"
    operator = "" if observation.operator == "==" else f"{observation.operator} "
    return CheckFailure(
        Status.CRITICAL, f"{summary}, expected {operator}{expected}", normalize_cause(summary)
    )


def _record_value(observation: ObservedValue, report: ConditionReport) -> None:
    if observation.actual is MISSING or type(observation.actual) in (dict, list):
        return
    value = _mask_actual(observation)
    report.values[observation.label] = format_excerpt(value) if isinstance(value, str) else value
    number = convert_to_number(value) if observation.operator[0] in "<>" else None
    if number is not None and abs(number) < MAX_MAGNITUDE and len(report.metrics) < MAX_CONDITION_METRICS:
        report.metrics["value" if observation.label == "$" else observation.label] = float(number)


class LatencyCheck(Check):
    """A check with limits on its target's latency."""

    warn_latency: Duration | None = None
    """Warn if the response takes longer."""
    max_latency: Duration | None = None
    """Fail if the response takes longer."""

    _validate_latency_limits = require_threshold_order("warn_latency", "max_latency")

    def check_latency(self, latency_ms: float) -> Iterator[CheckFailure]:
        for status, limit in ((Status.CRITICAL, self.max_latency), (Status.WARN, self.warn_latency)):
            if limit and latency_ms > (limit_ms := limit.total_seconds() * 1000):
                text = f"took {latency_ms:,.0f} ms, expected at most {limit_ms:,.0f} ms"
                yield CheckFailure(status, text, "slow")
                return


def prefix_failures(target: str, failures: Iterable[CheckFailure]) -> list[CheckFailure]:
    """Return `failures`, worst first, with `target` at the start of the first one's text."""
    ordered = sorted(failures, key=lambda failure: -failure.status.rank)
    return [failure._replace(text=f"{target}: {failure.text}") for failure in ordered[:1]] + ordered[1:]


def check_expiry(
    subject: str, expires: datetime, warn_within: timedelta, error_within: timedelta, probe: ProbeContext
) -> CheckFailure:
    """Describe the time until `subject` expires. The status is `ok` if it is beyond both limits."""
    time_left, day = expires - probe.now, f"{expires.astimezone(probe.zone):%Y-%m-%d}"
    if expires <= probe.now:
        text = f"the {subject} expired {format_duration(time_left)} ago, on {day}"
        return CheckFailure(Status.CRITICAL, text, "expired")
    text = f"the {subject} expires in {format_duration(time_left)}, on {day}"
    for status, limit in ((Status.ERROR, error_within), (Status.WARN, warn_within)):
        if time_left < limit:
            return CheckFailure(status, f"{text} ({status} within {format_duration(limit)})", "expires soon")
    return CheckFailure(Status.OK, text, "")
