"""An alert: an event that requires a notification. It is stored before any external call."""

from datetime import datetime

from ..checks.readings import Status
from ..common.base import Model
from ..common.masking import Masked
from ..deployment_names import PULSE
from ..incidents.incident import Transition

SELF_CHECK_NAME = PULSE
"""The `Alert.check` of internal alerts, such as those about the LLM, a channel or the configuration."""

LOG_PATTERN_TRANSITIONS = (
    Transition.NEW_PATTERN,
    Transition.RETURNED,
    Transition.SURGE,
    Transition.LEVEL_RAISED,
    Transition.NEW_TARGET,
)


class Alert(Model):
    key: str
    """The deduplication key: identifies the incident and its transition."""
    check: str
    transition: Transition
    severity: Status
    summary: Masked
    """A short description, without the check's name."""
    quote: Masked = ""
    """Evidence that is shown verbatim, such as a log record."""
    raised_at: datetime
    incident_id: int | None = None
    part: str = ""
    """The affected part of the check, such as a log pattern. It is passed to the check's inspection tool."""
    cause: Masked = ""
    needs_diagnosis: bool = False
    prompt: Masked = ""
    """The rendered prompts of the conditional tasks that matched."""
    channel: str | None = None
    """Overrides routing."""
    headline: Masked = ""
    """What went wrong, in one line for a title. Default: the first line of `summary`."""
    record_count: int = 0
    """The number of log records that it reports."""
    lead_id: int | None = None
    """The incident of a related check that this alert joined."""

    id: int = 0
    """Assigned by the database."""
    hold_reason: str = ""
    """Why the alert is suppressed or deferred, or was dropped."""

    @property
    def is_module_decision(self) -> bool:
        """Whether this is a relevance module's decision rather than a failure."""
        return self.transition is Transition.RELEVANT

    @property
    def starts_failure(self) -> bool:
        """Whether the user last knew this check to be well."""
        return self.transition in (Transition.OPENED, Transition.REOPENED)

    @property
    def is_log_error(self) -> bool:
        return self.transition in LOG_PATTERN_TRANSITIONS or self.transition is Transition.DEFERRED

    @property
    def needs_evidence(self) -> bool:
        """Whether it reports a new problem whose cause is unknown."""
        is_failure = self.starts_failure or self.transition is Transition.WORSENED
        return (
            is_failure and self.severity is not Status.UNKNOWN
        ) or self.transition in LOG_PATTERN_TRANSITIONS
