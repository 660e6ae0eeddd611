"""Collector errors."""

from datetime import timedelta

from ...models.common.base import PulseError
from ...models.common.masking import mask_secrets
from ...models.common.text import truncate_text

MAX_REASON_LENGTH = 500


class CollectorError(PulseError):
    """A permanent error, which is not retried, unless a subclass says otherwise."""

    def __init__(self, reason: str) -> None:
        super().__init__(truncate_text(" ".join(mask_secrets(reason).split()), MAX_REASON_LENGTH))


class TransientError(CollectorError):
    """An error that is retried, no sooner than `retry_after`."""

    def __init__(self, reason: str, retry_after: timedelta | None = None) -> None:
        super().__init__(reason)
        self.retry_after = retry_after


class CollectorTimeoutError(CollectorError):
    """The collector's `timeout` expired. It is not retried, which would delay the briefing again."""


class SignInExpiredError(CollectorError):
    """The service rejected the credentials. The message says how to renew them."""


class MissingDependencyError(CollectorError):
    """A program or library is not installed. This is not a failure; the message says what to install."""
