"""Runs one probe of a check, and evaluates the conditional tasks on its reading."""

import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait
from dataclasses import dataclass, field, replace
from datetime import datetime
from fnmatch import fnmatchcase
from queue import Empty, SimpleQueue
from time import monotonic
from typing import Any
from weakref import WeakKeyDictionary

from ...models.alerts.conditional_tasks import ConditionalTask, render_prompt
from ...models.checks.readings import Reading, Status
from ...models.common.base import PulseError
from ...models.common.expressions import limit_search_time
from ...models.common.text import format_exception
from ...models.common.times import format_duration, get_utc_now
from ...models.incidents.incident import CONFIRMATION_COUNT
from ...models.metrics.anomaly import Anomaly
from ...store import Store
from ...store.checks.states import LAST_TEST_WRITE
from ...store.database.connection import StoreError
from ...utils.threads import run_in_thread
from ..checks import Check, ProbeContext
from ..pool import get_last_reading
from ..runtime.context import Runtime

GRACE_PERIOD_S = 2.0
"""Lets a check report its own timeout, which is more specific than the generic message."""
MAX_PROBES_PER_SECOND = 100
_NOT_PROBED = "not probed, because Pulse's database is unavailable"
_NO_DATABASE_CAUSE = "no database"
_test_writes: WeakKeyDictionary[Store, Future[None]] = WeakKeyDictionary()
_test_writes_lock = threading.Lock()


@dataclass(frozen=True)
class ProbeResult:
    name: str
    check: Check
    reading: Reading
    at: datetime
    prompts: dict[str, str] | None = None
    """The rendered prompt of each conditional task that matched. None if the status is `unknown`."""
    condition_errors: dict[str, Exception] = field(default_factory=dict[str, Exception])
    """The exception of each condition that raised one, by task name."""
    anomalies: dict[str, Anomaly] = field(default_factory=dict[str, Anomaly])
    """The anomalies that this reading starts, by metric."""
    is_anomaly_failure: bool = False
    """Whether `alert_on_anomaly` turned the reading into a failure."""

    @property
    def confirmations(self) -> int:
        """The check's `confirmations`, raised if a database stall prevented its first probe."""
        is_stalled = self.reading.cause == _NO_DATABASE_CAUSE
        return max(self.check.confirmations, CONFIRMATION_COUNT) if is_stalled else self.check.confirmations

    @property
    def is_outage(self) -> bool:
        """Whether the reading counts towards an incident. Errors in a log do so only when sustained."""
        status, is_exempt = self.reading.status, self.check.raises_own_alerts and not self.is_anomaly_failure
        return status is Status.UNKNOWN or (
            status.is_failing and (self.reading.opens_incident or not is_exempt)
        )


def start_probe(
    runtime: Runtime,
    name: str,
    check: Check,
    saved_state: dict[str, Any],
    on_result: Callable[[ProbeResult], None],
    *,
    dry_run: bool = False,
) -> None:
    """Run the probe in its own daemon thread, so that it can be abandoned if it hangs."""

    def run() -> None:
        timezone = runtime.config.timezone
        probe = ProbeContext(name, get_utc_now(), runtime.home, runtime.store, timezone, saved_state, dry_run)
        try:
            result = _execute_probe(runtime, check, probe)
        except PulseError as error:
            result = _build_unknown_result(name, check, str(error), type(error).__name__)
        except BaseException as error:
            message = f"the check raised {format_exception(error)}"
            result = _build_unknown_result(name, check, message, type(error).__name__)
        on_result(result)

    threading.Thread(target=run, name=f"pulse-probe-{name}", daemon=True).start()


def _execute_probe(runtime: Runtime, check: Check, probe: ProbeContext) -> ProbeResult:
    name = probe.name
    if probe.dry_run:
        is_local = runtime.is_local("checks", name)
        reading = _run_probe(check, probe) if is_local else get_last_reading(runtime, name)
        return evaluate_conditions(name, check, reading, {}, get_utc_now())
    tasks = runtime.resolved.conditional_tasks
    if reading := _probe_if_store_available(check, probe) if check.needs_store else _run_probe(check, probe):
        return evaluate_conditions(name, check, reading, tasks, get_utc_now())
    result = evaluate_conditions(name, check, _build_outage_reading(check, probe), {}, get_utc_now())
    return replace(result, prompts=None)


def _run_probe(check: Check, probe: ProbeContext) -> Reading:
    with limit_search_time(check.timeout.total_seconds() / 2):
        return check.run_probe(probe)


def _get_grace_s(check: Check) -> float:
    return min(GRACE_PERIOD_S, check.timeout.total_seconds())


def get_probe_timeout_s(check: Check) -> float:
    return check.timeout.total_seconds() + _get_grace_s(check)


