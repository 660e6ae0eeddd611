"""Message buttons. Each refers to its own message's target, so an old one cannot affect a newer incident."""

from collections.abc import Sequence
from datetime import datetime
from hashlib import sha256
from typing import NamedTuple

from ..alerts.alert import LOG_PATTERN_TRANSITIONS, SELF_CHECK_NAME, Alert
from ..chat.commands import ChatCommand, Verb
from ..common.base import Model
from .notification import Button

_LABELS = {
    Verb.ACK: "Acknowledge",
    Verb.SNOOZE: "Snooze 1 h",
    Verb.MUTE: "Mute",
    Verb.UNMUTE: "Undo",
    Verb.USEFUL: "Useful",
    Verb.NOISE: "Noise",
}


class LogPatternRef(NamedTuple):
    check: str
    pattern_id: str


class ButtonTarget(Model):
    """The alerts, incidents and log patterns of a message. Stored, because they exceed a button's payload."""

    id: str
    created_at: datetime
    alert_ids: tuple[int, ...] = ()
    incident_ids: tuple[int, ...] = ()
    log_patterns: tuple[LogPatternRef, ...] = ()

    @classmethod
    def from_alerts(cls, alerts: Sequence[Alert], key: str, now: datetime) -> ButtonTarget:
        """Build the target of the notification with `key` that is created at `now`."""
        log_alerts = (alert for alert in alerts if alert.transition in LOG_PATTERN_TRANSITIONS)
        return cls(
            id=compute_target_id(key, now),
            created_at=now,
            alert_ids=tuple(alert.id for alert in alerts),
            incident_ids=tuple(dict.fromkeys(alert.incident_id for alert in alerts if alert.incident_id)),
            log_patterns=tuple(dict.fromkeys(LogPatternRef(alert.check, alert.part) for alert in log_alerts)),
        )

    def build_button(self, verb: Verb) -> Button:
        has_many_patterns = verb is Verb.MUTE and len(self.log_patterns) > 1
        label = f"Mute all {len(self.log_patterns):,}" if has_many_patterns else _LABELS[verb]
        return Button(label=label, action=f"{verb}:{self.id}")

    def build_buttons(self, active_alerts: Sequence[Alert]) -> tuple[Button, ...]:
        """Return the buttons that would have an effect. `active_alerts` excludes recovered alerts."""
        check_alerts = [alert for alert in active_alerts if not alert.is_module_decision]
        has_decision = len(check_alerts) < len(active_alerts)
        is_applicable = {
            Verb.USEFUL: has_decision,
            Verb.NOISE: has_decision,
            Verb.ACK: any(alert.check != SELF_CHECK_NAME for alert in check_alerts),
            Verb.SNOOZE: self.log_patterns or any(alert.incident_id for alert in active_alerts),
            Verb.MUTE: self.log_patterns,
        }
        return tuple(self.build_button(verb) for verb in is_applicable if is_applicable[verb])


def compute_target_id(key: str, created_at: datetime) -> str:
    """Return a hash of `key` and `created_at`. A serial number would be reused in a new database."""
    return sha256(f"{key}/{created_at.timestamp()}".encode()).hexdigest()[:20]


def parse_button_action(action: str) -> ChatCommand | None:
    """Return the command that `action` encodes, or None if it is not the action of a Pulse button."""
    verb, _, target_id = action.partition(":")
    is_known = verb in (*_LABELS, Verb.NAG_DONE, Verb.NAG_SNOOZE, Verb.APPROVE, Verb.CONFIRM, Verb.CANCEL)
    return ChatCommand(verb=Verb(verb), target_id=target_id) if is_known and target_id else None
