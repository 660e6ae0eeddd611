"""An inbound peer message, as the monitor process reads it."""

from datetime import datetime
from typing import Any, NamedTuple

from ..common.base import Model
from ..common.masking import mask_prefix
from ..common.text import truncate_text
from ..signals.event import SignalEvent
from .conversations import format_payload
from .envelope import decode_json

MAX_TEXT_LENGTH = 3000


class PeerMessage(NamedTuple):
    """A message without its payload, so that skipping a burst of messages is cheap."""

    serial: int
    message_id: str
    conversation_id: str | None
    peer: str
    type: str
    received_at: datetime

    @property
    def ids(self) -> dict[str, str | None]:
        return {"message": self.message_id, "conversation": self.conversation_id}

    def as_signal(self, text: str) -> SignalEvent:
        return SignalEvent(
            source="network",
            location=format_peer_location(self.peer),
            delta_type="created",
            timestamp=self.received_at.timestamp(),
            # The ids are nested, so that the relevance model does not treat them as message text.
            features={"text": text, "type": self.type, "ids": self.ids},
        )


class ActivePeerRequest(Model):
    message: PeerMessage
    attempts: int = 0
    reply: dict[str, Any] | None = None


def format_peer_location(peer: str) -> str:
    """Return the signal location that a module's `locations` are matched against."""
    return f"peer/{peer}"


def extract_masked_text(envelope: str) -> str:
    """Return the payload text of `envelope`. Masking precedes the truncation, which could split a secret."""
    payload = decode_json(envelope).get("payload")
    text = format_payload(payload) if payload else ""
    return truncate_text(mask_prefix(text, MAX_TEXT_LENGTH).strip(), MAX_TEXT_LENGTH)
