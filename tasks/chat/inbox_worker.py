"""Answers inbox messages in order. A message's effect, reply and completion commit in one transaction."""

import logging
from contextlib import suppress
from datetime import datetime, timedelta
from functools import partial

from ...models.chat.commands import ChatCommand, Verb
from ...models.chat.inbox import InboxMessage
from ...models.common.base import PulseError
from ...models.common.masking import mask_secrets
from ...models.common.text import format_exception
from ...models.common.times import HOUR, MINUTE, format_duration, get_utc_now
from ...models.notifications.notification import Message
from ...store import Db, StoreError, events, inbox
from ...store.notifications import outbox
from ..brain.conversation import get_max_conversation_time
from ..runtime.context import Runtime
from . import nag_commands, read_commands, write_commands
from .deployment_control import DeploymentControl, DeploymentRunner
from .replies import ReplyBuilder, build_reply, build_reply_notification
from .runs import RunDispatcher
lazy from . import proposals, questions

log = logging.getLogger(__name__)

MAX_MESSAGE_AGE = HOUR
MAX_ATTEMPTS = 3
IDLE_POLL_INTERVAL_S, BUSY_POLL_INTERVAL_S = 60.0, 1.0


class InboxWorker:
    def __init__(
        self, runtime: Runtime, control: DeploymentControl, runner: DeploymentRunner, *, questions: bool
    ) -> None:
        self._runs = RunDispatcher(runtime, control, runner)
        self._runtime, self._control, self._handles_questions = runtime, control, questions
        self._uncommitted: tuple[InboxMessage, ReplyBuilder] | None = None
        """Kept until it is committed, so that a full disk does not repeat a paid LLM call."""

    def process_next(self) -> float:
        """Answer at most one message, and return the seconds until the next call."""
        if not self._handles_questions:
            self._runs.start_requested_runs()
        if not self._uncommitted:
            with self._runtime.store.read_transaction() as db:
                message = inbox.get_oldest_pending(db, questions=self._handles_questions)
            if not message:
                return IDLE_POLL_INTERVAL_S
            if (is_allowed := self._is_allowed(message)) is None:
                return BUSY_POLL_INTERVAL_S
            if not is_allowed:
                self._discard_message(message)
                return 0
            lease_duration = self._get_lease_duration()
            with self._runtime.store.write_transaction() as db:
                if not inbox.claim_message(db, message.id, get_utc_now(), lease_duration):
                    return BUSY_POLL_INTERVAL_S
            try:
                self._uncommitted = message, self._prepare_reply(message, get_utc_now())
            except Exception as error:
                self._uncommitted = message, _prepare_error_reply(message, error)
        self._record_reply(*self._uncommitted)
        self._uncommitted = None
        return 0

    def _is_allowed(self, message: InboxMessage) -> bool | None:
        """Recheck `allowed_users`, which may have changed. Return None while a saved Block cannot load."""
        resolved = self._runtime.resolved
        if message.channel not in resolved.config.routes:
            return False
        try:
            return message.event.user in resolved.get_channel(message.channel).allowed_users
        except PulseError:
            return None if get_utc_now() - message.received_at < MAX_MESSAGE_AGE else False

    def _discard_message(self, message: InboxMessage) -> None:
        user, channel, now = message.event.user, message.channel, get_utc_now()
        text = f"A message from {user} on {channel} was discarded: that id is no longer in allowed_users."
        with self._runtime.store.write_transaction() as db:
            inbox.mark_answered(db, message.id, "", now)
            events.add_event(db, "chat.refused", channel, text, now, user=user)

    def _get_lease_duration(self) -> timedelta:
        resolved = self._runtime.resolved
        if self._handles_questions:
            with suppress(PulseError):
                return get_max_conversation_time(resolved.brain, resolved.tool_sources)
        return MINUTE

    def _prepare_reply(self, message: InboxMessage, now: datetime) -> ReplyBuilder:
        """Do the work that cannot run in a transaction. It is safe to repeat after a crash."""
        runtime, command = self._runtime, message.command
        if reason := _get_rejection_reason(message, now):
            return partial(_reject_message, message, reason)
        if command is None:
            return questions.prepare_answer(runtime, self._control, message, now)
        if command.verb is Verb.CANCEL:
            return partial(proposals.cancel_proposal, message)
        if command.verb is Verb.CONFIRM:
            with runtime.store.read_transaction() as db:
                proposed = proposals.get_pending_proposal(db, message, now).command
            # Without its thread, the command has only the effect that its text showed.
            confirmed = message.model_copy(update={"command": proposed, "notification_id": None})
            return partial(
                proposals.confirm_proposal, message, self._prepare_command(confirmed, proposed, now)
            )
        return self._prepare_command(message, command, now)

    def _prepare_command(self, message: InboxMessage, command: ChatCommand, now: datetime) -> ReplyBuilder:
        runtime, control = self._runtime, self._control
        command = nag_commands.resolve_snooze_command(runtime, message, command)
        if command.verb.is_nag_command:
            return nag_commands.prepare_nag_reply(runtime, message, command, now)
        if command.verb.is_read_only:
            reply = read_commands.build_report(runtime, message, command, control.list_names(), now)
            return lambda db, now: reply
        if command.verb is Verb.RUN:
            return self._runs.prepare_request(message, command.name)
        if command.verb in (Verb.PAUSE, Verb.RESUME):
            set_state = partial(write_commands.set_pause_state, runtime, control, message, command)
            return lambda db, now: build_reply(set_state(db))
        return partial(write_commands.execute_command, runtime, message, command)

    def _record_reply(self, message: InboxMessage, make_reply: ReplyBuilder) -> None:
        try:
            self._commit_reply(message, make_reply)
        except StoreError:
            raise
        except Exception as error:
            self._commit_reply(message, _prepare_error_reply(message, error))

    def _commit_reply(self, message: InboxMessage, make_reply: ReplyBuilder) -> None:
        with self._runtime.store.write_transaction() as db:
            if not inbox.is_pending(db, message.id):
                return
            now = get_utc_now()
            reply = build_reply_notification(message, make_reply(db, now), now)
            outbox.enqueue_notification(db, reply)
            inbox.mark_answered(db, message.id, reply.message.to_plain_text(), now)


