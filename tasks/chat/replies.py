"""Helpers for building chat replies and finding their thread's target."""

from collections.abc import Callable, Sequence
from datetime import datetime

from ...models.chat.inbox import InboxMessage
from ...models.common.base import PulseError
from ...models.common.masking import mask_secrets
from ...models.notifications.buttons import ButtonTarget, compute_target_id
from ...models.notifications.message_splitter import MAX_TITLE_LENGTH
from ...models.notifications.notification import Message, MessageSection, Notification, Purpose
from ...store import Db
from ...store.notifications import button_targets, outbox

MAX_LINES = 20
ReplyBuilder = Callable[[Db, datetime], Message]
"""The part of handling a message that runs in its transaction."""


def build_reply(text: str) -> Message:
    """Build a reply from `text`. Its first line becomes the title if it fits `MAX_TITLE_LENGTH`."""
    text = mask_secrets(text)
    title, _, body = text.partition("\n")
    if len(title) > MAX_TITLE_LENGTH:
        title, body = "Pulse", text
    return Message(title=title, sections=(MessageSection(text=body),) if body else ())


def build_reply_notification(message: InboxMessage, reply: Message, now: datetime) -> Notification:
    return Notification(
        key=message.reply_key,
        channel=message.channel,
        address=message.address,
        thread=message.reply_thread,
        purpose=Purpose.REPLY,
        message=reply,
        created_at=now,
        not_before=now,
    )


def join_truncated(lines: Sequence[str]) -> str:
    omitted_count = len(lines) - MAX_LINES
    return "\n".join([*lines[:MAX_LINES], *([f"And {omitted_count:,} more."] if omitted_count > 0 else [])])


def find_button_target(db: Db, message: InboxMessage) -> ButtonTarget | None:
    """Return the target of the pressed button, or else of the alert in whose thread `message` is."""
    if message.command and message.command.target_id:
        if target := button_targets.get_target(db, message.command.target_id):
            return target
        raise PulseError("the target of that button is no longer stored")
    notification = outbox.get_notification(db, message.notification_id)
    if not notification or notification.purpose is not Purpose.ALERT:
        return None
    created_at, incident_ids = notification.created_at, notification.incident_ids
    target = button_targets.get_target(db, compute_target_id(notification.key, created_at))
    return target or ButtonTarget(id="", created_at=created_at, incident_ids=incident_ids)
