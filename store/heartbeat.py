"""The heartbeat's state."""

from datetime import datetime

from ..models.heartbeat.auto_gate import GateRecord
from .database.key_value import StateKey

GATE_FINGERPRINT = StateKey("heartbeat/gate", str)
"""The hash of the gate's results when the LLM last responded."""
LAST_RESPONSE_TIME = StateKey("heartbeat/responded_at", datetime)
GATE_RECORD = StateKey("heartbeat/auto-gate", GateRecord)
