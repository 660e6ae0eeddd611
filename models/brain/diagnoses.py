"""A stored diagnosis, and the signature under which it is reused."""

import re
from collections.abc import Collection
from datetime import datetime
from hashlib import sha256

from ..alerts.alert import Alert
from ..common.base import Model
from ..common.masking import Masked
from ..common.times import DAY

REUSE_TTL = 30 * DAY

# A standalone number. The digits in `sda1` or `web-2` are part of a name, and do not drift.
_QUANTITY = re.compile(r"(?<![\w.-])-?\d[\d,]*(?:\.\d+)?")


class Diagnosis(Model):
    check: str
    created_at: datetime
    text: Masked
    signature: str = ""
    """The signature of the diagnosed alerts and their evidence. Empty if the diagnosis can't be reused."""
    incident_id: int | None = None
    id: int = 0


def compute_batch_signature(alerts: Collection[Alert], evidence_fingerprint: str = "") -> str:
    """Return a hash that is equal when the same checks fail with the same causes, prompts and evidence.

    It covers the whole batch, since a diagnosis of db and web failing together does not apply to web alone.
    """
    if not alerts or not all(alert.cause for alert in alerts):
        return ""
    failures = {(alert.check, alert.part, alert.cause, _QUANTITY.sub("#", alert.prompt)) for alert in alerts}
    return sha256((repr(sorted(failures)) + evidence_fingerprint).encode()).hexdigest()
