"""The `pulse` flow, which displays the alert pipeline in Prefect."""

import logging
import threading
import time

from prefect.logging import get_run_logger

from ..models.common.run_result import RunResult
from ..models.common.times import get_utc_now
from ..models.deployment_names import PULSE
from ..models.events import Event
from ..store import pause_state
from ..store.checks import states
from ..tasks.dashboard import build_panels, format_status_counts
from ..tasks.orchestration.artifacts import Dashboard
from ..tasks.orchestration.event_tail import EventTail
from ..tasks.pipeline import run_pipeline_once
from ..tasks.runtime.context import Runtime
from . import RunContext, current_run_context
from ._artifacts import get_run_dashboard, publish_panels
from ._flow import pulse_flow

MAX_MONITOR_RUN_S = 3900
"""The next monitor run replaces this one on the hour, unless Prefect is unavailable."""
POLL_INTERVAL_S = 4
COMPARE_INTERVAL_S = 60
"""For changes that have no event, such as an unconfirmed failure."""
VOLATILE_INTERVAL_S = 600
"""Prefect stores two events per artifact update, so changes of readings alone are published less often."""
MAX_PUBLISHING_SHARE = 0.03
"""Limits the share of a core spent on the artifacts, which is significant with thousands of checks."""


@pulse_flow(PULSE)
def pulse() -> RunResult:
    """Probe every check now, and publish the status table, the open incidents and the cost chart."""
    runtime, run_context = Runtime.get_current(), current_run_context.get(RunContext())
    dashboard = get_run_dashboard()
    if dashboard and run_context.is_monitor_run:
        report_until_stopped(runtime, dashboard, run_context.stop)
    else:
        run_pipeline_once(runtime)
    if dashboard:
        publish_panels(dashboard, build_panels(runtime, get_utc_now()))
    with runtime.store.read_transaction() as db:
        return RunResult("Completed", f"{format_status_counts(states.get_states(db).values())}.")


def report_until_stopped(runtime: Runtime, dashboard: Dashboard, stop: threading.Event) -> None:
    """Log events and publish artifacts. The checks run in other threads, so this cannot delay them."""
    event_tail, start_time = EventTail(runtime.store), time.monotonic()
    compare_at = volatile_at = throttled_until = 0.0
    has_new_events = False
    while (elapsed_s := time.monotonic() - start_time) < MAX_MONITOR_RUN_S:
        new_events = event_tail.read_new_events()
        for event in new_events:
            get_run_logger().log(_get_log_level(event), "%s: %s", ", ".join(event.subjects[:3]), event.text)
        has_new_events |= bool(new_events)
        if (has_new_events or elapsed_s >= compare_at) and elapsed_s >= throttled_until:
            include_volatile, cpu_before_s = has_new_events or elapsed_s >= volatile_at, time.thread_time()
            publish_panels(dashboard, build_panels(runtime, get_utc_now()), include_volatile=include_volatile)
            throttled_until = elapsed_s + (time.thread_time() - cpu_before_s) / MAX_PUBLISHING_SHARE
            has_new_events = False
            compare_at = elapsed_s + COMPARE_INTERVAL_S
            volatile_at = elapsed_s + VOLATILE_INTERVAL_S if elapsed_s >= volatile_at else volatile_at
        with runtime.store.read_transaction() as db:
            paused = pause_state.is_paused(db, PULSE)
        if paused or stop.wait(POLL_INTERVAL_S):
            return


def _get_log_level(event: Event) -> int:
    is_severe = event.data.get("severity") in ("unknown", "error", "critical")
    is_failure = event.type.endswith(("failed", "rejected", "down"))
    return logging.WARNING if is_failure or (is_severe and event.type != "alert.recovered") else logging.INFO
