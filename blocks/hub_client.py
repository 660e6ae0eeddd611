"""A typed client for the hub's REST API. It is not a Block, because commands use it without Prefect."""

import json
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from datetime import datetime
from http.client import HTTPConnection, HTTPException, HTTPResponse
from time import sleep
from typing import Any, Self
from urllib.parse import quote, urlencode

from pydantic import BaseModel
from pydantic_core import PydanticSerializationError, to_json

from ..models.common.base import PulseError
from ..models.common.home import Home
from ..models.common.text import format_exception, truncate_text
from ..models.hub import registry_file
from ..models.hub.api_responses import HubStatus, PeerStatus, SendReceipt
from ..models.hub.conversations import Conversation, ConversationList, ConversationState, format_payload
from ..models.hub.envelope import BROADCAST_ADDRESS
from ..models.hub.registry import API_PORT, LOOPBACK

Payload = str | Mapping[str, Any]
"""A string is shorthand for `{"body": text}`."""

RECONNECT_DELAY_S = 1


class HubError(PulseError):
    """The hub rejected a request or did not respond. `status` is the HTTP status code, if any."""

    def __init__(self, text: str, status: int | None = None) -> None:
        super().__init__(text)
        self.status = status


class HubNotRunningError(HubError):
    """The connection was refused, so nothing was sent."""


@dataclass(frozen=True)
class ReceivedMessage:
    """A message that a peer sent to this hub."""

    position: str | None
    """Pass it to `HubClient.events` as `after` to resume after this message."""
    envelope: dict[str, Any]

    @property
    def sender(self) -> str:
        return self.envelope["from"]

    @property
    def conversation_id(self) -> str | None:
        return self.envelope.get("conversationId")

    @property
    def text(self) -> str:
        return format_payload(self.envelope.get("payload"))


