"""The cached tool definitions of MCP servers."""

from ..models.mcp import McpToolListing
from .database.key_value import StateMap

TOOL_LISTINGS = StateMap("mcp/tools/", McpToolListing)
"""By `HOST/SERVER`, because a server may be installed on only some hosts."""
