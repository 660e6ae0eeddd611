"""The `nag` chat commands and the buttons of reminders."""

import re
from datetime import datetime

from ...models.chat.commands import ChatCommand, Verb, strip_quotes
from ...models.chat.inbox import Destination, InboxMessage
from ...models.common.base import PulseError
from ...models.common.text import format_count
from ...models.nag.commitments import Commitment
from ...models.nag.due_dates import split_due
from ...models.nag.reminders import format_commitment
from ...models.notifications.buttons import parse_button_action
from ...models.notifications.notification import Message, MessageSection
from ...store import Db, nag
from ...store.notifications import outbox
from ..nag import commitments
from ..nag.reminders import is_reminder
from ..runtime.context import Runtime
from .replies import ReplyBuilder, build_reply, join_truncated

_NUMBER_FIRST = re.compile(r"(#?[0-9]+)(?: (?!(?:min(?:ute)?|hour|day|week)s?\b|[ap]m\b)(.*))?", re.I)
_WORDS_FIRST = re.compile(r"(.+?)(?: (?:--)?(?:until|till|for) (?!.* (?:until|till|for) )(.+))?", re.I)


def resolve_snooze_command(runtime: Runtime, message: InboxMessage, command: ChatCommand) -> ChatCommand:
    """Return `command`, converted to `nag snooze` if it is a `snooze` in a reminder's thread."""
    if command.verb is not Verb.SNOOZE or (command.name and not command.name.lstrip("#").isdecimal()):
        return command
    with runtime.store.read_transaction() as db:
        notification = outbox.get_notification(db, message.notification_id)
    if notification and is_reminder(notification):
        return ChatCommand(verb=Verb.NAG_SNOOZE, arguments=f"{command.name} {command.arguments}".strip())
    return command


def prepare_nag_reply(
    runtime: Runtime, message: InboxMessage, command: ChatCommand, now: datetime
) -> ReplyBuilder:
    config, zone, author = runtime.config, runtime.config.timezone, message.author
    destination = Destination(channel=message.channel, address=message.address)
    new_commitment = split_due(command.arguments, now, zone) if command.verb is Verb.NAG_ADD else None

    def make_reply(db: Db, now: datetime) -> Message:
        if command.verb is Verb.NAG_LIST:
            visible = commitments.list_visible(db, destination)
            lines = [format_commitment(commitment, now, zone) for commitment in visible]
            sections = (MessageSection(text=join_truncated(lines)),) if lines else ()
            return Message(title=format_count(len(lines), "open commitment"), sections=sections)
        if new_commitment:
            changed = commitments.add_commitment(db, *new_commitment, now, by=author, destination=destination)
        elif command.verb is Verb.NAG_DONE:
            commitment = _resolve_commitment(db, message, command.arguments, destination)
            changed = commitments.complete_commitment(db, commitment, now, by=author)
        else:
            name, until = _split_name_and_time(db, message, command.arguments)
            commitment = _resolve_commitment(db, message, name, destination)
            changed = commitments.snooze_commitment(db, commitment, until, now, zone, by=author)
        return build_reply(commitments.format_confirmation(db, config, changed, now))

    return make_reply


def _split_name_and_time(db: Db, message: InboxMessage, arguments: str) -> tuple[str, str]:
    match = _NUMBER_FIRST.fullmatch(arguments)
    if not match and not _get_commitment_tokens(db, message):
        match = _WORDS_FIRST.fullmatch(arguments)
    return (match[1], match[2] or "") if match else ("", arguments)


def _resolve_commitment(db: Db, message: InboxMessage, name: str, destination: Destination) -> Commitment:
    if name:
        return commitments.find_commitment(db, strip_quotes(name), destination)
    if not (tokens := _get_commitment_tokens(db, message)):
        raise PulseError('specify a commitment, as in "nag done 3"; "nag list" shows their numbers')
    ids = (number for token in tokens if (number := token.partition(".")[0]).isdecimal())
    candidates = filter(None, (nag.get_commitment(db, int(commitment_id)) for commitment_id in ids))
    if not (matches := [commitment for commitment in candidates if commitment.token in tokens]):
        raise PulseError("that commitment is no longer stored")
    return commitments.require_single([match for match in matches if not match.done_at] or matches[:1])


def _get_commitment_tokens(db: Db, message: InboxMessage) -> list[str]:
    """Return the token of the pressed button, or else those of the reminder in whose thread `message` is."""
    if message.command and message.command.target_id:
        return [message.command.target_id]
    notification = outbox.get_notification(db, message.notification_id)
    buttons = notification.message.buttons if notification and is_reminder(notification) else ()
    commands = filter(None, (parse_button_action(button.action) for button in buttons))
    return list(dict.fromkeys(command.target_id for command in commands))