class HubClient:
    """A client for a hub on this machine. It is thread-safe: each call opens its own connection."""

    def __init__(self, port: int = API_PORT, token: str | None = None, *, timeout: float = 30) -> None:
        self._port, self._timeout, self._address = port, timeout, f"{LOOPBACK}:{port}"
        self._headers = {"Content-Type": "application/json"}
        if token:
            self._headers["Authorization"] = f"Bearer {token}"

    @classmethod
    def locate(cls, home: Home | None = None, *, timeout: float = 30) -> Self:
        """Return a client for the hub of `home` (default: `PULSE_HOME`), with its port and token."""
        home = home or Home.from_environment()
        registry = registry_file.load_registry(home)
        return cls(registry.api_port, registry_file.get_api_token(home, registry), timeout=timeout)

    def status(self) -> HubStatus:
        return self._request_model(HubStatus, "/status")

    def peers(self) -> dict[str, PeerStatus]:
        return self.status().peers

    def send(
        self,
        to: str,
        type: str,
        payload: Payload,
        *,
        conversation_id: str | None = None,
        message_id: str | None = None,
    ) -> SendReceipt:
        """Send a message to a peer, a group or `*`. The call is idempotent if `message_id` is set."""
        payload = {"body": payload} if isinstance(payload, str) else dict(payload)
        ids = _drop_none_values(conversationId=conversation_id, id=message_id)
        return self._request_model(SendReceipt, "/send", {"to": to, "type": type, "payload": payload, **ids})

    def broadcast(self, payload: Payload, *, type: str = "notification") -> SendReceipt:
        return self.send(BROADCAST_ADDRESS, type, payload)

    def conversations(
        self, status: ConversationState | None = None, *, limit: int = 100, offset: int = 0
    ) -> ConversationList:
        """List conversations without their rounds, most recently changed first."""
        query = urlencode(_drop_none_values(status=status, limit=limit, offset=offset, rounds="false"))
        return self._request_model(ConversationList, f"/conversations?{query}")

    def conversation(self, conversation_id: str) -> Conversation:
        """Return a conversation with all its rounds, fetching as many pages as needed."""
        path = _build_conversation_path(conversation_id)
        page = self._request_model(Conversation, f"{path}?after=0")
        rounds = list(page.rounds)
        while page.rounds and len(rounds) < page.round_count:
            page = self._request_model(Conversation, f"{path}?after={len(rounds)}")
            rounds += page.rounds
        return page.with_rounds(rounds)

    def start(
        self, participants: list[str], *, type: str = "request", metadata: Mapping[str, Any] | None = None
    ) -> Conversation:
        """Create an empty conversation. `send` also creates one if it has no `conversation_id`."""
        body = _drop_none_values(participants=participants, type=type, metadata=metadata and dict(metadata))
        return self._request_model(Conversation, "/conversations", body)

    def park(
        self, conversation_id: str, *, until: datetime | None = None, reason: str | None = None
    ) -> Conversation:
        body = _drop_none_values(resumeAt=until and until.astimezone(), resumeReason=reason)
        return self._request_model(Conversation, f"{_build_conversation_path(conversation_id)}/park", body)

    def resume(self, conversation_id: str) -> Conversation:
        return self._request_model(Conversation, f"{_build_conversation_path(conversation_id)}/resume", {})

    def complete(self, conversation_id: str) -> Conversation:
        return self._request_model(Conversation, f"{_build_conversation_path(conversation_id)}/complete", {})

    def events(self, after: str | None = None) -> Iterator[ReceivedMessage]:
        """Yield inbound messages from now on, or from the position `after`. Reconnect if the hub restarts."""
        has_connected = False
        while True:
            headers = {} if after is None else {"Last-Event-ID": after}
            try:
                with self._send_request("/events", headers=headers) as response:
                    has_connected = True
                    for position, data in _parse_sse_events(response):
                        after = position or after
                        if data:
                            yield ReceivedMessage(position, json.loads(data))
            except HubError as error:
                if not has_connected or (error.status and error.status < 500):
                    raise
            sleep(RECONNECT_DELAY_S)

    def _request_model[M: BaseModel](self, model: type[M], path: str, body: object = None) -> M:
        with self._send_request(path, body) as response:
            try:
                return model.model_validate(json.loads(response.read()))
            except ValueError:
                raise HubError(f"The server on {self._address} is not a pulse/1.0 hub.") from None

    @contextmanager
    def _send_request(
        self, path: str, body: object = None, headers: Mapping[str, str] | None = None
    ) -> Generator[HTTPResponse]:
        try:
            method, content = ("GET", None) if body is None else ("POST", to_json(body, inf_nan_mode="null"))
        except PydanticSerializationError as error:
            raise HubError(f"The request is not JSON serializable: {error}") from None
        with closing(HTTPConnection(LOOPBACK, self._port, timeout=self._timeout)) as connection:
            try:
                connection.request(method, path, content, {**self._headers, **(headers or {})})
                with connection.getresponse() as response:
                    if response.status >= 300:
                        raise HubError(self._format_http_error(response), response.status)
                    yield response
            except ConnectionRefusedError:
                hint = "Start one with `pulse hub`, or with `pulse up` if there is a registry."
                raise HubNotRunningError(f"No hub is running on {self._address}. {hint}") from None
            except (OSError, HTTPException) as error:
                cause = format_exception(error)
                raise HubError(f"The hub on {self._address} did not respond ({cause}).") from None

    def _format_http_error(self, response: HTTPResponse) -> str:
        if response.status == 401:
            causes = "It belongs to another PULSE_HOME, or the token has changed since it started."
            return f"The hub on {self._address} rejected the token. {causes}"
        try:
            return f"Hub error: {truncate_text(str(json.loads(response.read(1 << 16))['error']), 500)}"
        except ValueError, LookupError, TypeError:
            return f"The server on {self._address} returned HTTP {response.status}."


def _drop_none_values(**values: object) -> dict[str, object]:
    return {key: value for key, value in values.items() if value is not None}


def _build_conversation_path(conversation_id: str) -> str:
    return f"/conversations/{quote(conversation_id, safe='', errors='replace')}"


def _parse_sse_events(response: HTTPResponse) -> Iterator[tuple[str | None, bytes]]:
    """Yield the id and data of each complete server-sent event. The hub writes the data on one line."""
    fields: dict[bytes, bytes] = {}
    for line in response:
        if line.strip():
            name, _, value = line.partition(b":")
            fields[name] = value.strip()
        else:
            yield fields.get(b"id", b"").decode() or None, fields.get(b"data", b"")
            fields = {}
