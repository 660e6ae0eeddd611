"""The records of `pulse-audit.jsonl`. They contain routing metadata, and never the payload."""

from datetime import UTC, datetime
from typing import NamedTuple

from pydantic import BaseModel

from .envelope import HubDeliveryState, decode_json, encode_json, format_wire_time

_STATUS_BY_STATE: dict[str, str] = {
    HubDeliveryState.ACKNOWLEDGED: "delivered",
    HubDeliveryState.HOOKED: "fallback",
    HubDeliveryState.FORWARDED: "fallback",
}


class HubAuditCursor(BaseModel):
    last_serial: int = 0
    """Every message up to this serial has been logged."""
    first_queued: dict[str, int] = {}
    """By peer, the first serial that is logged only as `queued`. Later messages are also still queued."""


class HubAuditRecord(NamedTuple):
    """One message to or from one peer. It is a tuple, because thousands are created per second."""

    id: int
    message_id: str
    conversation_id: str | None
    peer: str
    is_round: bool
    sender: str
    recipient: str
    type: str
    state: str
    created_at: datetime
    settled_at: datetime | None
    envelope: str
    """Set only for an inbound message, to read its `timestamp`."""

    @property
    def was_queued(self) -> bool:
        """False for an inbound message, and for one that was refused because the backlog was full."""
        is_refused_locally = self.state == HubDeliveryState.REFUSED and not self.settled_at
        return self.state != HubDeliveryState.RECEIVED and not is_refused_locally

    def format_outcome(self) -> str:
        status = _STATUS_BY_STATE.get(self.state, self.state)
        if self.state == HubDeliveryState.RECEIVED:
            return self._format_line(status, self.created_at, self.recipient, self._parse_sent_at())
        started_at = self.created_at if status == "delivered" else None
        return self._format_line(status, self.settled_at or self.created_at, self.peer, started_at)

    def format_queued(self) -> str:
        return self._format_line(HubDeliveryState.QUEUED, self.created_at, self.peer)

    def format_broadcast(self) -> str:
        return self._format_line("broadcast", self.created_at, self.recipient)

    def _parse_sent_at(self) -> datetime | None:
        try:
            return datetime.fromisoformat(decode_json(self.envelope)["timestamp"]).astimezone(UTC)
        except KeyError, TypeError, ValueError, OverflowError:
            return None

    def _format_line(self, status: str, timestamp: datetime, to: str, since: datetime | None = None) -> str:
        fields = {
            "timestamp": format_wire_time(timestamp),
            "id": self.message_id,
            "from": self.sender,
            "to": to,
            "type": self.type,
            "conversationId": self.conversation_id,
            "status": status,
            "latencyMs": since and round((timestamp - since).total_seconds() * 1000),
        }
        return encode_json(fields) + "\n"
