"""One approved attempt of an action, and the rules for its result."""

from datetime import datetime, timedelta
from enum import StrEnum

from ..common.base import Model
from ..common.masking import Masked
from ..common.times import MINUTE, SECOND, format_duration
from ..incidents.incident import CheckState, Incident

APPROVAL_TTL = 5 * MINUTE
"""An approval whose command has not started within this time expires."""
RESULT_MARGIN = MINUTE
"""How long after its timeout a command without a stored result counts as lost."""
CONFIRMATION_MARGIN = MINUTE
"""How long after `recovery_timeout` a passing check may take to confirm its recovery."""
MAX_READING_AGE = 30 * SECOND
"""A reading from longer before the end of `recovery_timeout` does not decide the verification result."""


class RunState(StrEnum):
    QUEUED = "queued"
    RUNNING = "running"
    """Committed before the process is spawned. No transition leads back to `QUEUED`."""
    VERIFYING = "verifying"
    FINISHED = "finished"


class Outcome(StrEnum):
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    TIMED_OUT = "timed_out"
    UNKNOWN = "unknown"
    """The command may have run in part, in full or not at all."""
    NOT_RUN = "not_run"


class VerificationResult(StrEnum):
    """The state of the check after a successful command."""

    FIXED = "fixed"
    PASSING = "passing"
    """The check passes, but its incident is still open, as when it was flapping."""
    ALREADY_PASSING = "already_passing"
    """The recovery began before the command started."""
    NOT_FIXED = "not_fixed"
    UNVERIFIED = "unverified"


class ActionRun(Model):
    action: str
    incident_id: int
    attempt: int
    check: str
    host: str
    command: Masked
    fingerprint: str
    timeout: timedelta
    recovery_timeout: timedelta
    approved_by: Masked
    approved_at: datetime

    state: RunState = RunState.QUEUED
    owner: str = ""
    """The process that started the command."""
    started_at: datetime | None = None
    ended_at: datetime | None = None
    outcome: Outcome | None = None
    detail: Masked = ""
    """The reason for `outcome`, as a sentence."""
    exit_code: int | None = None
    output: Masked = ""
    verification: VerificationResult | None = None
    is_reported: bool = False
    """Whether the incident's recovery notification includes the result."""

    @property
    def key(self) -> str:
        return f"{self.incident_id}/{self.attempt}/{self.action}"

    @property
    def headline(self) -> str:
        check = self.check
        phrases: dict[StrEnum, str] = {
            RunState.QUEUED: "is about to run",
            RunState.RUNNING: "is running",
            Outcome.SUCCEEDED: f"ran, and {check} is being probed",
            Outcome.FAILED: "failed",
            Outcome.TIMED_OUT: "timed out",
            Outcome.UNKNOWN: "has an unknown outcome",
            Outcome.NOT_RUN: "was not run",
            VerificationResult.FIXED: f"fixed {check}",
            VerificationResult.PASSING: f"ran, and {check} passes, but its recovery is not confirmed yet",
            VerificationResult.ALREADY_PASSING: f"ran, but {check} had already begun to recover",
            VerificationResult.NOT_FIXED: f"did not fix {check}",
            VerificationResult.UNVERIFIED: f"ran, but its effect on {check} was not observed",
        }
        return f"{self.action} {phrases[self.verification or self.outcome or self.state]}"

    @property
    def explanation(self) -> str:
        return f"Approved by {self.approved_by}. {self.detail}".strip()

    def with_outcome(self, outcome: Outcome, detail: str, now: datetime, **fields: object) -> ActionRun:
        state = RunState.VERIFYING if outcome is Outcome.SUCCEEDED else RunState.FINISHED
        changes = {"state": state, "outcome": outcome, "detail": detail, "ended_at": now, **fields}
        return ActionRun.model_validate(dict(self) | changes)

    def with_exit_code(self, exit_code: int | None, output: str, now: datetime) -> ActionRun:
        """Return the run after its command ended. `exit_code` is None after a timeout."""
        if exit_code is None:
            outcome = Outcome.TIMED_OUT
            detail = f"It was killed after {format_duration(self.timeout)}, and may have had partial effects."
        else:
            outcome = Outcome.FAILED if exit_code else Outcome.SUCCEEDED
            cause = f"exit code {exit_code}" if exit_code >= 0 else f"signal {-exit_code}"
            detail = f"It ended with {cause} after {format_duration(now - (self.started_at or now))}."
        return self.with_outcome(outcome, detail, now, exit_code=exit_code, output=output)

    def with_unknown_outcome(self, cause: str, now: datetime) -> ActionRun:
        detail = (
            f"{cause}, so the command may have run in full, in part or not at all, and may still be running. "
            "Pulse does not repeat it."
        )
        return self.with_outcome(Outcome.UNKNOWN, detail, now)


def verify_recovery(
    run: ActionRun, incident: Incident | None, state: CheckState | None, now: datetime
) -> VerificationResult | None:
    """Return the verification result of a run whose command succeeded, or None while it is too early."""
    ended_at = run.ended_at or now
    is_passing = bool(state and not state.reading.status.is_failing)
    deadline = ended_at + run.recovery_timeout
    if is_passing and incident and incident.closed_at:  # the time of the first passing probe
        if incident.closed_at < (run.started_at or ended_at):
            return VerificationResult.ALREADY_PASSING
        return (
            VerificationResult.FIXED
            if incident.closed_at <= deadline + CONFIRMATION_MARGIN
            else VerificationResult.UNVERIFIED
        )
    has_new_reading = bool(state and state.checked_at >= max(ended_at, deadline - MAX_READING_AGE))
    if has_new_reading and not is_passing:
        return VerificationResult.NOT_FIXED if now >= deadline else None
    if now < deadline + CONFIRMATION_MARGIN:
        return None
    return VerificationResult.PASSING if has_new_reading else VerificationResult.UNVERIFIED
