"""The MCP client, which offers the tools of `[mcp.NAME]` servers to the LLM."""
