"""One Prefect Block for each external service. Vendor SDKs are imported here, on first use."""

lazy from prefect.blocks.core import Block

lazy from .brain import Brain
lazy from .channels import CHANNEL_TYPES, load_channel_class
lazy from .collectors import COLLECTOR_TYPES, get_collector_class

OWN_SERVER_VARIABLE = "PULSE_OWN_SERVER"
"""The environment variable that marks the process of Pulse's own Prefect server."""


def list_block_classes() -> list[type[Block]]:
    """Return every Block class. Importing a class also lets Prefect load saved Blocks of its type."""
    return [Brain, *map(load_channel_class, CHANNEL_TYPES), *map(get_collector_class, COLLECTOR_TYPES)]
