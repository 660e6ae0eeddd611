"""The briefing's part of `status`, `why` and `doctor`. It runs no collector."""

import os
from collections.abc import Iterator
from datetime import datetime
from functools import partial

from ...models.briefing.circuit_breaker import CircuitBreaker, format_reset_command
from ...models.briefing.windows import CollectionRecord
from ...models.checks.readings import Status
from ...models.common.base import Model
from ...models.common.times import SECOND, format_timestamp, get_utc_now
from ...models.config.settings import Config
from ...store import Db
from ...store.briefing.circuit_breakers import get_breaker
from ...store.briefing.windows import get_last_run
from ...utils.threads import run_with_timeout
from ..runtime.context import Runtime
lazy from ...blocks.collectors.base import CollectorContext
lazy from ...blocks.collectors.errors import MissingDependencyError
lazy from ...models.briefing.template import PLACEHOLDERS, find_unknown_placeholders
lazy from ..vault import Vault
lazy from .vault_notes import TEMPLATE, get_guide_path

PREFLIGHT_TIMEOUT = 10 * SECOND
COLUMNS: tuple[str, ...] = ("Collector", "Status", "Last run", "Duration", "Items", "Breaker", "Cause")


class CollectorStatus(Model):
    name: str
    run: CollectionRecord | None
    breaker: CircuitBreaker

    def format_cells(self, config: Config, *, redact_private: bool) -> tuple[str, ...]:
        """Return one cell for each of `COLUMNS`."""
        if not (run := self.run):
            return self.name, "not run yet", "", "", "", self.breaker.summary, ""
        started = f"{run.started_at.astimezone(config.timezone):%Y-%m-%d %H:%M}"
        cause = run.format_cause(redact_private=redact_private)
        if self.breaker.is_open and not redact_private:
            cause = self.breaker.cause
        duration = f"{run.seconds:.1f} s"
        return self.name, run.result, started, duration, f"{run.found:,}", self.breaker.summary, cause

    @property
    def warning(self) -> str:
        command = format_reset_command(self.name)
        return f"The collector {self.name} is skipped until `{command}`." if self.breaker.is_open else ""

    def explain_status(self, config: Config, now: datetime, *, redact_private: bool) -> Iterator[str]:
        """Yield the collector's lines of `pulse why`."""
        if run := self.run:
            started = format_timestamp(run.started_at, now, config.timezone)
            yield f"{self.name} last ran {started}. {run.format_summary(redact_private=redact_private)}."
        else:
            yield f"The collector {self.name} has not run yet."
        if self.breaker.is_open:
            yield self.warning + ("" if redact_private else f" Last failure: {self.breaker.cause}")
            if retry_at := self.breaker.get_retry_time(config.briefing.breaker_cooldown):
                yield f"Briefings retry it after {format_timestamp(retry_at, now, config.timezone)}."
        elif self.breaker.failures:
            yield f"Its circuit breaker is {self.breaker.summary}."


def get_collector_statuses(db: Db, config: Config) -> dict[str, CollectorStatus]:
    return {
        name: CollectorStatus(name=name, run=get_last_run(db, name), breaker=get_breaker(db, name))
        for name in config.collectors
    }


def diagnose_briefing(runtime: Runtime) -> Iterator[tuple[str, Status, str]]:
    """Yield the subject, status and text of each `pulse doctor` result."""
    config, root = runtime.config, Vault.from_runtime(runtime).root
    with runtime.store.read_transaction() as db:
        statuses = get_collector_statuses(db, config)
    for name, status in statuses.items():
        yield f"collector {name}", *_diagnose_collector(runtime, status)
    existing_parent = next(path for path in (root, *root.parents) if os.path.lexists(path))
    if existing_parent.is_dir() and os.access(existing_parent, os.W_OK | os.X_OK):
        schedule = f"at {config.briefing_time:%H:%M}" if config.briefing_time else "on manual runs"
        yield "briefing", Status.OK, f"sent to {config.briefing_channel} {schedule}, with a copy in {root}"
    else:
        yield (
            "briefing",
            Status.ERROR,
            f"cannot write the vault: {existing_parent} is not a writable directory",
        )


def _diagnose_collector(runtime: Runtime, status: CollectorStatus) -> tuple[Status, str]:
    name, zone, vault = status.name, runtime.config.timezone, Vault.from_runtime(runtime)
    context = CollectorContext(name, get_utc_now().astimezone(zone).date(), zone, runtime.home)
    try:
        collector = runtime.resolved.build_collector(name)
        run_with_timeout(PREFLIGHT_TIMEOUT, partial(collector.run_preflight, context))
        unknown = find_unknown_placeholders(vault.read_note(get_guide_path(vault, name, TEMPLATE)) or "")
    except (Exception, SystemExit) as error:
        return Status.WARN if isinstance(error, MissingDependencyError) else Status.ERROR, str(error)
    if status.breaker.is_open:
        return Status.ERROR, f"{status.warning} Last failure: {status.breaker.cause}"
    if status.breaker.failures:
        return Status.WARN, f"its last run failed: {status.breaker.cause}"
    if unknown:
        return Status.WARN, f"unknown placeholder {unknown[0]} in TEMPLATE.md; use {', '.join(PLACEHOLDERS)}"
    return Status.OK, "preflight passed; test it with `pulse run briefing`"
