"""The `prefect.collections` entry point. Importing it registers Pulse's Blocks with Prefect."""

import os

from . import OWN_SERVER_VARIABLE, list_block_classes

# `pulse up` registers them through the API, so its own server need not keep them in memory.
if OWN_SERVER_VARIABLE not in os.environ:
    # `prefect block register --module` looks for them among the module's attributes.
    globals().update({block_class.__name__: block_class for block_class in list_block_classes()})