def _get_rejection_reason(message: InboxMessage, now: datetime) -> str:
    """Return why `message` must be declined, if so. Age and forwarding do not affect read-only commands."""
    command = message.command
    if message.attempts >= MAX_ATTEMPTS:
        return f"Pulse was stopped {message.attempts} times while processing it"
    if command and command.verb.is_read_only:
        return ""
    if command and message.event.is_forwarded:
        return "it was forwarded, and forwarded commands are not executed"
    if (age := now - message.event.sent_at) > MAX_MESSAGE_AGE:
        return f"it is from {format_duration(age)} ago"
    return ""


def _reject_message(message: InboxMessage, reason: str, db: Db, now: datetime) -> Message:
    command = message.command
    subject = f'"{command.verb} {command.name}'.strip() + '"' if command else "question"
    text = f"{subject} was declined: {reason}."
    events.add_event(db, "chat.declined", message.channel, f"{message.author}'s {text}", now)
    return build_reply(f"Your {text}\nIf you still need it, send it again.")


def _prepare_error_reply(message: InboxMessage, error: Exception) -> ReplyBuilder:
    def make_reply(db: Db, now: datetime) -> Message:
        if isinstance(error, PulseError):
            return build_reply(f"Not done: {error}")
        text = f"A message from {message.author} could not be answered: {format_exception(error)}"
        log.error("%s", mask_secrets(text))
        events.add_event(db, "chat.error", message.channel, text, now)
        return build_reply(f"Unexpected error: {format_exception(error)}")

    return make_reply
