"""Advances the active runs. Any number of processes may do so: each transition is one transaction."""

import os
from collections.abc import Callable, Collection
from concurrent.futures import Future, wait
from datetime import datetime
from functools import partial
from typing import NamedTuple

from ...models.actions.formatting import format_output
from ...models.actions.runs import (
    APPROVAL_TTL,
    RESULT_MARGIN,
    ActionRun,
    Outcome,
    RunState,
    VerificationResult,
    verify_recovery,
)
from ...models.actions.settings import Action
from ...models.changes import Change, ChangeKind
from ...models.common.base import PulseError
from ...models.common.text import format_exception
from ...models.common.times import format_duration, get_utc_now
from ...models.config.settings import Config
from ...models.incidents.incident import Transition
from ...models.incidents.transitions import REPROBE_DELAY
from ...store import Db, actions, alerts, changes, incidents
from ...store.checks import states
from ...store.database import row_leases
from ...utils.commands import run_command
from ...utils.threads import run_in_thread
from ..runtime.context import Runtime
from .offers import build_offer
from .preflight import resolve_process
from .reports import add_run_event, record_outcome, record_verification

POLL_INTERVAL_S = 1.0
"""The maximum delay of an approval from another process."""
STOP_GRACE_S = 3.0

type _Transition = Callable[[Db], object]


class ActionRunner:
    """Not thread-safe. Without `probe_checks`, it starts no command and only settles overdue runs."""

    def __init__(
        self,
        runtime: Runtime,
        probe_checks: Callable[[Collection[str]], None] | None = None,
        on_exit: Callable[[], None] = lambda: None,
        run_key: str | None = None,
    ) -> None:
        """`on_exit` is called when a command ends. `run_key` restricts the runner to one run."""
        self._run_key = run_key
        self._runtime, self._probe_checks, self._on_exit = runtime, probe_checks, on_exit
        self._commands: dict[str, Future[ActionRun]] = {}
        """By run key. An entry is kept until its result is committed, so that a full disk loses none."""
        self._probed_at: dict[str, datetime] = {}

    def advance_runs(self, now: datetime | None = None) -> float:
        """Make each transition that is due, and return the seconds until the next call."""
        store, now = self._runtime.store, now or get_utc_now()
        self._record_results(now)
        with store.read_transaction() as db:
            runs = [run for run in actions.list_active(db) if self._run_key in (None, run.key)]
            due_keys = [run.key for run in runs if self._select_transition(db, run, now)]
        for key in due_keys:
            with store.write_transaction() as db:
                run = actions.get_run(db, key)
                transition = run and self._select_transition(db, run, now)
                claimed = transition and transition(db)
            # The commit precedes the spawn, so a crash in between gives `unknown` and never a second run.
            if isinstance(claimed, _Claim):
                self._commands[key] = run_in_thread(partial(self._execute_command, *claimed))
                self._commands[key].add_done_callback(lambda _: self._on_exit())
        self._request_probes(runs, now)
        return POLL_INTERVAL_S

    def stop(self) -> None:
        """Record the commands that do not end within `STOP_GRACE_S` as unknown. The caller kills them."""
        wait(self._commands.values(), STOP_GRACE_S)
        now = get_utc_now()
        self._record_results(now)
        for key in self._commands:
            with self._runtime.store.write_transaction() as db:
                if (run := actions.get_run(db, key)) and run.state is RunState.RUNNING:
                    unknown_run = run.with_unknown_outcome("Pulse was stopped during the run", now)
                    record_outcome(db, self._runtime.config, unknown_run, now)
        self._commands.clear()

    def _select_transition(self, db: Db, run: ActionRun, now: datetime) -> _Transition | None:
        config = self._runtime.config
        match run.state:
            case RunState.QUEUED:
                return self._select_start(db, config, run, now)
            case RunState.RUNNING if cause := self._get_loss_cause(run, now):
                return lambda db: record_outcome(db, config, run.with_unknown_outcome(cause, now), now)
            case RunState.VERIFYING if verification := _get_verification(db, run, now):
                return lambda db: record_verification(db, config, run, verification, now)
            case _:
                return None

    def _select_start(self, db: Db, config: Config, run: ActionRun, now: datetime) -> _Transition | None:
        incident = incidents.get_incident(db, run.incident_id)
        if not incident or not incident.is_open:
            reason = "The incident ended before the command started."
        elif abs(now - run.approved_at) > APPROVAL_TTL:
            reason = (
                f"The approval expired: the command did not start within {format_duration(APPROVAL_TTL)}."
            )
        elif not (self._probe_checks and self._runtime.host in (None, run.host)):
            return None
        elif (offer := build_offer(config, run.action, incident, run.attempt)) and (
            offer.fingerprint == run.fingerprint
        ):
            return partial(_claim_run, run, offer.action, now)
        else:
            reason = "The action in the active configuration differs from the one that was approved."
        return lambda db: record_outcome(db, config, run.with_outcome(Outcome.NOT_RUN, reason, now), now)

    def _get_loss_cause(self, run: ActionRun, now: datetime) -> str:
        """Return why no process will store the result of a running command, or ""."""
        if run.key in self._commands:
            return ""
        if row_leases.is_owner_dead(run.owner):
            return "The Pulse process that started it ended without storing a result"
        is_overdue = now > (run.started_at or now) + run.timeout + RESULT_MARGIN
        return "No result was stored within its timeout" if is_overdue else ""

    def _execute_command(self, run: ActionRun, action: Action) -> ActionRun:
        try:
            directory, environment = resolve_process(action, self._runtime.home)
            result = run_command(
                action.command,
                directory,
                action.timeout.total_seconds(),
                environment=environment,
                inherit_environment=False,
                keep_children=True,
                use_watchdog=True,
            )
            output = format_output(result.stdout, result.stderr)
            return run.with_exit_code(result.exit_code, output, get_utc_now())
        except PulseError as error:
            return run.with_outcome(Outcome.NOT_RUN, f"{error}.", get_utc_now())
        except Exception as error:
            return run.with_unknown_outcome(f"Pulse raised {format_exception(error)}", get_utc_now())

    def _record_results(self, now: datetime) -> None:
        for key in [key for key, future in self._commands.items() if future.done()]:
            run = self._commands[key].result()
            with self._runtime.store.write_transaction() as db:
                if (stored := actions.get_run(db, key)) and stored.state is RunState.RUNNING:
                    record_outcome(db, self._runtime.config, run, now)
                else:
                    text = (
                        f"The result of {run.action} arrived after it was reported as unknown. {run.detail}"
                    )
                    add_run_event(db, "action.late_result", run, text, now, output=run.output)
            del self._commands[key]
            # A failed command may have had an effect. A runner for one run would exit before the probe ends.
            if (
                self._probe_checks
                and not self._run_key
                and run.outcome in (Outcome.FAILED, Outcome.TIMED_OUT)
            ):
                self._probe_checks([run.check])

    def _request_probes(self, runs: list[ActionRun], now: datetime) -> None:
        """Probe the check of each run under verification every `REPROBE_DELAY`, whatever its interval."""
        verifying = {run.key: run for run in runs if run.state is RunState.VERIFYING}
        self._probed_at = {
            key: time
            for key, time in self._probed_at.items()
            if key in verifying and abs(now - time) < REPROBE_DELAY
        }
        if self._probe_checks and (due_keys := verifying.keys() - self._probed_at.keys()):
            self._probe_checks({verifying[key].check for key in due_keys})
            self._probed_at |= dict.fromkeys(due_keys, now)


