"""Starts the scoring process when there is work, restarts it after crashes, and escalates its scores."""

import os
import time
from collections.abc import Callable

from ...models.common.backoff import compute_backoff
from ...models.common.times import get_utc_now
from ...models.deployment_names import SCORING
from ...store import alerts, events, pause_state
from ...store.relevance import labels
from ...store.relevance.state import SCORING_ERROR
from ...store.signals import queue
from ...utils.child_process import ChildProcess
from ...utils.process_supervisor import ProcessSupervisor
from ..runtime.context import Runtime
from ..runtime.periodic_worker import PeriodicWorker
from .escalation import escalate_signals
from .scoring import PROGRESS_LINE, ScoringConfig

MAIN_MODULE = "prefect_pulse.deployments.services.relevance_main"
LINGER_S = 30.0
POLL_INTERVAL_S = 2.0
"""Detects writes by other processes, such as `pulse feedback`. This process's writes need no poll."""
HANG_TIMEOUT_S = 300
INITIAL_BACKOFF_S, MAX_BACKOFF_S = 1.0, 300.0
CRASHES_BEFORE_PRIORS = 3
PRIORS_ONLY_DURATION_S = 900


def has_work(runtime: Runtime) -> bool:
    modules = runtime.resolved.modules
    with runtime.store.read_transaction() as db:
        return queue.has_waiting(db, modules) or bool(labels.list_stale_modules(db, modules))


def is_paused(runtime: Runtime) -> bool:
    with runtime.store.read_transaction() as db:
        return pause_state.is_paused(db, SCORING)


class ScoringService:
    """Works without Prefect. Calls `on_active` after each iteration in which the process is running.

    Scoring has its own process, so that torch's memory is freed when it exits.
    """

    def __init__(
        self, runtime: Runtime, on_active: Callable[[], None] = lambda: None, linger_s: float = LINGER_S
    ) -> None:
        self.runtime, self._on_active, self._linger_s = runtime, on_active, linger_s
        self.last_crash = ""
        self._supervisor = ProcessSupervisor(
            self._spawn_process, lambda count: compute_backoff(count, INITIAL_BACKOFF_S, MAX_BACKOFF_S)
        )
        self._sent_config: ScoringConfig | None = None
        self._priors_until = 0.0
        topics = [queue.TOPIC, labels.TOPIC, pause_state.TOPIC]
        self._loop = PeriodicWorker(SCORING, self._run_iteration, runtime.store, topics)

    @property
    def is_scoring(self) -> bool:
        return self._supervisor.process is not None

    @property
    def crash_count(self) -> int:
        """The number of crashes since the queue was last empty."""
        return self._supervisor.failure_count

    def start(self) -> None:
        with self.runtime.store.write_transaction() as db:
            SCORING_ERROR.delete(db)
        self._loop.start()
        self.runtime.running_services.append(self)

    def stop(self) -> None:
        if self in self.runtime.running_services:
            self.runtime.running_services.remove(self)
        self._loop.stop()
        self._kill_process()

    def _run_iteration(self) -> float:
        if not self.runtime.resolved.modules:
            self._kill_process()
            return POLL_INTERVAL_S
        if (process := self._supervisor.process) and (exit_code := process.exit_code) is not None:
            if exit_code:
                self._record_crash(process.exit_description)
            self._kill_process()
        if is_paused(self.runtime):
            self._kill_process()
        elif has_work(self.runtime):
            self._dispatch_work()
        else:
            self._record_idle()
        due_s = escalate_signals(self.runtime)
        if self.is_scoring:
            self._on_active()
        backoff_s = self._supervisor.restart_at - time.monotonic()
        return min(due_s, POLL_INTERVAL_S, backoff_s if backoff_s > 0 else POLL_INTERVAL_S)

    def _dispatch_work(self) -> None:
        if self._supervisor.is_unresponsive(HANG_TIMEOUT_S):
            self._record_crash("hung")
        try:
            if self._supervisor.is_start_due:
                self._supervisor.start()
        except OSError as error:
            self._record_crash(f"failed to start: {error}")
        if process := self._supervisor.process:
            config = ScoringConfig(
                home=self.runtime.home.path,
                database_url=self.runtime.database_url,
                modules=self.runtime.resolved.modules,
                zone=self.runtime.config.timezone,
                linger_s=self._linger_s,
                use_labels=time.monotonic() >= self._priors_until,
            )
            # Any line announces work. An empty one means that the config is unchanged.
            process.send_line("" if config == self._sent_config else config.model_dump_json())
            self._sent_config = config

    def _spawn_process(self) -> ChildProcess:
        self._sent_config = None
        env = os.environ | {"OMP_NUM_THREADS": "1"}  # leaves a core for the checks
        return ChildProcess(MAIN_MODULE, env=env, on_line=self._handle_line, on_exit=self._loop.trigger_now)

    def _handle_line(self, line: str) -> bool:
        if line == PROGRESS_LINE:
            self._supervisor.record_response()
            self._loop.trigger_now()
        return line == PROGRESS_LINE

    def _record_idle(self) -> None:
        self._supervisor.record_response()
        self._supervisor.failure_count = 0
        if self._priors_until and time.monotonic() >= self._priors_until:
            self._priors_until = 0
            with self.runtime.store.write_transaction() as db:
                SCORING_ERROR.delete(db)

    def _record_crash(self, description: str) -> None:
        self.last_crash, now = f"The scoring process {description.rstrip('.')}.", get_utc_now()
        self._supervisor.record_failure()
        with self.runtime.store.write_transaction() as db:
            events.add_event(db, "scoring.crashed", SCORING, f"{self.last_crash} No signal is lost.", now)
            if self.crash_count >= CRASHES_BEFORE_PRIORS:
                # The likely cause is a broken torch or too little memory for it, and priors need no torch.
                self._priors_until = time.monotonic() + PRIORS_ONLY_DURATION_S
                text = (
                    f"Scoring failed {self.crash_count} times in a row. {self.last_crash} No signal is lost; "
                    f"for {PRIORS_ONLY_DURATION_S // 60} minutes, only the priors are used."
                )
                SCORING_ERROR.put(db, text)
                alerts.add_internal_alert(db, f"scoring/{now:%F}", text, now)

    def _kill_process(self) -> None:
        self._supervisor.stop(timeout_s=0)  # each of its steps is a transaction, so it needs no grace period
