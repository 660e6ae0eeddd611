"""A queued request for an LLM diagnosis, and its outcome."""

from datetime import datetime, timedelta

from ..common.base import Model
from ..common.masking import Masked
from ..common.times import format_duration
from .errors import ModelCallError, ModelErrorReason

DIAGNOSIS_TIMEOUT = timedelta(seconds=20)
"""The maximum time that an alert waits for its diagnosis."""
MAX_REQUEST_AGE = timedelta(hours=1)
"""After this, the evidence is stale and the alert has already been sent without a diagnosis."""
MAX_ATTEMPTS = 3
"""A request stays unfinished only if its process dies, and the request itself may be the cause."""


class DiagnosisRequest(Model):
    created_at: datetime
    alert_ids: tuple[int, ...]
    """The alerts to diagnose, the likely root cause first."""

    id: int = 0
    attempts: int = 0
    finished_at: datetime | None = None
    outcome: str = ""
    """`answered`, `reused`, or a `ModelErrorReason`."""
    answer: Masked = ""

    def get_expiry_error(self, now: datetime) -> ModelCallError | None:
        """Return an error if the request has had too many attempts or is too old."""
        if self.attempts >= MAX_ATTEMPTS:
            return ModelCallError(ModelErrorReason.TOO_MANY_ATTEMPTS, f"{self.attempts} attempts crashed")
        if (age := now - self.created_at) > MAX_REQUEST_AGE:
            return ModelCallError(ModelErrorReason.TOO_OLD, f"the alert is {format_duration(age)} old")
        return None
