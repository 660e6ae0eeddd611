"""The result of one probe of a check."""

from enum import StrEnum
from itertools import islice
from typing import Annotated, Any, Literal, cast

from pydantic import AfterValidator, BeforeValidator, Field

from ..common.base import Model, normalize_case
from ..common.masking import Masked, MaskedData, mask_prefix
from ..common.text import truncate_text
from .instances import Instance

MAX_MESSAGE_LENGTH = 8000
MAX_NUMERIC_FIELDS = 200
MAX_MAGNITUDE = 1e300
"""A larger number is not stored, since sums of such numbers overflow."""


class Status(StrEnum):
    """Ordered from best to worst. `unknown` means that the check could not determine the status."""

    OK = "ok"
    WARN = "warn"
    UNKNOWN = "unknown"
    ERROR = "error"
    CRITICAL = "critical"

    @property
    def rank(self) -> int:
        return _RANKS[self]

    @property
    def is_failing(self) -> bool:
        """Whether the status causes an alert. Warnings appear only in the digest."""
        return self.rank > Status.WARN.rank


_RANKS = {status: rank for rank, status in enumerate(Status)}

Severity = Annotated[Literal[Status.WARN, Status.ERROR, Status.CRITICAL], BeforeValidator(normalize_case)]


def get_worst_status(*statuses: Status) -> Status:
    return max(statuses, key=lambda status: status.rank, default=Status.OK)


def _mask_and_truncate(text: str) -> str:
    # The slice only saves time. It is long enough that a secret it splits is removed by the truncation.
    return truncate_text(mask_prefix(text, MAX_MESSAGE_LENGTH), MAX_MESSAGE_LENGTH)


class Reading(Model):
    status: Status
    message: Annotated[str, AfterValidator(_mask_and_truncate)]
    """The actual and the expected state. Tables show only the first line."""
    data: MaskedData = {}
    """Fields for conditions and prompt templates."""
    metrics: dict[str, float] = {}
    """The values that are charted first, and on which anomaly detection runs."""
    cause: Masked = ""
    """The failure's identity without variable numbers, such as `status 502`. Keys reused diagnoses."""
    parts: tuple[Masked, ...] = ()
    """The failing mounts, containers or units. An additional one escalates the incident."""
    opens_incident: Annotated[bool, Field(exclude=True)] = False
    """Set by a check that raises its own alerts, if this failure also counts towards an incident."""
    instances: Annotated[dict[str, Instance], Field(exclude=True)] = {}
    """The running processes, units or containers, by label, from which restarts are detected. Not stored."""

    @property
    def headline(self) -> str:
        return self.message.strip().partition("\n")[0]

    def get_limit(self, metric: str) -> float | None:
        """Return the value at which `metric` is exhausted, from the field `limits` of `data`."""
        match self.data.get("limits"):
            case dict():
                limit = cast(dict[str, object], self.data["limits"]).get(metric)
                return limit if isinstance(limit, int | float) else None
            case _:
                return None

    @property
    def numeric_fields(self) -> dict[str, float]:
        """The values that are stored in the history: `metrics`, then the other numbers in `data`."""
        fields: dict[str, Any] = self.metrics | self.data | self.metrics
        numbers = (
            item for item in fields.items() if type(item[1]) in (int, float) and abs(item[1]) < MAX_MAGNITUDE
        )
        return dict(islice(numbers, MAX_NUMERIC_FIELDS))
