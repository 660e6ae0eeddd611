"""The tools that read Pulse's own data, for chat's LLM and for MCP clients. `catalogue.py` lists them."""
