"""Opens the transport to an MCP server: a child process on stdio, or Streamable HTTP."""

import asyncio
import os
import ssl
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import httpx2
from mcp import StdioServerParameters, stdio_client
from mcp.client.streamable_http import streamable_http_client

from ...models.common.base import PulseError
from ...models.common.masking import mask_secrets
from ...utils.commands import build_start_error

MAX_STDERR_BYTES, MAX_STDERR_LINES = 8192, 3


@dataclass
class StdioTransport:
    command: Sequence[str]
    environment: Mapping[str, str] = field(repr=False)
    """Added to the SDK's minimal environment, not to that of this process."""
    directory: Path
    _stderr_tail: bytes = field(default=b"", repr=False)

    @asynccontextmanager
    async def open_streams(self) -> AsyncGenerator[Any]:
        parameters = StdioServerParameters(
            command=os.path.expanduser(self.command[0]),  # noqa: PTH111 (a Path would drop the "./")
            args=list(self.command[1:]),
            env=dict(self.environment),
            cwd=self.directory if self.directory.is_dir() else None,
        )
        loop, (read_fd, write_fd) = asyncio.get_running_loop(), os.pipe()
        async with AsyncExitStack() as stack:
            stack.callback(os.close, read_fd)
            # This process keeps the write end open, so the reader never gets an end of file.
            stderr = stack.enter_context(os.fdopen(write_fd, "w"))
            os.set_blocking(read_fd, False)
            loop.add_reader(read_fd, self._read_stderr, read_fd)
            stack.callback(loop.remove_reader, read_fd)
            try:
                streams = await stack.enter_async_context(stdio_client(parameters, stderr))
            except OSError as error:
                raise build_start_error(self.command, error) from error
            yield streams

    def describe_failure(self) -> str:
        """Return the last lines that the server wrote to stderr, or "" if it wrote none."""
        text = self._stderr_tail.decode(errors="replace")
        if len(self._stderr_tail) == MAX_STDERR_BYTES:  # the first line may begin inside a secret
            text = text.partition("\n")[2]
        lines = [line.strip() for line in mask_secrets(text).splitlines() if line.strip()]
        return f"stderr: {' | '.join(lines[-MAX_STDERR_LINES:])[-500:]}" if lines else ""

    def _read_stderr(self, read_fd: int) -> None:
        with suppress(BlockingIOError):
            self._stderr_tail = (self._stderr_tail + os.read(read_fd, 65_536))[-MAX_STDERR_BYTES:]


@dataclass(repr=False)
class HttpTransport:
    url: str
    headers: Mapping[str, str]
    tls_context: ssl.SSLContext
    proxy: str | None
    _error_status: int | None = None

    @asynccontextmanager
    async def open_streams(self) -> AsyncGenerator[Any]:
        try:
            client = httpx2.AsyncClient(
                headers=dict(self.headers),
                verify=self.tls_context,
                proxy=self.proxy,
                trust_env=False,
                timeout=None,  # the session sets the deadlines
                event_hooks={"response": [self._record_status]},
            )
        except (ValueError, ImportError) as error:
            raise PulseError(f"invalid headers or proxy: {error}") from error
        async with client, streamable_http_client(self.url, http_client=client) as streams:
            yield streams

    def describe_failure(self) -> str:
        """Name the host and the last error status. The rest of the URL may be a secret."""
        status = f" responded with HTTP {self._error_status}" if self._error_status else ""
        return httpx2.URL(self.url).netloc.decode() + status

    async def _record_status(self, response: httpx2.Response) -> None:
        if response.request.method == "POST":
            self._error_status = None if response.is_success else response.status_code
