"""The tools that Pulse offers to MCP clients. `blocks/mcp/server.py` implements the protocol."""
