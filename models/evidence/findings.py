"""Converts failures, changes and metrics to candidates, and ranks them."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from datetime import datetime
from itertools import pairwise
from typing import NamedTuple

from ..changes import Change, ChangeKind
from ..events import Event
from ..incidents.incident import CheckState
from ..logs.normalization import normalize_message
from ..metrics.history import Sample
from ..metrics.units import format_metric_label, get_unit
from .candidates import Candidate, CandidateKind
from .magnitudes import CHANGE_MAGNITUDES, estimate_deviation_magnitude, estimate_failure_magnitude
from .ranking import ComponentGraph, Observation, rank_observations
from .window import FailureWindow

HOST_COMPONENT, HOST_SOFTWARE_COMPONENT = "<host>", "<host software>"
"""The components of changes that name no check. Only the first is related to every check."""
MAX_CANDIDATES, MAX_CANDIDATES_PER_SOURCE = 20, 4

_HALF_LIVES_S = {
    CandidateKind.FAILURE: 1800,
    CandidateKind.LOG_ERROR: 60,
    CandidateKind.UNUSUAL_LINE: 60,
    CandidateKind.ANOMALY: 600,
    CandidateKind.TREND: 600,
    CandidateKind.CHANGE: 600,
}
_UNRELATED_CHANGE_HALF_LIFE_S = 30
"""Only its timing links a failure to a change of another check on the same host."""
_PREVIOUS_FAILURE_WEIGHT = 0.2
_MIN_TREND_SAMPLES, _MIN_MEMORY_GROWTH_BYTES = 4, 30e6


class Finding(NamedTuple):
    """A candidate before it is ranked."""

    candidate: Candidate
    component: str
    last_time: datetime
    """The latest occurrence. `candidate.time` is the first."""


def rank_findings(
    findings: Sequence[Finding], graph: ComponentGraph, failing: Collection[str], window: FailureWindow
) -> tuple[Candidate, ...]:
    """Return the candidates by descending score. Of two with equal scores, the earlier is first."""
    findings = sorted(findings, key=lambda finding: finding.candidate.time)
    unrelated = set(graph.same_host) - {*graph.related, *failing, HOST_SOFTWARE_COMPONENT}
    observations = [_to_observation(finding, window, unrelated) for finding in findings]
    scores = rank_observations(observations, graph, failing)
    source_counts = Counter[object]()
    selected: set[int] = set()
    # Concurrent findings take only the remaining slots, so that they cannot displace the cause.
    for index, _ in sorted(scores, key=lambda item: findings[item.observation_index].candidate.is_concurrent):
        source = findings[index].candidate.kind, findings[index].candidate.checks
        source_counts[source] += 1
        if source_counts[source] <= MAX_CANDIDATES_PER_SOURCE and len(selected) < MAX_CANDIDATES:
            selected.add(index)
    return tuple(
        findings[index].candidate.model_copy(update={"score": round(score, 4)})
        for index, score in scores
        if index in selected
    )


def _to_observation(finding: Finding, window: FailureWindow, unrelated: Collection[str]) -> Observation:
    candidate = finding.candidate
    magnitude, half_life_s = candidate.magnitude, _HALF_LIVES_S[candidate.kind]
    if candidate.kind is CandidateKind.CHANGE and finding.component in unrelated:
        half_life_s = _UNRELATED_CHANGE_HALF_LIFE_S
    age_s = window.get_age_s(candidate.time, finding.last_time)
    if candidate.kind is CandidateKind.FAILURE:
        age_s = min(age_s, 2 * half_life_s)  # it is still failing, however long ago it started
    elif window.precedes_recovery(finding.last_time):
        magnitude *= _PREVIOUS_FAILURE_WEIGHT
    return Observation(finding.component, magnitude, age_s, half_life_s)


def convert_failure(state: CheckState, *, is_alerted: bool) -> Finding:
    """Convert a check's state. The signature of its alert already covers the cause, if `is_alerted`."""
    reading = state.reading
    detail = reading.message.strip().partition("\n")[2]
    body_template = normalize_message(detail) if detail and state.type == "http" else ""
    cause = "" if is_alerted else reading.cause or normalize_message(reading.headline)
    candidate = Candidate(
        kind=CandidateKind.FAILURE,
        checks=(state.name,),
        time=state.since,
        summary=reading.headline,
        detail=detail,
        note=reading.status,
        identity=f"{cause} {body_template}".strip(),
        magnitude=estimate_failure_magnitude(state.type, reading),
    )
    return Finding(candidate, state.name, state.since)


