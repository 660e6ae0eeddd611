"""What checks have discovered, so that they notice its disappearance even after a restart."""

from ...models.checks.series_inventory import SeriesInventory
from ..database.key_value import StateMap

REGISTERED_DOMAINS = StateMap("registered-domain/", str)
"""The registered name, by the `domain` of a check."""
SERIES_INVENTORIES = StateMap("series-inventory/", SeriesInventory)
"""By check name."""
