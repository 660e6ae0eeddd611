"""One collector's run in a briefing: preflight, attempts, and the stored result."""

import threading
import time
from collections.abc import Sequence
from concurrent.futures import wait
from dataclasses import dataclass
from datetime import date
from functools import partial
from typing import Any

from ...blocks.collectors.base import Collector, CollectorContext
from ...blocks.collectors.errors import CollectorError, MissingDependencyError, TransientError
from ...models.briefing.circuit_breaker import MAX_FAILURES, format_reset_command
from ...models.briefing.entries import hash_item
from ...models.briefing.items import CollectorOutput, compute_id
from ...models.briefing.windows import (
    CollectionOutcome,
    CollectionRecord,
    CollectionResult,
    CollectorWindow,
    RemoteCollectionRequest,
)
from ...models.checks.readings import Status
from ...models.common.backoff import compute_backoff
from ...models.common.base import PulseError
from ...models.common.run_result import RunResult
from ...models.common.text import format_count, format_exception
from ...models.common.times import MINUTE, SECOND, format_duration, get_utc_now
from ...models.deployment_names import BRIEFING
from ...models.notifications.notification import Message, MessageSection
from ...models.pool import find_owner_host
from ...store import Db, events
from ...store.briefing import circuit_breakers, windows
from ...utils.threads import run_in_thread, run_until_stopped
from ..config.resolved_config import ResolvedConfig
from ..notifications.enqueue import enqueue_report
from ..orchestration.task import RetryableError, RetryPolicy, TaskCall, task
from ..runtime.context import Runtime
from .remote_collection import send_request
from .vault_notes import write_window_note

INITIAL_BACKOFF, MAX_BACKOFF = 2 * SECOND, 30 * SECOND
MAX_RETRY_AFTER = 2 * MINUTE
PREFLIGHT_TIMEOUT_S = 0.5
"""A slower preflight is left to the collector's own task, where it delays no other collector."""


@dataclass(frozen=True)
class BriefingContext:
    """The state that all tasks of one briefing share."""

    runtime: Runtime
    setup: ResolvedConfig
    """The configuration at the start, so that a reload cannot change which channel gets which items."""
    day: date
    force: bool
    scheduled: bool
    stop: threading.Event

    def enqueue_message(self, db: Db, message: Message) -> str:
        """Return the channel. Add an event afterwards: consecutive messages with none between are merged."""
        channel = self.setup.config.briefing_channel
        return enqueue_report(self.runtime, db, BRIEFING, message, channel, scheduled=self.scheduled)