def convert_change(change: Change, preferred_checks: Sequence[str]) -> Finding:
    """Convert `change`, and attribute it to the first of `preferred_checks` that it names."""
    is_software = change.kind in (ChangeKind.PACKAGE, ChangeKind.PULSE_CONFIG)
    fallback = next(iter(change.checks), HOST_SOFTWARE_COMPONENT if is_software else HOST_COMPONENT)
    edits = [
        line
        for line in change.detail.splitlines()
        if line[:1] in ("+", "-") and line[:3] not in ("+++", "---")
    ]
    is_diff = change.kind in (ChangeKind.CONFIG_FILE, ChangeKind.PULSE_CONFIG)
    # An action's detail is its command, and a peer may receive the evidence.
    detail = "" if change.kind is ChangeKind.ACTION else change.detail
    candidate = Candidate(
        kind=CandidateKind.CHANGE,
        checks=change.checks,
        time=change.time,
        summary=change.summary,
        detail="\n".join(edits) if is_diff and edits else detail,
        identity="\n".join([normalize_message(change.summary), *edits]),
        magnitude=CHANGE_MAGNITUDES.get(change.kind, 0.6),
    )
    component = next((name for name in preferred_checks if name in change.checks), fallback)
    return Finding(candidate, component, change.time)


def convert_anomaly(event: Event) -> Finding:
    values = (float(event.data.get(key, 0)) for key in ("value", "usual_low", "usual_high"))
    deviation = 0.8 if event.data.get("kind") == "growth" else estimate_deviation_magnitude(*values)
    metric = str(event.data.get("metric", ""))
    # Latency and error rates are effects of a failure more often than causes.
    is_effect = metric.startswith("latency") or metric.endswith("_per_minute")
    candidate = Candidate(
        kind=CandidateKind.ANOMALY,
        checks=event.subjects[:1],
        time=event.time,
        summary=event.text,
        note="anomaly",
        identity=f"anomaly {metric}",
        magnitude=(0.24 if is_effect else 0.6) * (1 + deviation) / 2,
    )
    return Finding(candidate, event.subjects[0], event.time)


def find_trends(samples: Sequence[Sample], *, is_failing: bool) -> Iterator[Finding]:
    """Yield the steady growth of memory or disk usage that ends with the last value in `samples`."""
    metrics = {name for sample in samples for name in sample.metrics}
    for metric in sorted(name for name in metrics if name.startswith(("memory_bytes", "percent_used"))):
        series = [sample for sample in samples if metric in sample.metrics]
        # A large drop is a restart or a cleanup, and starts a new series.
        values = [sample.metrics[metric] for sample in series]
        start = max(
            (index for index, (old, new) in enumerate(pairwise(values), 1) if new < 0.7 * old), default=0
        )
        series, values = series[start:], values[start:]
        growth, is_bytes = values[-1] - values[0], metric.startswith("memory_bytes")
        steps = [new - old for old, new in pairwise(values)]
        if (
            len(values) < _MIN_TREND_SAMPLES
            or growth < (max(values[0] / 2, _MIN_MEMORY_GROWTH_BYTES) if is_bytes else 15)
            or max(steps) > 0.8 * growth
            or sum(map(abs, steps)) > 2 * growth
            or values[-1] - values[-_MIN_TREND_SAMPLES] < growth / (2 * len(values))
        ):
            continue
        unit = get_unit(metric)
        first, last = unit.format_value(values[0]), unit.format_value(values[-1])
        candidate = Candidate(
            kind=CandidateKind.TREND,
            checks=(series[0].check,),
            time=next(item.time for item, step in zip(series, steps, strict=False) if step > 0),
            summary=f"{format_metric_label(metric)} grew from {first} to {last}",
            note="trend",
            identity=f"trend {metric}",
            magnitude=0.85 if is_failing and is_bytes else 0.5 if is_bytes or values[-1] >= 90 else 0.2,
        )
        yield Finding(candidate, series[0].check, series[-1].time)
