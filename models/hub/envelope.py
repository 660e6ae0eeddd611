"""The pulse/1.0 message envelope, its delivery states and its size limits."""

import json
import random
import time
from dataclasses import dataclass
from datetime import UTC, datetime
from enum import StrEnum
from typing import Any, cast

from ..common.base import PulseError
from .validation_errors import find_typo

PROTOCOL = "pulse/1.0"
BROADCAST_ADDRESS = "*"
MAX_MESSAGE_BYTES = 2**20
MAX_FRAME_BYTES = 8 * 2**20
"""Exceeds the message limit, because a Node hub attaches the conversation history to each follow-up."""
MAX_NAME_LENGTH = 256
MAX_DEPTH = 64
_SEND_KEYS = frozenset(["to", "type", "payload", "conversationId", "id", "wait"])


class InvalidMessageError(PulseError):
    """The data is not a valid envelope, or exceeds a limit."""


class InvalidJsonError(InvalidMessageError):
    pass


class MessageTooLargeError(InvalidMessageError):
    pass


class MessageDirection(StrEnum):
    IN = "in"
    OUT = "out"


class HubDeliveryState(StrEnum):
    RECEIVED = "received"
    """Received from a peer."""
    QUEUED = "queued"
    """Stored locally, and resent until delivery is confirmed."""
    ACKNOWLEDGED = "acknowledged"
    """The peer's hub has stored it."""
    DELIVERED = "delivered"
    """Read by a hub without acknowledgements: it answered a ping that followed the message."""
    HOOKED = "hooked"
    """Accepted by the peer's gateway. It is resent if the peer connects with acknowledgements."""
    FORWARDED = "forwarded"
    """Accepted by the peer's gateway. This state is final."""
    REFUSED = "refused"
    """Rejected by the peer's hub, or the peer's backlog was full during a broadcast."""
    IMPORTED = "imported"
    """Imported from a conversation directory. It is never sent or streamed."""

    @property
    def has_arrived(self) -> bool:
        return self in (HubDeliveryState.ACKNOWLEDGED, HubDeliveryState.DELIVERED)


@dataclass(slots=True)
class Envelope:
    """Not a pydantic model: one is created per message, and a payload may contain text pydantic rejects."""

    id: str
    conversation_id: str | None
    sender: str
    to: str
    type: str
    fields: dict[str, Any]
    """All fields, under their wire names."""
    text: str
    """`fields` as one line of ASCII."""

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> Envelope:
        """Validate `fields`, and drop the conversation history that a Node hub attaches."""
        fields.pop("conversationContext", None)
        return cls(
            require_id_field(fields, "id"),
            require_id_field(fields, "conversationId") if fields.get("conversationId") else None,
            require_id_field(fields, "from"),
            require_id_field(fields, "to"),
            require_id_field(fields, "type"),
            fields,
            _encode_checked(fields),
        )

    @classmethod
    def from_send_request(cls, sender: str, request: dict[str, Any]) -> Envelope:
        """Build an envelope from the body of `POST /send`."""
        if typo_error := find_typo(request, _SEND_KEYS):
            raise InvalidMessageError(typo_error)
        if not (request.get("to") and request.get("type")):
            raise InvalidMessageError("Missing required fields: to, type")
        payload = request.get("payload")
        if payload is None and not request.keys().isdisjoint(("body", "message", "text")):
            raise InvalidMessageError('the text goes in payload, like "payload": {"body": "Hello"}')
        fields: dict[str, Any] = {
            "protocol": PROTOCOL,
            "id": request.get("id") or generate_id("msg"),
            "conversationId": request.get("conversationId") or generate_id("conv"),
            "from": sender,
            "to": request["to"],
            "type": request["type"],
            "timestamp": format_wire_time(datetime.now(UTC)),
            "payload": {} if payload is None else payload,
        }
        return cls.from_fields(fields)

    @classmethod
    def from_peer(cls, fields: dict[str, Any], peer: str) -> Envelope:
        if fields.get("from") != peer:
            raise InvalidMessageError(f"from must be {peer}, the authenticated peer")
        if not fields.get("id"):
            fields["id"] = generate_id("msg")
        return cls.from_fields(fields)

    @classmethod
    def from_json(cls, text: str) -> Envelope:
        return cls.from_fields(decode_json(text))

    @property
    def payload(self) -> Any:
        return self.fields.get("payload")

    def with_addresses(self, sender: str, to: str) -> Envelope:
        """Return a readdressed copy, for a group member or for a message queued before the hub's rename."""
        if (sender, to) == (self.sender, self.to):
            return self
        return Envelope.from_fields(self.fields | {"from": sender, "to": to})


