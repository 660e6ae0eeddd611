"""What Pulse has registered or published in Prefect."""

from ..models.common.base import Model
from .database.key_value import StateKey


class IncidentCursor(Model):
    """The state of the incidents, as last emitted in Prefect events."""

    last_id: int
    open_ids: list[int] = []
    batch_count: int = 0


INCIDENT_CURSOR = StateKey("incident-event-cursor", IncidentCursor)
DEPLOYMENT_IDS = StateKey("deployment-ids", dict[str, list[str]])
"""The recent IDs of each deployment, by name. The last is the current one."""
