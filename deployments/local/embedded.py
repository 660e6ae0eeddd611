"""Pulse inside the user's own program."""

import atexit
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import CodeType
from typing import Any, Self

from ...models.common.home import Home
from ...models.common.times import get_utc_now, parse_duration
from ...store import incidents
from ...store.brain import calls
from ...store.checks import states
from ...tasks.config.extensions import BrainTask, Extensions, PulseCheck
from ...tasks.orchestration.environment import prepare_environment
from ...tasks.runtime.context import Runtime
lazy from ...blocks.brain import Brain
lazy from .daemon import PulseDaemon

_MONITORING_TOOL_ID = 4
"""A `sys.monitoring` ID that is not reserved for debuggers, coverage tools, profilers or optimizers."""
_script_exit_hooks: list[Callable[[BaseException | None], None]] = []


class PulseBrain:
    """Runs everything that `pulse up` does, with checks and tasks added in Python.

    The home's `pulse.toml` applies as usual. `brain` replaces its `[brain]` table.
    """

    def __init__(
        self, brain: Brain | None = None, pulse_interval: float = 60, *, home: str | Path | None = None
    ) -> None:
        self._home = Home(Path(home).expanduser().absolute()) if home else Home.from_environment()
        self._interval = parse_duration(pulse_interval).total_seconds()
        prepare_environment(self._home)
        if brain is not None and not isinstance(brain, Brain):  # pyright: ignore[reportUnnecessaryIsInstance]
            raise TypeError("brain must be a prefect_pulse.Brain or None, not an agent object")
        self._runtime = Runtime(self._home, extensions=Extensions(brain=brain))
        self._service: PulseDaemon | None = None
        self._stopped = threading.Event()
        self._created_at = get_utc_now()

    def add_pulse_check(self, check: PulseCheck) -> None:
        """Add `check`, before or after `start`. It replaces a check of the same name."""
        self._apply_extensions(self._runtime.resolved.extensions.with_check(check, self._interval))

    def add_brain_task(self, task: BrainTask) -> None:
        self._apply_extensions(self._runtime.resolved.extensions.with_task(task))

    def start(self) -> None:
        """Return once the checks run. If the script then ends, Pulse continues until Ctrl-C or `stop`."""
        if self._service:
            return
        self._runtime.resolved.validate_all()
        service = PulseDaemon(self._runtime.set_current())
        service.start()
        self._service = service
        self._stopped.clear()
        atexit.register(self.stop)
        _register_script_exit_hook(self._wait_after_script_exit)

    def stop(self) -> None:
        service, self._service = self._service, None
        if service:
            atexit.unregister(self.stop)
            service.stop()
        self._stopped.set()

    def get_status(self) -> dict[str, Any]:
        """Return the current status. `brain_invocations` and `cost_usd` count from this object's creation."""
        resolved = self._runtime.resolved
        with self._runtime.store.read_transaction() as db:
            return {
                "running": self._service is not None,
                "pulse_interval": self._interval,
                "pulse_checks": list(resolved.checks),
                "brain_tasks": [*resolved.conditional_tasks, *resolved.scheduled_tasks],
                "brain_invocations": calls.count_diagnosed_requests(db, self._created_at),
                "cost_usd": calls.sum_spend(db, self._created_at).usd,
                "checks": {
                    name: record.reading.model_dump(mode="json")
                    for name, record in states.get_states(db).items()
                },
                "incidents": [record.model_dump(mode="json") for record in incidents.list_open(db)],
            }

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def _apply_extensions(self, extensions: Extensions) -> None:
        resolved = self._runtime.resolved.with_extensions(extensions)
        if self._service:
            resolved.validate_all()
        self._runtime.resolved = resolved

    def _wait_after_script_exit(self, error: BaseException | None) -> None:
        has_crashed = error is not None and not isinstance(error, SystemExit)
        if self._service and not has_crashed:
            signal.signal(signal.SIGTERM, signal.default_int_handler)
            with suppress(KeyboardInterrupt):
                self._stopped.wait()
        self.stop()


def _register_script_exit_hook(hook: Callable[[BaseException | None], None]) -> None:
    """Call `hook` with the script's exception, if any, when the main thread's outermost frame exits.

    `atexit` and non-daemon threads are too late: by then the executors that Prefect needs reject work.
    """
    if sys.flags.interactive or hasattr(sys, "ps1"):
        return
    frame = sys._current_frames().get(threading.main_thread().ident or 0)  # pyright: ignore[reportPrivateUsage]
    if frame is None:
        return
    while frame.f_back:
        frame = frame.f_back
    _script_exit_hooks.append(hook)
    monitoring, events = sys.monitoring, sys.monitoring.events
    if monitoring.get_tool(_MONITORING_TOOL_ID) != __name__:
        monitoring.use_tool_id(_MONITORING_TOOL_ID, __name__)
    for event in (events.PY_RETURN, events.PY_UNWIND):
        monitoring.register_callback(_MONITORING_TOOL_ID, event, _run_script_exit_hooks)
    monitoring.set_local_events(_MONITORING_TOOL_ID, frame.f_code, events.PY_RETURN | events.PY_UNWIND)


def _run_script_exit_hooks(_code: CodeType, _offset: int, outcome: object) -> None:
    while _script_exit_hooks:
        _script_exit_hooks.pop()(outcome if isinstance(outcome, BaseException) else None)
