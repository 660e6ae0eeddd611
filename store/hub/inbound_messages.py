"""Read-only queries on inbound hub messages, and the state of their consumers."""

from datetime import datetime

import sqlalchemy as sa

from ...models.hub.envelope import HubDeliveryState
from ...models.hub.inbound_message import ActivePeerRequest, PeerMessage
from ...models.hub.peer_access import PeerUsage
from ..database.connection import Db
from ..database.key_value import StateKey, StateMap
from .tables import messages

CURSORS = StateMap("peers/cursor/", int)
PEER_USAGE = StateMap("peers/dealings/", PeerUsage)
ACTIVE_REQUEST = StateKey("peers/in-hand", ActivePeerRequest)

_m = messages.c


def get_serial_before(db: Db, timestamp: datetime) -> int:
    # Imported rounds have an old timestamp and a new serial, so they would give a wrong position.
    older = sa.select(_m.id).where(_m.created_at < timestamp, _m.state != HubDeliveryState.IMPORTED)
    return db.scalar(older.order_by(_m.id.desc()).limit(1)) or 0


def list_received_after(db: Db, serial: int, limit: int, type: str | None) -> tuple[list[PeerMessage], int]:
    """Return the inbound messages among the `limit` rows after `serial`, and the last serial scanned."""
    window = sa.select(_m.id).where(_m.id > serial).order_by(_m.id).limit(limit).subquery()
    through = db.scalar(sa.select(sa.func.max(window.c.id))) or serial
    query = sa.select(_m.id, _m.message_id, _m.conversation_id, _m.peer, _m.type, _m.created_at).where(
        _m.id > serial, _m.id <= through, _m.state == HubDeliveryState.RECEIVED
    )
    if type:
        query = query.where(sa.func.lower(_m.type) == type)
    return [PeerMessage(*row) for row in db.execute(query.order_by(_m.id))], through


def get_envelope(db: Db, serial: int) -> str:
    """Return the envelope as JSON text, or `{}` if it was purged."""
    return db.scalar(sa.select(_m.envelope).where(_m.id == serial)) or "{}"


def list_previous_rounds(db: Db, message: PeerMessage, limit: int) -> list[tuple[str, str]]:
    """Return the sender and envelope of the earlier rounds exchanged with this peer, oldest first."""
    if message.conversation_id is None:
        return []
    query = sa.select(_m.sender, _m.envelope).where(
        _m.conversation_id == message.conversation_id,
        _m.peer == message.peer,
        _m.state != HubDeliveryState.IMPORTED,
        # The reply to an earlier request may have been stored after this request arrived.
        sa.or_(_m.id < message.serial, _m.sender != message.peer),
    )
    return [(sender, text) for sender, text in db.execute(query.order_by(_m.id.desc()).limit(limit))][::-1]
