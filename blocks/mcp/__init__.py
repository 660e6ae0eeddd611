"""Adapters for the MCP SDK, which takes about 30 MB. Import them lazily."""

import logging

# The SDK logs raw protocol messages, which are not masked. The adapters report errors themselves.
logging.getLogger("mcp").addHandler(logging.NullHandler())
logging.getLogger("mcp").propagate = False
