"""A batch of triaged alerts, and its part for one channel."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from hashlib import sha256

from .alerts.alert import Alert
from .evidence.candidates import RankedEvidence
from .incidents.incident import Incident
from .notifications.notification import MessageSection


@dataclass
class AlertBatch:
    host: str
    alerts: list[Alert] = field(default_factory=list[Alert])
    joins: list[tuple[Alert, Incident]] = field(default_factory=list[tuple[Alert, Incident]])
    """Each alert that joins an incident, with that lead incident."""
    evidence: RankedEvidence | None = None
    diagnosis: MessageSection | None = None
    """An existing diagnosis to include, as in an escalation."""

    @property
    def joined_alerts(self) -> list[Alert]:
        return [alert for alert, _ in self.joins]


@dataclass
class Delivery:
    """The part of a batch that goes to one thread of one channel."""

    alerts: list[Alert] = field(default_factory=list[Alert])
    members: list[Alert] = field(default_factory=list[Alert])
    lead_ids: set[int] = field(default_factory=set[int])
    raises_severity: bool = False

    @property
    def incident_ids(self) -> tuple[int, ...]:
        own_ids = (alert.incident_id for alert in (*self.alerts, *self.members))
        return tuple(sorted({*self.lead_ids, *filter(None, own_ids)}))


def compute_group_key(group: Sequence[Alert]) -> str:
    """Return a key that is unique to these alerts. A key counts as delivered once any channel has it."""
    # A member's alert is notified again if it still fails after its lead, which needs another key.
    keys = [f"{alert.key}/after/{alert.lead_id}" if alert.lead_id else alert.key for alert in group]
    digest = sha256("\n".join(sorted(keys)).encode()).hexdigest()[:16]
    return keys[0] if len(keys) == 1 else f"{keys[0]}+{digest}"