class CollectorRun:
    """Call `run_preflight`, then `submit_task`. Result messages never contain private data."""

    def __init__(self, briefing: BriefingContext, name: str) -> None:
        self.name = name
        self.window: CollectorWindow | None = None
        self._attempt_count, self._retry_at = 0, 0.0
        self._briefing, self._store, config = briefing, briefing.runtime.store, briefing.setup.config
        self._context = CollectorContext(name, briefing.day, config.timezone, briefing.setup.home)
        self._settings_hash = compute_id(config.collectors[name], config.timezone)
        self._collector: Collector | None = None
        self._preflight_error: PulseError | None = None
        self._is_blocked = self._is_cached = False
        self._remote_host = ""
        self._started_at, self._elapsed_s = get_utc_now(), 0.0

    def run_preflight(self) -> str:
        """Prepare the run and return its status text. This stores nothing and calls no service."""
        briefing, config = self._briefing, self._briefing.setup.config
        with self._store.read_transaction() as db:
            breaker = circuit_breakers.get_breaker(db, self.name)
            stored = windows.get_window(db, self.name, briefing.day)
        if stored and stored.result is CollectionResult.OK and stored.settings_hash == self._settings_hash:
            self.window = stored if config.briefing.channel or not stored.private else None
        self._is_cached = bool(self.window) and not briefing.force
        self._is_blocked = breaker.is_blocking(get_utc_now(), config.briefing.breaker_cooldown)
        if self._is_cached or self._is_blocked:
            return "has today's window" if self._is_cached else "has an open breaker"
        if not briefing.runtime.is_local("collectors", self.name):
            self._remote_host = find_owner_host(config.effective_hosts, "collectors", self.name)
            return f"runs on {self._remote_host}"
        try:
            self._collector = briefing.setup.build_collector(self.name)
            future = run_in_thread(partial(self._collector.run_preflight, self._context))
            if wait([future], PREFLIGHT_TIMEOUT_S).done:
                future.result()
        except TransientError:
            pass  # the task hits this error again, and can retry
        except (Exception, SystemExit) as error:
            is_known = isinstance(error, PulseError)
            self._preflight_error = error if is_known else CollectorError(format_exception(error))
            return "lacks a dependency" if isinstance(error, MissingDependencyError) else "is not ready"
        return "is ready"

    def submit_task(self, wait_for: Sequence[TaskCall[Any]] = ()) -> TaskCall[RunResult]:
        retries = range(self._collector.retries if self._collector else 0)
        delays_s = [compute_backoff(retry, INITIAL_BACKOFF, MAX_BACKOFF).total_seconds() for retry in retries]
        policy = RetryPolicy(delays_s, self._briefing.stop)
        return run_collector.submit(self, wait_for=wait_for, run_name=self.name, retries=policy)

    def run_attempt(self) -> RunResult:
        """Make one attempt. Raise `RetryableError` if another should follow."""
        if self._is_cached and self.window:
            if not self.window.note:
                write_window_note(self._briefing.runtime, self.window)
            return RunResult("Cached", f"Today's window has {format_count(len(self.window.items), 'item')}.")
        if self._is_blocked:
            cause = f"skipped until `{format_reset_command(self.name)}`: its circuit breaker is open"
            return self._record_result(CollectionResult.SKIPPED, cause)
        if self._remote_host:
            return self._collect_remotely()
        if self._preflight_error:
            return self._record_failure(self._preflight_error)
        assert self._collector, "run_preflight must be called first"
        return self._collect_locally(self._collector)

    def _collect_remotely(self) -> RunResult:
        briefing, host = self._briefing, self._remote_host
        request = RemoteCollectionRequest(
            day=briefing.day, force=briefing.force, scheduled=briefing.scheduled
        )
        if not (result := send_request(self._store, host, self.name, request, briefing.stop)):
            return self._record_result(CollectionResult.SKIPPED, f"its host {host} did not respond")
        with self._store.read_transaction() as db:
            self.window = windows.get_window(db, self.name, briefing.day)
        if self.window:
            write_window_note(briefing.runtime, self.window)
        return result

    def _collect_locally(self, collector: Collector) -> RunResult:
        # The task's retry delays are static, so wait here for the rest of a Retry-After.
        self._briefing.stop.wait(max(self._retry_at - time.monotonic(), 0))
        self._attempt_count, start_time = self._attempt_count + 1, time.monotonic()
        try:
            output = run_until_stopped(self._briefing.stop, partial(collector.collect_items, self._context))
        except TransientError as error:
            self._elapsed_s += time.monotonic() - start_time
            if error.retry_after and error.retry_after > MAX_RETRY_AFTER:
                cause = f"{error}; Retry-After is {format_duration(error.retry_after)}"
                return self._record_result(CollectionResult.FAILED, cause)
            # A hang can end as a connection error just before the timeout, and must not be retried.
            has_time = self._elapsed_s < 0.9 * collector.timeout.total_seconds()
            if not has_time or self._attempt_count > collector.retries:
                return self._record_failure(error)
            self._retry_at = time.monotonic() + (
                error.retry_after.total_seconds() if error.retry_after else 0
            )
            raise RetryableError from None
        except CollectorError as error:
            return self._record_failure(error)
        if output is None:
            return RunResult("Stopped", "The run was stopped, which does not count as a failure.")
        return self._record_result(CollectionResult.OK, output=output)

    def _record_failure(self, error: PulseError) -> RunResult:
        is_stub = isinstance(error, MissingDependencyError)
        return self._record_result(CollectionResult.STUB if is_stub else CollectionResult.FAILED, str(error))

    def _record_result(
        self, result: CollectionResult, cause: str = "", output: CollectorOutput | None = None
    ) -> RunResult:
        now, day, output = get_utc_now(), self._briefing.day, output or CollectorOutput()
        private = bool(self._collector and self._collector.private)
        outcome = CollectionOutcome(collector=self.name, day=day, result=result, cause=cause, private=private)
        window = CollectorWindow(
            **dict(outcome), **dict(output), collected_at=now, settings_hash=self._settings_hash
        )
        run = CollectionRecord(
            **dict(outcome),
            started_at=self._started_at,
            seconds=(now - self._started_at).total_seconds(),
            attempts=self._attempt_count,
            found=len(output.items),
            digest=compute_id(sorted(map(hash_item, output.items))),
        )
        # If a forced refresh fails, keep the window that was collected earlier today.
        previous = self.window if result is not CollectionResult.OK else None
        summary = f"{run.format_summary(redact_private=True)}."
        with self._store.write_transaction() as db:
            if not previous:
                windows.save_window(db, window)
            windows.add_run(db, run)
            event_data = run.model_dump(include={"seconds", "attempts", "found"})
            events.add_event(db, f"collector.{result}", (self.name, BRIEFING), summary, now, **event_data)
            self._update_breaker(db, run)
        if previous:
            warning = (
                f"Data from {previous.collected_at.astimezone(self._context.zone):%H:%M}: {window.cause}"
            )
            self.window = previous.model_copy(update={"warnings": (warning, *previous.warnings)})
        else:
            self.window = window
            write_window_note(self._briefing.runtime, window)
        return RunResult("Completed" if result is CollectionResult.OK else result.capitalize(), summary)

    def _update_breaker(self, db: Db, run: CollectionRecord) -> None:
        previous, now = circuit_breakers.get_breaker(db, self.name), get_utc_now()
        if run.result is CollectionResult.OK and previous.failures:
            circuit_breakers.close_breaker(db, self.name)
            if previous.is_open:
                events.add_event(db, "breaker.closed", self.name, "Recovered: circuit breaker closed.", now)
        if run.result is not CollectionResult.FAILED:
            return
        circuit_breakers.save_breaker(db, breaker := previous.with_failure(run.cause, now))
        if breaker.is_open and not previous.is_open:
            until = f"you run `{format_reset_command(self.name)}`"
            if cooldown := self._briefing.setup.config.briefing.breaker_cooldown:
                until += f", or for {format_duration(cooldown)}"
            text = f"It failed {MAX_FAILURES} consecutive runs, so it is skipped until {until}."
            sections = (MessageSection(text=text, quote=run.cause),)
            title = f"Circuit breaker opened for collector {self.name}"
            self._briefing.enqueue_message(db, Message(title=title, severity=Status.WARN, sections=sections))
            events.add_event(db, "breaker.opened", self.name, text, now)


@task("collector")
def run_collector(run: CollectorRun) -> RunResult:
    return run.run_attempt()
