"""The tool with which the LLM proposes a command, and the Confirm and Cancel buttons of a proposal."""

from datetime import datetime

from ...models.chat.commands import ChatCommand, Verb
from ...models.chat.inbox import InboxMessage
from ...models.chat.proposals import (
    MAX_PROPOSAL_LENGTH,
    PROPOSAL_TTL,
    Proposal,
    ProposalState,
    validate_proposed_command,
)
from ...models.common.base import PulseError
from ...models.common.times import DAY, format_duration, get_utc_now
from ...models.nag.due_dates import split_due
from ...models.notifications.buttons import compute_target_id
from ...models.notifications.notification import Button, Message, MessageSection
from ...store import Db, events
from ...store.inbox import PROPOSALS
from ..runtime.context import Runtime
from ..tools.tool import Tool, build_input_schema
from .deployment_control import DeploymentControl
from .ingest import parse_text
from .replies import ReplyBuilder, build_reply

PROPOSAL_TOOL = "propose_command"


class ProposalCollector:
    """Holds the command that the LLM proposed in one answer. It executes nothing."""

    def __init__(self, runtime: Runtime, control: DeploymentControl) -> None:
        self.command: ChatCommand | None = None
        self._runtime, self._control = runtime, control

    def build_tool(self) -> Tool:
        parameter = {"type": "string", "description": "Such as: pause heartbeat for 2h"}
        return Tool(
            PROPOSAL_TOOL,
            "Show one of Pulse's chat commands under your answer, with a Confirm button. It runs only if "
            "the user presses that. Use it only for a change that the user's own message asks for.",
            build_input_schema({"command": parameter | {"maxLength": MAX_PROPOSAL_LENGTH}}),
            self._propose_command,
        )

    def _propose_command(self, command: str) -> str:
        runtime, control = self._runtime, self._control
        if not (parsed := parse_text(runtime, control, command)):
            raise PulseError("That is not one of the listed commands.")
        if parsed.verb in (Verb.PAUSE, Verb.RESUME, Verb.RUN) and parsed.name:
            control.resolve_name(parsed.name)
        validate_proposed_command(parsed)
        parsed = parsed.model_copy(update={"is_exact": True})
        if parse_text(runtime, control, parsed.to_text()) != parsed:
            raise PulseError("The command is ambiguous. Write it in the listed form.")
        if parsed.verb is Verb.NAG_ADD:
            split_due(parsed.arguments, get_utc_now(), runtime.config.timezone)
        if self.command not in (None, parsed):
            raise PulseError("An answer has at most one proposal. Tell the user what else to send.")
        self.command = parsed
        return f'"{parsed.to_text()}" has not run. It is shown under your answer, with a Confirm button.'


def attach_proposal(
    db: Db, message: InboxMessage, reply: Message, command: ChatCommand, now: datetime
) -> Message:
    """Store `command` as a proposal, and return `reply` with its text and buttons."""
    for old_id, proposal in PROPOSALS.get_all(db).items():
        if abs(now - proposal.created_at) > DAY:
            PROPOSALS.delete(db, old_id)
    proposal_id = compute_target_id(message.reply_key, now)
    proposal = Proposal(command=command, conversation=message.event.conversation, created_at=now)
    PROPOSALS.put(db, proposal_id, proposal)
    # Events are readable in shared chats, so they omit the arguments.
    text = f"The LLM proposed a `{command.verb}` command to {message.author}."
    events.add_event(db, "chat.proposed", message.channel, text, now, proposal=proposal_id)
    buttons = tuple(
        Button(label=verb.capitalize(), action=f"{verb}:{proposal_id}")
        for verb in (Verb.CONFIRM, Verb.CANCEL)
    )
    heading = f"Confirm within {format_duration(PROPOSAL_TTL)} to run this command:"
    reply = reply.with_section(MessageSection(heading=heading, quote=command.to_text()))
    return reply.model_copy(update={"buttons": buttons})


def get_pending_proposal(db: Db, press: InboxMessage, now: datetime) -> Proposal:
    """Return the proposal whose button was pressed. Raise `PulseError` if it is decided or has expired."""
    proposal = PROPOSALS.get(db, _get_proposal_id(press))
    if proposal is None or proposal.conversation != press.event.conversation:
        raise PulseError("that proposal has expired; send the command as a message to run it.")
    proposal.require_pending(now)
    return proposal


def confirm_proposal(press: InboxMessage, execute: ReplyBuilder, db: Db, now: datetime) -> Message:
    """Mark the proposal as confirmed in the transaction of its effect, so that it runs once."""
    _decide_proposal(db, press, ProposalState.CONFIRMED, now)
    return execute(db, now)


def cancel_proposal(press: InboxMessage, db: Db, now: datetime) -> Message:
    command = _decide_proposal(db, press, ProposalState.CANCELLED, now)
    return build_reply(f"Cancelled: {command.to_text()}")


def _decide_proposal(db: Db, press: InboxMessage, state: ProposalState, now: datetime) -> ChatCommand:
    proposal, proposal_id = get_pending_proposal(db, press, now), _get_proposal_id(press)
    PROPOSALS.put(db, proposal_id, proposal.model_copy(update={"state": state, "decided_by": press.author}))
    text = f"{press.author} {state} the proposed `{proposal.command.verb}` command."
    events.add_event(
        db, f"chat.{state}", press.channel, text, now, proposal=proposal_id, user=press.event.user
    )
    return proposal.command


def _get_proposal_id(press: InboxMessage) -> str:
    return press.command.target_id if press.command else ""
