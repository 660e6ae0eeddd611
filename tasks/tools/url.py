"""A tool that fetches a fixed URL with GET. The LLM can neither see nor alter the URL."""

import httpx
from pydantic import Field

from ...models.common.base import PulseError
from ...models.common.home import Home
from ...utils.http import fetch_url
from ..checks.http_requests import REQUEST_ERRORS, HttpEndpoint, Url
from ..checks.network import build_connection_failure
from .base import MAX_OUTPUT_BYTES, UserTool
from .tool import Tool, build_input_schema


class UrlTool(HttpEndpoint, UserTool):
    url: Url = Field(repr=False)
    """The URL to fetch with GET. It is never sent to the LLM."""

    def to_tool(self, name: str, home: Home) -> Tool:
        description, schema = self.get_description(name), build_input_schema({})
        return Tool(name, description, schema, lambda: self._fetch_url(home), self.hard_timeout)

    def _fetch_url(self, home: Home) -> str:
        client = self.create_client(home)
        headers = {name: value.get_secret_value().strip() for name, value in self.headers.items()}
        host, timeout_s = httpx.URL(self.url).netloc.decode(), self.timeout.total_seconds()
        try:
            response = fetch_url(
                client, self.url, timeout_s, MAX_OUTPUT_BYTES, headers=headers, follow_redirects=True
            )
        except REQUEST_ERRORS as error:
            raise PulseError(build_connection_failure(host, error, self.timeout).text) from error
        text = response.text.strip()
        if not httpx.codes.is_success(response.status):
            raise PulseError(f"{host} answered with status {response.status}.\n{text}".strip())
        return text


TOOL = UrlTool