@dataclass(slots=True)
class MessageRecord:
    """A message between this hub and one peer."""

    envelope: Envelope
    direction: MessageDirection
    peer: str
    state: HubDeliveryState
    recipient: str
    """The original address: a peer, a group or `*`."""
    is_round: bool = True
    serial: int = 0
    """The row id. It stays 0 for a duplicate, which gets the original's state and envelope."""
    settled_at: datetime | None = None
    """When the message left the queue, which is slightly before that change is committed."""

    @classmethod
    def from_inbound(cls, envelope: Envelope, peer: str) -> MessageRecord:
        return cls(envelope, MessageDirection.IN, peer, HubDeliveryState.RECEIVED, envelope.to)


def generate_id(prefix: str) -> str:
    """Return `prefix` and a version 7 UUID. These are time-ordered, so index inserts are appends."""
    time_hex, random_hex = f"{time.time_ns() // 1_000_000:012x}", f"{random.getrandbits(72):018x}"
    return f"{prefix}_{time_hex[:8]}-{time_hex[8:]}-7{random_hex[:3]}-8{random_hex[3:6]}-{random_hex[6:]}"


def format_wire_time(timestamp: datetime) -> str:
    return timestamp.astimezone(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def is_valid_id(text: str) -> bool:
    return 0 < len(text) <= MAX_NAME_LENGTH and text.isprintable()


def validate_id(text: str) -> str:
    if not is_valid_id(text):
        raise ValueError(f"this should be 1 to {MAX_NAME_LENGTH} printable characters")
    return text


def require_id_field(fields: dict[str, Any], key: str) -> str:
    value = fields.get(key)
    if isinstance(value, str) and is_valid_id(value):
        return value
    raise InvalidMessageError(f"{key} must be text of 1 to {MAX_NAME_LENGTH} printable characters")


encode_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False).encode
"""Encodes as ASCII, which preserves the lone surrogates that JavaScript clients send."""


def decode_json(data: str | bytes | bytearray) -> dict[str, Any]:
    try:
        value = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise InvalidJsonError("Invalid JSON") from error
    if not isinstance(value, dict):
        raise InvalidJsonError("Invalid JSON: expected an object")
    return cast("dict[str, Any]", value)


def _encode_checked(fields: dict[str, Any]) -> str:
    too_deep = f"a message may be nested at most {MAX_DEPTH} levels deep"
    try:
        text = encode_json(fields)
    except RecursionError:
        raise InvalidMessageError(too_deep) from None
    except ValueError:
        raise InvalidMessageError("JSON does not allow NaN or infinity") from None
    if len(text) > MAX_MESSAGE_BYTES:
        raise MessageTooLargeError(f"the message has {len(text):,} bytes; the limit is {MAX_MESSAGE_BYTES:,}")
    if text.count("{") + text.count("[") > MAX_DEPTH and _measure_depth(fields) > MAX_DEPTH:
        raise InvalidMessageError(too_deep)
    return text


def _measure_depth(value: Any) -> int:
    depth = 0
    level: list[Any] = [value]
    while level:
        depth += 1
        level = [child for node in level for child in _get_children(node) if isinstance(child, dict | list)]
    return depth


def _get_children(container: Any) -> Any:
    return container.values() if hasattr(container, "values") else container
