"""`pulse up`. It prints its first line before the slow imports."""

import sys
import time
from contextlib import suppress
from datetime import UTC, datetime
from itertools import count

from ..utils.malloc import configure_allocator, release_free_memory
from .process import install_signal_handlers, log_to_terminal, schedule_exit
lazy from ..deployments.catalogue import build_deployments
lazy from ..deployments.local.daemon import PulseDaemon
lazy from ..deployments.local.startup import load_service_runtime, report_start_failure
lazy from ..deployments.server.shared_imports import prefork_server
lazy from ..models.common.home import Home
lazy from ..models.common.text import format_count
lazy from ..store import StoreError, pause_state
lazy from ..store.checks import states
lazy from ..tasks.config.defaults import (
    copy_schema,
    list_config_warnings,
    list_token_warnings,
    write_initial_config,
)
lazy from ..tasks.orchestration.event_tail import EventTail
lazy from ..tasks.runtime.context import Runtime
lazy from ..utils.pid_lock import ensure_not_running
lazy from ..web.logins import LOGIN_FILE
lazy from .common import console, sanitize_text
lazy from .events import print_events
lazy from .status import print_checks
lazy from .web import describe_page

FIRST_PROBE_TIMEOUT_S = 15
"""How long the table of checks waits for a slow probe."""
_ITERATIONS_PER_TRIM = 15
_TYPES_WITH_SUBJECTS = ("alert", "brain", "breaker", "collector", "incident")


def up() -> None:
    """Start monitoring, with the status page and the Prefect server. Ctrl-C stops everything.

    The first start writes a commented pulse.toml in PULSE_HOME, by default ~/.pulse. With PREFECT_API_URL
    set, that server is used and none is started.
    """
    print("Starting Pulse…", flush=True)
    configure_allocator()
    install_signal_handlers()
    log_to_terminal()
    with suppress(KeyboardInterrupt):
        prefork_server()
        _run_service()
    schedule_exit(0)


def _run_service() -> None:
    home = Home.from_environment()
    with report_start_failure(home):
        ensure_not_running(home)
        created = write_initial_config(home)
        copy_schema(home)
        _print_line(f"{'Wrote the initial configuration to' if created else 'Configuration:'} {home.config}")
        runtime = load_service_runtime(home)
        service, event_tail = PulseDaemon(runtime), EventTail(runtime.store)
        start_time = time.time()
        is_first_start = not (home.path / LOGIN_FILE).exists()
        service.start()
    try:
        _print_banner(runtime, service, is_first_start=is_first_start)
        _stream_events(runtime, event_tail, start_time)
    except KeyboardInterrupt:
        _print_line("Stopping…")
    finally:
        service.stop()


def _print_banner(runtime: Runtime, service: PulseDaemon, *, is_first_start: bool) -> None:
    resolved, endpoint = runtime.resolved, service.endpoint
    modules = f" and {format_count(len(resolved.modules), 'module')}" if resolved.modules else ""
    _print_line(f"Watching {format_count(len(resolved.checks), 'check')}{modules}. Ctrl-C stops.", "bold")
    if service.web.error:
        _print_line(f"  Status page  unavailable: {service.web.error}", "yellow")
    elif runtime.config.web.enabled:
        _print_line("\n".join(describe_page(runtime, is_first_start=is_first_start)))
    origin = "starting" if endpoint.is_local else "from PREFECT_API_URL"
    _print_line(f"  Prefect UI   {endpoint.ui_url} ({origin})")
    if endpoint.is_local:
        # Redirected output may be a log file that other users can read.
        login_hint = "`pulse env` prints it, as PREFECT_API_AUTH_STRING"
        _print_line(f"  Login        {endpoint.auth if sys.stdout.isatty() else login_hint}")
    channels = ", ".join(runtime.config.channels) or "this terminal; add a channel to get them elsewhere"
    _print_line(f"  Alerts       {channels}")
    _print_line(f"  LLM          {_describe_llm(runtime)}")
    for warning in (
        *list_config_warnings(resolved),
        *list_token_warnings(runtime.config),
        *_list_pause_warnings(runtime),
    ):
        _print_line(warning, "yellow")


def _describe_llm(runtime: Runtime) -> str:
    if block_name := runtime.config.brain.get("block"):
        return f"the saved Block {block_name}"
    brain = runtime.resolved.brain
    model_ids = [model.settings.model for model in brain.list_used_models()]
    return ", ".join(model_ids) or "none; set ANTHROPIC_API_KEY to add diagnoses to alerts"


def _list_pause_warnings(runtime: Runtime) -> list[str]:
    with runtime.store.read_transaction() as db:
        paused = pause_state.list_paused(db)
    return [
        f"{name} is paused. {spec.when_paused} Run `pulse resume {name}` to resume it."
        for name, spec in build_deployments(runtime.resolved).items()
        if name in paused
    ]


def _stream_events(runtime: Runtime, event_tail: EventTail, start_time: float) -> None:
    """Print the table of checks after the first probes, and a line for each notable event."""
    table_pending = True
    for iteration in count(1):
        if iteration % _ITERATIONS_PER_TRIM == 0:
            release_free_memory()
        # A full disk must not stop monitoring.
        with suppress(StoreError, OSError, UnicodeError):
            has_timed_out = time.time() - start_time > FIRST_PROBE_TIMEOUT_S
            if table_pending and (has_timed_out or _has_probed_all(runtime, start_time)):
                table_pending = False
                _print_line("")
                print_checks(runtime)
                _print_line("")
            for event in event_tail.read_new_events():
                if not _is_printed_as_notification(runtime, event.type):
                    show_subjects = event.type.startswith(_TYPES_WITH_SUBJECTS)
                    print_events([event], runtime.config.timezone, show_subjects=show_subjects)
        time.sleep(0.2 if table_pending else 2)


def _has_probed_all(runtime: Runtime, start_time: float) -> bool:
    with runtime.store.read_transaction() as db:
        probed_checks = states.list_checked_since(db, datetime.fromtimestamp(start_time, UTC))
    return runtime.resolved.checks.keys() <= set(probed_checks)


def _is_printed_as_notification(runtime: Runtime, event_type: str) -> bool:
    is_notified = event_type.startswith(
        ("alert.", "notice.", "brain.answered", "brain.reused", "brain.skipped")
    )
    return is_notified and event_type not in ("alert.held", "alert.dropped") and not runtime.config.channels


def _print_line(text: str, style: str = "") -> None:
    console.print(sanitize_text(text, style), soft_wrap=True)