class _Claim(NamedTuple):
    run: ActionRun
    action: Action


def _claim_run(run: ActionRun, action: Action, now: datetime, db: Db) -> _Claim:
    owner = row_leases.get_owner_id(os.getpid())
    run = run.model_copy(update={"state": RunState.RUNNING, "owner": owner, "started_at": now})
    actions.save_run(db, run)
    add_run_event(db, "action.started", run, f"{run.action} was started: {run.command}", now)
    summary = f"The action {run.action} was started, approved by {run.approved_by}"
    change = Change(
        time=now, kind=ChangeKind.ACTION, summary=summary, detail=run.command, checks=(run.check,)
    )
    changes.add_change(db, change)
    return _Claim(run, action)


def _get_verification(db: Db, run: ActionRun, now: datetime) -> VerificationResult | None:
    if run.verification:
        return run.verification
    incident = incidents.get_incident(db, run.incident_id)
    verification = verify_recovery(run, incident, states.get_states(db, [run.check]).get(run.check), now)
    # Triage adds the result to the recovery notification, unless it holds or drops that.
    awaits_triage = verification and any(
        alert.transition is Transition.RECOVERED and alert.check == run.check and not alert.hold_reason
        for alert in alerts.list_pending(db)
    )
    is_overdue = now > (run.ended_at or now) + run.recovery_timeout + 2 * RESULT_MARGIN
    return None if awaits_triage and not is_overdue else verification
