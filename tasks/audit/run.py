"""Runs the audit's inspections, and sends the report if it has new findings."""

from collections.abc import Callable, Iterable, Iterator
from datetime import datetime
from functools import partial

from ...models.audit.drift import detect_drift
from ...models.audit.report import AuditFinding, AuditReport, AuditState
from ...models.brain.calls import format_usd
from ...models.briefing.settings import SECRETARY
from ...models.common.run_result import RunResult
from ...models.common.text import format_count
from ...models.common.times import DAY, get_utc_now
from ...models.deployment_names import AUDIT, BRIEFING
from ...store import events, pause_state
from ...store.audit import AUDIT_STATE
from ...store.brain import calls
from ...store.briefing import circuit_breakers, windows
from ..brain.diagnostics import get_brain_health
from ..notifications.enqueue import enqueue_report
from ..orchestration.task import run_as_task
from ..runtime.context import Runtime
from ..vault import Vault, VaultError
from .noisy_checks import find_noisy_checks
from .notes import build_unreadable_finding, check_learnings, check_links, check_template

WEEK, DRIFT_HISTORY = 7 * DAY, 35 * DAY
REPEAT_AFTER = 27 * DAY
"""Unchanged findings are sent again in the fourth week."""

type Inspection = Callable[[Runtime, datetime], Iterable[AuditFinding]]


def build_report(runtime: Runtime, now: datetime) -> AuditReport:
    """Run each inspection as a task. This changes nothing."""
    inspections: dict[str, Inspection] = {
        "checks": _inspect_checks,
        "sources": _inspect_sources,
        "templates": _inspect_templates,
        "learnings": _inspect_learnings,
        "links": lambda runtime, _: check_links(Vault.from_runtime(runtime)),
    }

    def collect_findings(inspect: Inspection) -> list[AuditFinding]:
        return list(dict.fromkeys(inspect(runtime, now)))

    findings: list[AuditFinding] = []
    for name, inspect in inspections.items():
        function = partial(collect_findings, inspect)
        findings += run_as_task(name, function, lambda result: format_count(len(result), "finding"))
    return AuditReport(now.astimezone(runtime.config.timezone).date(), findings, _format_spend(runtime, now))


def publish_report(runtime: Runtime, report: AuditReport, *, scheduled: bool) -> RunResult:
    """Save and queue `report`. Only a `scheduled` run skips findings that were already sent."""
    config, now, keys = runtime.config, get_utc_now(), frozenset(finding.key for finding in report.findings)
    location_hint = _save_report(runtime, report) if keys else ""
    with runtime.store.write_transaction() as db:
        state = AUDIT_STATE.get(db) or AuditState()
        is_recent = state.notified_at is not None and now - state.notified_at < REPEAT_AFTER
        summary = format_count(len(report.findings), "finding")
        if not keys:
            result = RunResult("Quiet", "Nothing was sent: the audit found nothing.")
        elif scheduled and is_recent and keys <= state.keys:
            result = RunResult("Unchanged", f"Nothing was sent: {summary}, none new. {location_hint}")
        else:
            message, channel = (
                report.to_message(location_hint),
                config.audit.channel or config.briefing_channel,
            )
            channel = enqueue_report(runtime, db, AUDIT, message, channel, scheduled=scheduled)
            result = RunResult("Sent", f"Queued for {channel}: {summary}. {location_hint}")
        is_sent = result.state_name == "Sent"
        AUDIT_STATE.put(db, AuditState(keys=keys, notified_at=now if is_sent else state.notified_at))
        event = "audit.done" if is_sent else "audit.skip"
        events.add_event(db, event, AUDIT, result.message, now, findings=len(report.findings))
    return result


def _save_report(runtime: Runtime, report: AuditReport) -> str:
    path = f"Agents/{AUDIT}/reports/{report.day}.md"
    try:
        note = Vault.from_runtime(runtime).write_unique_note(path, report.to_markdown())
    except VaultError as error:
        return f"There is no copy in the vault: {error}."
    return f"The full report is {note} in the vault."


def _inspect_checks(runtime: Runtime, now: datetime) -> Iterator[AuditFinding]:
    with runtime.store.read_transaction() as db:
        yield from find_noisy_checks(db, runtime.resolved, now - WEEK)


def _inspect_sources(runtime: Runtime, now: datetime) -> Iterator[AuditFinding]:
    with runtime.store.read_transaction() as db:
        is_paused = pause_state.is_paused(db, BRIEFING)
        for name in runtime.config.collectors:
            last_run = windows.get_last_run(db, name)
            runs = windows.list_runs(db, name, now - DRIFT_HISTORY) or ([last_run] if last_run else [])
            is_blocked = circuit_breakers.get_breaker(db, name).is_open
            yield from detect_drift(name, runs, now, is_paused=is_paused, is_blocked=is_blocked)


def _inspect_templates(runtime: Runtime, now: datetime) -> Iterator[AuditFinding]:
    today = now.astimezone(runtime.config.timezone).date()
    for name in runtime.config.collectors:
        with runtime.store.read_transaction() as db:
            notes = [window.note for window in windows.list_windows(db, name, today - WEEK) if window.note]
        try:
            yield from check_template(Vault.from_runtime(runtime), name, notes)
        except VaultError as error:
            yield build_unreadable_finding(name, error)


def _inspect_learnings(runtime: Runtime, now: datetime) -> Iterator[AuditFinding]:
    for name in (SECRETARY, *runtime.config.collectors):
        try:
            yield from check_learnings(Vault.from_runtime(runtime), name)
        except VaultError as error:
            yield build_unreadable_finding(name, error)


def _format_spend(runtime: Runtime, now: datetime) -> list[str]:
    brain = get_brain_health(runtime, now)
    with runtime.store.read_transaction() as db:
        week, two_weeks = calls.sum_spend(db, now - WEEK), calls.sum_spend(db, now - 2 * WEEK)
        purposes = sorted(calls.sum_by_purpose(db, now - WEEK).items(), key=lambda item: -item[1].usd)
    call_count, usd = two_weeks.calls - week.calls, round(two_weeks.usd - week.usd, 6)
    return [
        f"This week: {week}. The week before: {format_count(call_count, 'call')}, {format_usd(usd)}.",
        *(f"{purpose}: {spent}" for purpose, spent in purposes[:10]),
        f"This month: {format_usd(brain.month.usd)} of {format_usd(brain.budget_usd)}.",
    ]
