"""A collector's items for one day (its window), and the records of its runs."""

from datetime import date, datetime
from enum import StrEnum
from uuid import uuid4

from pydantic import Field

from ..common.base import Model
from ..common.masking import Masked
from ..common.text import format_count
from .items import BriefingItem


class CollectionResult(StrEnum):
    OK = "ok"
    STUB = "stub"
    """A dependency is not installed. This is not a failure."""
    FAILED = "failed"
    SKIPPED = "skipped"
    """The circuit breaker is open, or the collector's host did not respond."""


class CollectionOutcome(Model):
    collector: str
    day: date
    result: CollectionResult
    cause: Masked = ""
    """Why there are no items, if `result` is not `OK`."""
    private: bool = False

    def format_cause(self, *, redact_private: bool) -> str:
        """Return `cause`. An error can quote an item, so a private collector's error is private too."""
        is_error = self.result in (CollectionResult.FAILED, CollectionResult.STUB)
        is_redacted = redact_private and self.private and is_error
        return "private collector; see `pulse status` for the cause" if is_redacted else self.cause


class CollectorWindow(CollectionOutcome):
    collected_at: datetime
    items: tuple[BriefingItem, ...] = ()
    warnings: tuple[str, ...] = ()
    settings_hash: str = ""
    """A hash of the collector's settings. Changing them invalidates the window."""
    note: str = ""
    """The path of the copy in the vault, or empty if it could not be written."""


class CollectionRecord(CollectionOutcome):
    """One run of a collector, including its retries. Reusing the day's window is not a run."""

    started_at: datetime
    seconds: float = 0
    attempts: int = 0
    found: int = 0
    """The item count."""
    digest: str = ""
    """A hash of the items."""
    id: int = 0

    def format_summary(self, *, redact_private: bool) -> str:
        attempts_text = f" after {self.attempts} attempts" if self.attempts > 1 else ""
        if self.result is CollectionResult.OK:
            return f"Collected {format_count(self.found, 'item')} in {self.seconds:.1f} s{attempts_text}"
        prefix = f"Failed{attempts_text}" if self.result is CollectionResult.FAILED else "Not collected"
        return f"{prefix}: {self.format_cause(redact_private=redact_private).rstrip('.')}"


class RemoteCollectionRequest(Model):
    id: str = Field(default_factory=lambda: uuid4().hex)
    day: date
    force: bool
    scheduled: bool
    result: tuple[str, str] | None = None
    """The state name and message, once the host has run the collector."""
