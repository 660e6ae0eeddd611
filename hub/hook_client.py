"""The HTTP fallback: posts a message to a peer's hook while no WebSocket is open."""

import asyncio
import ssl
from contextlib import suppress

lazy import httpx

from ..models.common.base import PulseError
from ..models.hub.envelope import Envelope, HubDeliveryState, InvalidMessageError, decode_json, encode_json

TIMEOUT_S = 5
MAX_RESPONSE_BYTES = 4096


class HookError(PulseError):
    pass


class HookClient:
    def __init__(self, url: str, token: str, ssl_context: ssl.SSLContext | None) -> None:
        self._url, self._ssl_context = url, ssl_context
        self._headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
        self._client: httpx.AsyncClient | None = None

    async def post_envelope(self, envelope: Envelope) -> HubDeliveryState:
        if not self._client:
            # For `http://`, an empty context avoids loading the system CA certificates.
            ssl_context = self._ssl_context or ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            # Like WebSockets, hooks bypass proxies, so that no proxy sees the token.
            self._client = httpx.AsyncClient(verify=ssl_context, trust_env=False, headers=self._headers)
        body, received = encode_json({"body": envelope.text}), b""
        try:
            async with (
                asyncio.timeout(TIMEOUT_S),
                self._client.stream("POST", self._url, content=body) as response,
            ):
                if not response.is_success:
                    raise HookError(f"the hook returned HTTP {response.status_code}")
                async for chunk in response.aiter_raw():
                    if len(received := received + chunk) > MAX_RESPONSE_BYTES:
                        break
        except (httpx.HTTPError, httpx.InvalidURL, TimeoutError) as error:
            raise HookError(f"the hook request failed: {str(error) or 'timed out'}") from None
        with suppress(InvalidMessageError):
            if decode_json(received).get("acknowledged") == envelope.id:
                return HubDeliveryState.ACKNOWLEDGED
        return HubDeliveryState.HOOKED

    async def close(self) -> None:
        if self._client:
            await self._client.aclose()
