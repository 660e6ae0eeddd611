"""Answers questions with the LLM. Its response is only displayed, and never parsed for commands."""

from collections.abc import Collection, Sequence
from datetime import datetime
from functools import partial

from ...models.brain.errors import ModelCallError, ModelErrorReason
from ...models.chat.commands import ChatCommand
from ...models.chat.inbox import InboxMessage
from ...models.common.base import PulseError
from ...models.common.text import truncate_text
from ...models.common.times import get_utc_now
from ...models.deployment_names import RESPOND
from ...models.notifications.audience import Audience
from ...models.notifications.notification import Message, MessageSection
from ...store import Db, events, pause_state
from ..brain.check_tools import build_all_tools
from ..brain.conversation import ModelRequest, ModelResponse, call_model
from ..brain.outages import BRAIN_SUBJECT
from ..read_tools.catalogue import build_read_tools
from ..runtime.context import Runtime
from ..tools.tool import Tool
from .audience import get_audience
from .deployment_control import DeploymentControl
from .ingest import MAX_MESSAGE_LENGTH
from .prompt import build_chat_prompt, build_terminal_prompt
from .proposals import PROPOSAL_TOOL, ProposalCollector, attach_proposal
from .read_commands import HELP_TEXT
from .replies import ReplyBuilder, build_reply, find_button_target

PURPOSE = "chat"
_TERMINAL_AUTHOR = "the command line"
_DUPLICATE_TOOL = "get_metric_history"
"""The same as the diagnosis tool `metric_history`."""

_COMMON_PROMPT = """\
Pulse's data is below, one JSON object per line, and their message comes last. If that is enough, answer \
directly. Otherwise use the read-only tools; request all that you need in one turn.

Answer in plain text with no Markdown, briefly, with exact commands where they help. Say so if the evidence \
is inconclusive, and invent nothing.

You can change nothing, in Pulse or elsewhere, so never say that you have."""

SYSTEM_PROMPT = f"""\
You are Pulse, a monitor, answering its user in a chat. They run these systems and may be on a phone. What \
belongs to another conversation is withheld from you.

{_COMMON_PROMPT} If they ask for a change that one of these commands makes, pass it to {PROPOSAL_TOOL}, or \
if you lack that tool, tell them to send it as a message of its own:
{HELP_TEXT}"""

TERMINAL_SYSTEM_PROMPT = f"""\
You are Pulse, a monitor, answering its user in a terminal. They run these systems.

{_COMMON_PROMPT} If they ask for a change, tell them which of these commands to run:
pulse ack NAME, pulse snooze NAME --for 2h, pulse mute CHECK, pulse pause NAME [--for 2h], \
pulse resume NAME, pulse run NAME, pulse nag add TEXT --due friday, pulse nag done N"""


def prepare_answer(
    runtime: Runtime, control: DeploymentControl, message: InboxMessage, now: datetime
) -> ReplyBuilder:
    """Call the LLM, and return a function that records the result and builds the reply."""
    audience, collector = get_audience(runtime, message), ProposalCollector(runtime, control)
    with runtime.store.read_transaction() as db:
        is_routine = find_button_target(db, message) is None
        prompt = build_chat_prompt(runtime, db, message, audience, now)
    # A forwarded message is not the user's request.
    extra_tools = [] if message.event.is_forwarded else [collector.build_tool()]
    tools = _build_tools(runtime, audience, control.list_names(), extra_tools)
    request = ModelRequest(PURPOSE, SYSTEM_PROMPT, prompt, tools, routine=is_routine)
    outcome = _request_answer(runtime, request, f'send "resume {RESPOND}"')
    return partial(_build_answer, message, outcome, collector.command)


def answer_question(runtime: Runtime, text: str, deployments: Collection[str]) -> ModelResponse:
    """Answer the home's owner, who may see private items. Raise `ModelCallError` if the LLM does not."""
    if not 0 < len(text := text.strip()) <= MAX_MESSAGE_LENGTH:
        raise PulseError(f"a question must have 1 to {MAX_MESSAGE_LENGTH:,} characters")
    runtime.resolved.register_all_secrets()  # the question, a log or a tool's output may contain one
    with runtime.store.read_transaction() as db:
        prompt = build_terminal_prompt(runtime, db, text, get_utc_now())
    request = ModelRequest(PURPOSE, TERMINAL_SYSTEM_PROMPT, prompt, _build_tools(runtime, None, deployments))
    outcome = _request_answer(runtime, request, f"run `pulse resume {RESPOND}`")
    with runtime.store.write_transaction() as db:
        _record_outcome(db, outcome, _TERMINAL_AUTHOR, [], get_utc_now())
    if isinstance(outcome, ModelCallError):
        raise outcome
    return outcome


def _build_tools(
    runtime: Runtime, audience: Audience | None, deployments: Collection[str], extra: Sequence[Tool] = ()
) -> list[Tool]:
    """Return the tools of a diagnosis and the read tools. A user's tool replaces one of the same name."""
    include_private = audience is None or audience.includes_private
    read_tools = build_read_tools(
        runtime, include_private=include_private, deployments=deployments, audience=audience
    )
    # A small context omits the last tools first.
    tools = {tool.name: tool for tool in (*extra, *build_all_tools(runtime))}
    for tool in read_tools:
        if tool.name not in runtime.config.tools and tool.name != _DUPLICATE_TOOL:
            tools[tool.name] = tool
    return list(tools.values())


def _request_answer(
    runtime: Runtime, request: ModelRequest, resume_hint: str
) -> ModelResponse | ModelCallError:
    with runtime.store.read_transaction() as db:
        if pause_state.is_paused(db, RESPOND):
            return ModelCallError(ModelErrorReason.PAUSED, f"{RESPOND} is paused; {resume_hint} to resume it")
    try:
        return call_model(runtime, request)
    except ModelCallError as error:
        return error


def _build_answer(
    message: InboxMessage,
    outcome: ModelResponse | ModelCallError,
    proposed: ChatCommand | None,
    db: Db,
    now: datetime,
) -> Message:
    _record_outcome(db, outcome, message.author, [message.channel], now)
    title = f"Re: {truncate_text(' '.join(message.event.text.split()), 80)}"
    if isinstance(outcome, ModelResponse):
        reply = Message(title=title, sections=(MessageSection(text=outcome.text),))
    elif proposed:  # an LLM may end its turn with no text after the tool call
        reply = Message(title=title)
    else:
        hint = 'Commands do not need the LLM: send "help" to list them.'
        reply = build_reply(f"LLM unavailable: {outcome}.\n{hint}")
    return attach_proposal(db, message, reply, proposed, now) if proposed else reply


def _record_outcome(
    db: Db, outcome: ModelResponse | ModelCallError, author: str, channels: list[str], now: datetime
) -> None:
    subjects = [*channels, BRAIN_SUBJECT]
    if isinstance(outcome, ModelCallError):
        text = f"A question from {author} was not answered: {outcome}."
        events.add_event(db, "chat.unanswered", subjects, text, now, reason=outcome.reason)
        return
    # The arguments of a tool call can quote a private conversation.
    data = outcome.event_data | {"tools": [label.partition(" ")[0] for label in outcome.tools_used]}
    text = f"A question from {author} was answered ({outcome.spend})."
    events.add_event(db, "chat.answered", subjects, text, now, **data)
