"""Stores the chat events that are addressed to Pulse by an allowed user."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime

from ...models.chat.chat_event import ChatEvent
from ...models.chat.commands import ChatCommand, Verb, is_small_talk, parse_command
from ...models.chat.inbox import (
    REPLY_KEY_PREFIX,
    RESULT_KEY_SUFFIX,
    Destination,
    InboxMessage,
    LastConversation,
)
from ...models.common.text import truncate_text
from ...models.deployment_names import BRIEFING, HEARTBEAT, MORNING_BRIEFING
from ...models.nag.due_dates import is_due_date
from ...models.notifications.buttons import parse_button_action
from ...models.notifications.notification import AMENDMENTS, Purpose
from ...store import Db, inbox
from ...store.notifications import outbox
from ..operations.incidents import list_check_names
from ..runtime.context import Runtime
from . import unauthorized_users
from .deployment_control import DeploymentControl
from .last_conversation import save_conversation
lazy from ...blocks.channels.base import Channel

MAX_MESSAGE_LENGTH = 8000


@dataclass(frozen=True)
class ChatBot:
    """The channels that share one connection."""

    connection_key: str
    channels: Mapping[str, Channel]


@dataclass(frozen=True)
class _ChatThread:
    key: str
    involves_pulse: bool = False
    """Whether the thread's root was posted by Pulse or addressed to it."""
    notification_id: int | None = None
    root: str = ""
    """The post under which to answer a button press, since Slack has no nested replies."""


def ingest_event(
    runtime: Runtime, control: DeploymentControl, bot: ChatBot, event: ChatEvent, now: datetime
) -> None:
    """Store `event` in the inbox, unless it is unauthorized or not addressed to Pulse."""
    event = event.model_copy(update={"text": truncate_text(event.text, MAX_MESSAGE_LENGTH)})
    with runtime.store.read_transaction() as db:
        thread = _resolve_thread(db, event, list(bot.channels))
    command = _extract_command(runtime, control, event)
    if not _is_for_pulse(event, command, thread):
        return

    default_channels = [
        name for name, channel in bot.channels.items() if channel.is_default_conversation(event.conversation)
    ]
    candidates = default_channels or list(bot.channels)
    channel = next((name for name in candidates if event.user in bot.channels[name].allowed_users), None)
    if channel is None:
        unauthorized_users.record_attempt(runtime.store, candidates[0], event, now)
        return

    destination = Destination(channel=channel, address="" if default_channels else event.conversation)
    event_thread = event.thread or ("" if event.is_direct else event.post_id)
    message = InboxMessage(
        key=f"{bot.connection_key}/{event.key}",
        **destination.model_dump(),
        event=event,
        received_at=now,
        command=command,
        thread_key=thread.key,
        notification_id=thread.notification_id,
        reply_thread=(event.action and thread.root) or event_thread,
    )
    with runtime.store.write_transaction() as db:
        is_new = inbox.add_message(db, message) if command or not is_small_talk(event.text) else True
        if is_new and not event.action and (default_channels or event.is_direct):
            save_conversation(db, LastConversation(destination=destination, user=event.user, written_at=now))


def parse_text(runtime: Runtime, control: DeploymentControl, text: str) -> ChatCommand | None:
    """Return the command in `text`, with the names that are known now, or None."""
    with runtime.store.read_transaction() as db:
        names = [*list_check_names(db, runtime), *runtime.resolved.modules, *runtime.config.routes, "brain"]
    deployments = control.list_names()
    # Parse "turn off the heartbeat" as a command even if none is configured, to avoid an LLM call.
    known_deployments = [HEARTBEAT, BRIEFING, *deployments]
    command = parse_command(text, names=names, deployments=known_deployments, is_due_date=is_due_date)
    if command and command.verb is Verb.RUN and command.name == BRIEFING and BRIEFING not in deployments:
        # Without collectors, the morning digest is the briefing.
        name = MORNING_BRIEFING if MORNING_BRIEFING in deployments else BRIEFING
        return command.model_copy(update={"name": name})
    return command


def _extract_command(runtime: Runtime, control: DeploymentControl, event: ChatEvent) -> ChatCommand | None:
    if event.action:
        return parse_button_action(event.action)
    if event.mentions_bot and not event.text.strip():
        return ChatCommand(verb=Verb.HELP)
    return parse_text(runtime, control, event.text)


def _is_for_pulse(event: ChatEvent, command: ChatCommand | None, thread: _ChatThread) -> bool:
    if event.action:
        return command is not None
    if event.is_direct or event.mentions_bot:
        return True
    if thread.involves_pulse:
        return command is not None or not event.text.lstrip().startswith(("@", "<@", "<!"))
    return command is not None and command.is_exact and not event.is_forwarded


def _resolve_thread(db: Db, event: ChatEvent, channels: list[str]) -> _ChatThread:
    if not event.thread:
        return _ChatThread(event.conversation if event.is_direct else event.post_id or event.key)
    notification = outbox.find_by_post_id(db, event.thread, channels)
    if notification and notification.purpose is not Purpose.REPLY:
        ancestry = outbox.list_ancestry(db, notification)
        original = next((entry for entry in ancestry if entry.purpose not in AMENDMENTS), notification)
        root = next(ancestor.post_ids[0] for ancestor in reversed(ancestry) if ancestor.post_ids)
        return _ChatThread(root, True, original.id, root)
    if notification:
        key = notification.key.removeprefix(REPLY_KEY_PREFIX).removesuffix(RESULT_KEY_SUFFIX)
        message = inbox.find_by_key(db, key)
    else:
        message = inbox.find_by_post_id(db, event.thread, channels)
    if message:
        return _ChatThread(message.thread_key, True, message.notification_id, message.reply_thread)
    return _ChatThread(event.thread, notification is not None)
