"""An LLM outage: consecutive failed calls, and the backoff after each."""

from datetime import datetime, timedelta

from ..common.backoff import compute_backoff
from ..common.base import Model
from ..common.masking import Masked
from ..common.times import DAY, HOUR, MINUTE
from .errors import ModelCallError, ModelErrorReason

INITIAL_BACKOFF, MAX_BACKOFF = MINUTE, HOUR
MAX_RETRY_AFTER = DAY


class ModelOutage(Model):
    since: datetime
    initial_reason: ModelErrorReason
    last_error: Masked
    backoff: timedelta
    until: datetime
    fingerprint: str
    """The fingerprint of the `BrainSettings` that failed."""

    def is_backing_off(self, fingerprint: str, now: datetime) -> bool:
        return fingerprint == self.fingerprint and now < self.until


def apply_failure(
    outage: ModelOutage | None, failure: ModelCallError, fingerprint: str, now: datetime
) -> ModelOutage:
    if outage and outage.fingerprint != fingerprint:
        outage = None
    if outage is None:
        backoff = INITIAL_BACKOFF
    elif now < outage.until:
        backoff = outage.backoff  # concurrent calls count as one failure
    else:
        backoff = compute_backoff(1, outage.backoff, MAX_BACKOFF)
    until = now + max(backoff, min(failure.retry_after or backoff, MAX_RETRY_AFTER))
    return ModelOutage(
        since=outage.since if outage else now,
        initial_reason=outage.initial_reason if outage else failure.reason,
        last_error=str(failure),
        backoff=backoff,
        until=max(until, outage.until) if outage else until,
        fingerprint=fingerprint,
    )
