"""Collects and ranks the evidence about a failure."""

import logging
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import wait
from dataclasses import dataclass
from datetime import datetime
from functools import partial

from ...models.checks.readings import Status
from ...models.common.text import format_exception
from ...models.common.times import HOUR, MINUTE, SECOND
from ...models.evidence.candidates import RankedEvidence
from ...models.evidence.findings import (
    HOST_COMPONENT,
    HOST_SOFTWARE_COMPONENT,
    Finding,
    convert_anomaly,
    convert_change,
    convert_failure,
    find_trends,
    rank_findings,
)
from ...models.evidence.log_findings import LogAnalyzer
from ...models.evidence.magnitudes import SYMPTOM_MAGNITUDE
from ...models.evidence.ranking import ComponentGraph
from ...models.evidence.window import FailureWindow
from ...models.incidents.incident import CheckState
from ...models.metrics.anomaly import ANOMALY_EVENT
from ...store import changes, events, logs
from ...store.checks import states
from ...store.metrics import history
from ...utils.threads import run_in_thread, run_with_timeout
from ..changes.scan import scan_changes
from ..checks import Check
from ..runtime.context import Runtime
lazy from ..checks.types.log import LogCheck
lazy from .log_tails import read_tails

SOURCE_TIMEOUT, TOTAL_TIMEOUT = 3 * SECOND, 5 * SECOND
METRIC_LOOKBACK, CHANGE_LOOKBACK = 30 * MINUTE, HOUR
MAX_CHECKS, MAX_LOGS, MAX_TAILED_LOGS, MAX_STORED_PATTERNS, MAX_EVENTS = 50, 20, 6, 200, 100
MAX_PASSING_STATES = 200
"""How many checks of the scope are searched for warnings and healthy checks."""
_HOST_RESOURCE_TYPES = ("disk", "memory")
_HOST_WIDE_TYPES = (*_HOST_RESOURCE_TYPES, "cpu", "raid", "smart", "temperature")

_logger = logging.getLogger(__name__)


def collect_evidence(
    runtime: Runtime, failing_checks: Collection[str], failed_at: datetime, now: datetime
) -> RankedEvidence:
    """Return the ranked evidence about `failing_checks`. Call it outside a transaction. It never raises."""
    try:
        return run_with_timeout(
            TOTAL_TIMEOUT, partial(_collect_and_rank, runtime, failing_checks, failed_at, now)
        )
    except Exception as error:
        _logger.warning("Evidence collection failed: %s", format_exception(error))
        return RankedEvidence(failed_at=failed_at, errors=(format_exception(error),))


def _collect_and_rank(
    runtime: Runtime, failing_checks: Collection[str], failed_at: datetime, now: datetime
) -> RankedEvidence:
    collector = _EvidenceCollector.create(runtime, sorted(set(failing_checks)), failed_at, now)
    log_names = [name for name in collector.scope if isinstance(collector.checks[name], LogCheck)][:MAX_LOGS]
    # Each source has a fallback that reads only the database.
    sources: dict[str, Callable[..., list[Finding]]] = {"changes": collector.list_changes}
    sources |= {f"log {name}": partial(collector.list_log_findings, name) for name in log_names}
    futures = {
        label: run_in_thread(partial(source, read_host=index <= MAX_TAILED_LOGS))
        for index, (label, source) in enumerate(sources.items())
    }
    findings = [*collector.iter_failures(), *collector.iter_metric_findings()]
    wait(futures.values(), SOURCE_TIMEOUT.total_seconds())
    errors: list[str] = []
    for label, future in futures.items():
        try:
            findings += future.result(timeout=0)
        except Exception as error:
            errors.append(f"{label}: {format_exception(error)}")
            findings += sources[label](read_host=False)
    findings = [collector.mark_concurrent(finding) for finding in findings]
    return RankedEvidence(
        failed_at=failed_at,
        candidates=rank_findings(findings, collector.graph, collector.failing, collector.window),
        healthy_checks=collector.list_healthy_checks(),
        errors=tuple(errors),
    )


