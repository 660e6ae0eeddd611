"""The last SMART data of each disk, which stands in for it while it sleeps."""

from ...models.checks.smart import DiskHealth
from ..database.key_value import StateMap

DISK_HEALTH = StateMap("disk-health/", dict[str, DiskHealth])
"""By check name, then by device."""