def build_timeout_result(name: str, check: Check) -> ProbeResult:
    message = f"the check did not return within its timeout of {format_duration(check.timeout)}"
    return _build_unknown_result(name, check, message, "timeout")


def probe_all(runtime: Runtime, checks: Mapping[str, Check]) -> list[ProbeResult]:
    """Probe each check once, concurrently, without storing anything."""
    results: SimpleQueue[ProbeResult] = SimpleQueue()
    deadline = monotonic()
    for index, (name, check) in enumerate(checks.items()):
        if index >= MAX_PROBES_PER_SECOND:
            threading.Event().wait(1 / MAX_PROBES_PER_SECOND)
        start_probe(runtime, name, check, {}, results.put, dry_run=True)
        deadline = max(deadline, monotonic() + get_probe_timeout_s(check))
    by_name: dict[str, ProbeResult] = {}
    while len(by_name) < len(checks):
        try:
            result = results.get(timeout=max(deadline - monotonic(), 0))
        except Empty:
            break
        by_name[result.name] = result
    return [by_name.get(name) or build_timeout_result(name, check) for name, check in checks.items()]


def evaluate_conditions(
    name: str, check: Check, reading: Reading, tasks: Mapping[str, ConditionalTask], now: datetime
) -> ProbeResult:
    """Apply the check's `severity` override to `reading`, and evaluate the conditions of `tasks` on it."""
    if check.severity and reading.status in (Status.ERROR, Status.CRITICAL):
        reading = reading.model_copy(update={"status": check.severity})
    if reading.status is Status.UNKNOWN:
        return ProbeResult(name, check, reading, now)

    data = reading.data | {"status": reading.status.value, "message": reading.message, "check": name}
    prompts: dict[str, str] = {}
    errors: dict[str, Exception] = {}
    for task_name, task in tasks.items():
        if task.check and not fnmatchcase(name, task.check):
            continue
        try:
            # Conditions usually test for ok, warn or error, so critical also matches error.
            is_critical = reading.status is Status.CRITICAL
            if task.when(dict(data)) or (is_critical and task.when(data | {"status": "error"})):
                prompt = render_prompt(task.prompt, data)
                prompts[task_name] = f"The task {task_name!r} fired for the check {name!r}:\n{prompt}"
        except Exception as error:
            # A task without `check` is also evaluated on data that lacks its fields.
            if task.check or not isinstance(error, KeyError | TypeError):
                errors[task_name] = error
    return ProbeResult(name, check, reading, now, prompts, errors)


def _build_unknown_result(name: str, check: Check, message: str, cause: str) -> ProbeResult:
    reading = Reading(status=Status.UNKNOWN, message=message, cause=cause)
    return ProbeResult(name, check, reading, get_utc_now())


def _probe_if_store_available(check: Check, probe: ProbeContext) -> Reading | None:
    """Return the reading, or None if the database fails or stalls. May use half of the grace period."""
    future: Future[Reading] | None = probe.saved_state.pop("stalled", None)
    if future is None or (future.done() and future.exception()):
        future = run_in_thread(lambda: _run_probe(check, probe))
    grace_s = _get_grace_s(check) / 2
    is_done = wait([future], check.timeout.total_seconds()).done
    # If the database accepts other writes, the error is specific to this check, which must report it.
    if (is_done and not isinstance(future.exception(), StoreError)) or _is_store_writable(probe, grace_s):
        reading = probe.saved_state["last_reading"] = future.result()
        return reading
    probe.saved_state["stalled"] = future
    return None


def _build_outage_reading(check: Check, probe: ProbeContext) -> Reading:
    """Repeat the check's last status. The monitor detects the outage when it fails to record this reading."""
    last: Reading | None = probe.saved_state.get("last_reading")
    if check.raises_own_alerts and not (last and (last.status is Status.UNKNOWN or last.opens_incident)):
        return Reading(status=Status.WARN, message=_NOT_PROBED)
    if last is None:
        return Reading(status=Status.UNKNOWN, message=_NOT_PROBED, cause=_NO_DATABASE_CAUSE)
    return last.model_copy(update={"message": f"{last.message}\nSince then {_NOT_PROBED}.", "data": {}})


def _is_store_writable(probe: ProbeContext, timeout_s: float) -> bool:
    def write_test_value() -> None:
        with probe.store.write_transaction() as db:
            LAST_TEST_WRITE.put(db, probe.now)

    # Probes share a pending write, because one for each would lengthen the queue that stalled them.
    with _test_writes_lock:
        if (attempt := _test_writes.get(probe.store)) is None or attempt.done():
            attempt = _test_writes[probe.store] = run_in_thread(write_test_value)
    return bool(wait([attempt], timeout_s).done) and not attempt.exception()