@dataclass(frozen=True)
class _EvidenceCollector:
    runtime: Runtime
    checks: Mapping[str, Check]
    failing: Sequence[str]
    scope: Sequence[str]
    """The failing checks, then their dependencies, the related checks and those on the same host."""
    graph: ComponentGraph
    window: FailureWindow
    states: Mapping[str, CheckState]
    component_ids: set[str]
    """The components of `failing`. More than one means that unrelated outages share the evidence."""

    @classmethod
    def create(
        cls, runtime: Runtime, failing: Sequence[str], failed_at: datetime, now: datetime
    ) -> _EvidenceCollector:
        resolved = runtime.resolved
        checks, relations = resolved.checks, resolved.relations
        known = [name for name in failing if name in checks][:MAX_CHECKS]
        dependencies, related, same_host = (
            sorted(checks.keys() & set[str]().union(*map(get_others, known)))
            for get_others in (relations.get_dependencies, relations.get_related, relations.get_same_host)
        )
        resources = [name for name in same_host if checks[name].type in _HOST_RESOURCE_TYPES]
        graph = ComponentGraph(
            # A log often explains the failure of a check that it depends on, so it is not discounted.
            {name: check.depends_on for name, check in checks.items() if not check.raises_own_alerts},
            related={*related, *resources, HOST_COMPONENT},
            same_host={*same_host, HOST_SOFTWARE_COMPONENT},
        )
        scope = list(dict.fromkeys([*known, *dependencies, *related, *resources, *same_host]))
        with runtime.store.read_transaction() as db:
            # A log check passes between any two errors, so its samples show no recovery.
            histories = [
                history.list_samples(db, name, failed_at - CHANGE_LOOKBACK, failed_at)
                for name in known
                if not checks[name].raises_own_alerts
            ]
            passing_names = {*scope[:MAX_PASSING_STATES], *resources[:MAX_CHECKS]}
            stored = states.get_failing_or_pending(db) | states.get_states(db, passing_names)
        current_states = {
            name: state
            for name, state in sorted(stored.items())
            if name in checks and not state.is_stale(now)
        }
        window = FailureWindow.from_samples(histories, failed_at, now)
        component_ids = {relations.get_component_id(name) for name in failing}
        return cls(runtime, checks, failing, scope, graph, window, current_states, component_ids)

    def mark_concurrent(self, finding: Finding) -> Finding:
        """Mark `finding` if it belongs to a service that a failing check is not related to."""
        name, relations = finding.component, self.runtime.resolved.relations
        if not (check := self.checks.get(name)) or not relations.has_service(name):
            return finding
        is_host_wide = check.type in _HOST_WIDE_TYPES or (isinstance(check, LogCheck) and check.system)
        if is_host_wide or self.component_ids == {relations.get_component_id(name)}:
            return finding
        return finding._replace(candidate=finding.candidate.model_copy(update={"is_concurrent": True}))

    def iter_failures(self) -> Iterator[Finding]:
        scope = set(self.scope)
        explaining = {other for name in self.failing for other in self.graph.find_dependencies(name)}
        for name, state in self.states.items():
            status = state.reading.status
            if self.checks[name].raises_own_alerts and status is not Status.UNKNOWN:
                continue
            if status.is_failing or (status is Status.WARN and name in scope):
                finding = convert_failure(state, is_alerted=name in self.failing)
                candidate = finding.candidate
                is_symptom = candidate.magnitude <= SYMPTOM_MAGNITUDE and name not in explaining
                if name in self.failing and (len(self.failing) == 1 or is_symptom):
                    finding = finding._replace(
                        candidate=candidate.model_copy(update={"is_failure_itself": True})
                    )
                yield finding

    def iter_metric_findings(self) -> Iterator[Finding]:
        since, now, scope = self.window.failed_at - METRIC_LOOKBACK, self.window.now, self.scope[:MAX_CHECKS]
        with self.runtime.store.read_transaction() as db:
            anomalies = events.find_events(db, types=[ANOMALY_EVENT], since=since, until=now, last=MAX_EVENTS)
            histories = {
                name: history.list_samples(db, name, since, now)
                for name in scope
                if self.checks[name].type not in ("http", "tcp", "tls", "log")
            }
        latest = {(event.subjects, event.data.get("metric")): event for event in anomalies}
        yield from (convert_anomaly(event) for event in latest.values() if set(event.subjects) & set(scope))
        for name, samples in histories.items():
            is_failing = name in self.states and self.states[name].reading.status.is_failing
            yield from find_trends(samples, is_failing=is_failing)

    def list_changes(self, *, read_host: bool) -> list[Finding]:
        if read_host:
            scan_changes(self.runtime, self.scope[:MAX_CHECKS])
        # A change that the scan has just found may be dated after `now`.
        since, until = self.window.failed_at - CHANGE_LOOKBACK, self.window.now + MINUTE
        with self.runtime.store.read_transaction() as db:
            recent = changes.list_changes(db, since, until, self.scope)[-MAX_EVENTS:]
        return [convert_change(change, self.scope) for change in recent]

    def list_log_findings(self, name: str, *, read_host: bool) -> list[Finding]:
        check, runtime = self.checks[name], self.runtime
        assert isinstance(check, LogCheck)
        with runtime.store.read_transaction() as db:
            patterns = logs.list_patterns(db, name, MAX_STORED_PATTERNS)
        # System log records that are only counted must not reach the LLM.
        is_readable = read_host and not check.system and runtime.is_local("checks", name)
        tails = read_tails(check, runtime.home, self.window.now) if is_readable else []
        is_only_failure = list(self.failing) == [name]
        analyzer = LogAnalyzer(
            name, check.rules, self.window, runtime.config.timezone, patterns, is_only_failure
        )
        return analyzer.list_findings(tails)

    def list_healthy_checks(self) -> tuple[str, ...]:
        """Return the checks in scope that have passed since the failing checks last did."""
        return tuple(
            name
            for name in self.scope
            if (state := self.states.get(name))
            and state.reading.status is Status.OK
            and state.checked_at > self.window.healthy_at
            and not (name in self.failing or self.checks[name].raises_own_alerts)
        )[:MAX_CHECKS]
