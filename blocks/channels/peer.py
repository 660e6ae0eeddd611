"""A channel that sends notifications to a peer through the local hub."""

from typing import Annotated, Any, ClassVar
from uuid import uuid4

from pydantic import StringConstraints

from ...models.common.base import PulseError
from ...models.common.config_errors import format_suggestion
from ...models.common.home import Home
from ...models.common.text import truncate_text
from ...models.hub import registry_file
from ...models.hub.api_responses import SendReceipt
from ...models.hub.envelope import HubDeliveryState
from ...models.hub.peer_access import derive_stable_id
from ...models.notifications.notification import Message
from ..hub_client import HubClient, HubError
from .base import TIMEOUT_S, Channel, DeliveryError

MAX_BODY_LENGTH = 80_000
"""Fits the hub's message size limit even at 12 bytes per character, as for an escaped emoji."""

_ShortText = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=100)]
_GATEWAY_ACCEPTED_STATES = (HubDeliveryState.HOOKED, HubDeliveryState.FORWARDED)


class PeerChannel(Channel):
    """Sends notifications to a peer in the hub's registry."""

    _block_type_name = "Peer Channel"
    _block_type_slug = "peer-channel"

    has_threads: ClassVar[bool] = True

    peer: _ShortText
    """The peer's name in agent-registry.json."""
    message_type: _ShortText = "notification"
    """The `type` of the envelope. `request` asks the peer to reply."""

    _home: Home | None = None

    def set_home(self, home: Home) -> None:
        self._home = home

    def split_message(self, message: Message) -> list[Message]:
        return [message]

    def post_message(self, part: Message, thread: str | None = None) -> str:
        return self.post_idempotently(uuid4().hex, part, thread)

    def post_idempotently(self, key: str, part: Message, thread: str | None = None) -> str:
        """Send `part`, and return its conversation id. Raise `DeliveryError` if the hub only queued it."""
        receipt = self._send_message(key, part, thread)
        # A diagnosis may have been attached to the alert since the hub stored it.
        sent_count: int = (receipt.msg or {}).get("payload", {}).get("passages", len(part.sections))
        if new_sections := part.sections[sent_count:]:
            follow_up = Message(title=part.title, sections=new_sections)
            self._send_message(f"{key}/{len(part.sections)}", follow_up, receipt.conversation_id)
        return receipt.conversation_id

    def verify_settings(self) -> str:
        try:
            status = self._create_client().peers().get(self.peer)
        except HubError as error:
            raise DeliveryError(str(error)) from None
        if not (status and status.connected):
            detail = f": {status.error}" if status and status.error else ""
            raise DeliveryError(f"{self.peer} is not connected{detail}")
        return f"the peer {self.peer}"

    def _send_message(self, key: str, message: Message, conversation_id: str | None) -> SendReceipt:
        message_id, payload = derive_stable_id("msg", self.peer, key), _build_payload(message)
        try:
            receipt = self._create_client().send(
                self.peer, self.message_type, payload, conversation_id=conversation_id, message_id=message_id
            )
        except HubError as error:
            raise DeliveryError(str(error), permanent=error.status in (400, 413)) from None
        if receipt.status == HubDeliveryState.REFUSED:
            raise DeliveryError(f"the hub of {self.peer} rejected the message", permanent=True)
        if not (receipt.delivered or receipt.status in _GATEWAY_ACCEPTED_STATES):
            raise DeliveryError(f"{self.peer} is unreachable; the message stays queued in the hub")
        return receipt

    def _create_client(self) -> HubClient:
        home = self._home or Home.from_environment()
        try:
            if not home.registry:
                raise PulseError(f"agent-registry.json not found in {home.path}")
            if self.peer not in (peers := registry_file.load_registry(home).peers):
                suggestion = format_suggestion(self.peer, peers)
                raise PulseError(f"the registry has no peer {self.peer!r}{suggestion}")
            return HubClient.locate(home, timeout=TIMEOUT_S)
        except PulseError as error:
            raise DeliveryError(str(error), permanent=True) from None


def _build_payload(message: Message) -> dict[str, Any]:
    # The body repeats the title, because many agents read only the body.
    return {
        "subject": truncate_text(message.title, 200),
        "body": truncate_text(message.to_plain_text(), MAX_BODY_LENGTH),
        "severity": message.severity,
        "passages": len(message.sections),
    } | ({"url": message.url} if message.url else {})
