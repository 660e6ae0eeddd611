"""An incident, and the state of the check that it belongs to."""

from collections.abc import Collection
from datetime import datetime, timedelta
from enum import StrEnum
from typing import Self

from ..checks.readings import Reading, Status
from ..common.base import Model
from ..common.masking import Masked
from ..common.times import Duration


class PendingTransition(StrEnum):
    """The state change that a check's latest readings indicate, before it is confirmed."""

    NONE = ""
    FAILURE = "failure"
    RECOVERY = "recovery"


STALE_MARGIN = timedelta(minutes=1)
"""Allows for a slow probe, and for the delay with which healthy readings are stored."""
CONFIRMATION_COUNT = 3
"""The first probe and two re-probes."""


class ConfirmationState(Model):
    """The streak of consecutive readings that precedes a transition."""

    pending_transition: PendingTransition = PendingTransition.NONE
    streak: int = 0
    started_at: datetime | None = None
    recent_results: str = ""
    """The latest results, oldest first: `x` for a failure and `.` otherwise."""
    required_count: int = CONFIRMATION_COUNT
    """The check's `confirmations`."""

    @property
    def unconfirmed(self) -> PendingTransition:
        """The pending transition, if it still needs a re-probe."""
        return self.pending_transition if self.streak < self.required_count else PendingTransition.NONE

    @property
    def is_just_confirmed(self) -> bool:
        return self.streak == self.required_count


class CheckState(Model):
    name: str
    type: str
    every: Duration
    reading: Reading
    checked_at: datetime
    since: datetime
    """When the status last changed."""
    confirmation: ConfirmationState = ConfirmationState()

    def is_stale(self, now: datetime) -> bool:
        """Return whether two probes in a row are missing, so that the reading is no longer current."""
        return now - self.checked_at > 2 * self.every + STALE_MARGIN

    def with_confirmation(self, confirmation: ConfirmationState | None) -> Self:
        return self.model_copy(update={"confirmation": confirmation or ConfirmationState()})


class Incident(Model):
    check: str
    severity: Status
    """The highest severity so far."""
    message: Masked
    cause: Masked
    opened_at: datetime
    notified_at: datetime
    notified_conditions: dict[str, datetime | None] = {}
    """The severities and parts already notified, each with the time it cleared, or None if still present."""

    id: int = 0
    closed_at: datetime | None = None
    transitions: int = 0
    reminders: int = 0
    flapping: bool = False
    recovery_delay_s: float = 0
    """How long the check must pass before the incident resolves. It grows each time the incident reopens."""
    acked_at: datetime | None = None
    note: Masked = ""
    snoozed_until: datetime | None = None
    lead_id: int | None = None
    """The incident of a related check that this one is a member of. The lead notifies for all members."""

    @property
    def is_open(self) -> bool:
        return self.closed_at is None

    @property
    def recovery_delay(self) -> timedelta:
        return timedelta(seconds=self.recovery_delay_s)


def select_leads(incidents: Collection[Incident]) -> list[Incident]:
    """Return `incidents` without those whose lead is among them."""
    ids = {incident.id for incident in incidents}
    return [incident for incident in incidents if incident.lead_id not in ids]


class Transition(StrEnum):
    OPENED = "opened"
    WORSENED = "worse"
    UNCHECKABLE = "blind"
    """The check of an open incident now reports the status `unknown`."""
    REOPENED = "reopened"
    FLAPPING = "flapping"
    REMINDER = "reminder"
    RECOVERED = "recovered"
    NEW_PATTERN = "new"
    RETURNED = "returned"
    SURGE = "surge"
    LEVEL_RAISED = "level_raised"
    NEW_TARGET = "new_target"
    """A known log pattern names another host, service, device, route or job."""
    DEFERRED = "deferred"
    """A list of the log alerts that the rate limit deferred."""
    CONDITION = "condition"
    INTERNAL = "trouble"
    RELEVANT = "relevant"
    """A module's decision. The alert's `check` is the module, and its `part` the decision's id."""
