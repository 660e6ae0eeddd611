"""`pulse mcp`."""

import asyncio
import signal
import sys
from contextlib import redirect_stdout

from ..deployments.catalogue import build_deployments
from ..tasks.mcp_server.provider import PulseToolProvider
from .common import open_runtime
from .config_follower import ConfigFollower
lazy from ..blocks.mcp.server import McpServer


def mcp() -> None:
    """Serve Pulse's data to an MCP client on stdio. It is read-only unless [mcp_server] allows more.

    To add it to Claude Code: claude mcp add pulse -- pulse mcp
    """
    # The user's Python file may print while it loads, and stdout is reserved for the protocol.
    with redirect_stdout(sys.stderr):
        runtime = open_runtime()
        provider = PulseToolProvider(
            ConfigFollower(runtime).refresh_runtime, lambda: list(build_deployments(runtime.resolved))
        )
        provider.list_tools()  # fails early if the configuration is invalid
    if sys.stdin.isatty():
        print("Serving MCP on stdio. An MCP client should start this command; Ctrl-D exits.", file=sys.stderr)
    # The thread that reads stdin cannot be cancelled, so `KeyboardInterrupt` would wait for the next line.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    # Buffered output would be flushed at exit, after the SDK has restored stdout.
    if sys.__stdout__:
        sys.__stdout__.reconfigure(write_through=True, line_buffering=True)
    asyncio.run(McpServer(provider).serve_stdio())
