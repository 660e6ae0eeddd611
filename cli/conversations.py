"""`pulse conversations`"""

import sys
from datetime import datetime
from pathlib import Path
from typing import Annotated

from cyclopts import App, Parameter, validators

from ..blocks.hub_client import HubClient
from ..models.common.base import PulseError
from ..models.common.masking import mask_secrets
from ..models.common.text import format_count
from ..models.common.times import get_utc_now, parse_duration
from ..models.hub import registry_file
from ..models.hub.conversations import MAX_PAGE_SIZE, Conversation, ConversationState
from ..models.hub.envelope import format_wire_time
from .plain_output import JsonFlag, print_escaped, print_json_lines
lazy from ..hub.import_export import export_directory, import_directory
lazy from .common import open_runtime

app = App(name="conversations", help="List, read and park the hub's conversations.", help_format="plaintext")


@app.default
def list_conversations(
    *,
    status: ConversationState | None = None,
    limit: Annotated[int, Parameter(validator=validators.Number(gte=1, lte=MAX_PAGE_SIZE))] = 100,
    offset: int = 0,
    json: JsonFlag = False,
) -> None:
    """List conversations, most recently changed first.

    Parameters
    ----------
    status
        List only conversations in this state.
    limit
        The maximum number of conversations.
    offset
        The number of conversations to skip.
    """
    listing = HubClient.locate().conversations(status, limit=limit, offset=offset)
    for conversation in listing.conversations:
        _print_conversation(conversation, json=json)
    if not listing.conversations and not json:
        print_escaped("No conversations found.")
    if listing.total > offset + limit:
        print(f"{listing.total - offset - limit:,} more; see --offset {offset + limit}", file=sys.stderr)


@app.command
def show(id: str, /, *, json: JsonFlag = False) -> None:
    """Print a conversation with all its rounds."""
    conversation = HubClient.locate().conversation(id)
    if json:
        print_json_lines([conversation.as_json()])
        return
    _print_conversation(conversation, json=False)
    for entry in conversation.rounds:
        timestamp = entry.timestamp or "undated"
        print_escaped("", f"{entry.round}. {entry.sender} to {entry.to}, {entry.type}, {timestamp}")
        # Mask before splitting, because a private key spans lines. Indent, so text cannot forge a header.
        print_escaped(*(f"    {line}" for line in mask_secrets(entry.text).splitlines()))


@app.command
def park(
    id: str,
    /,
    *,
    until: Annotated[str | None, Parameter(alias="--for")] = None,
    reason: str | None = None,
    json: JsonFlag = False,
) -> None:
    """Park a conversation, so that it does not time out.

    Parameters
    ----------
    until
        When to resume it automatically: a duration such as 2h, or a time such as "2027-01-15 09:00".
    reason
        The reason for parking it.
    """
    resume_at = _parse_resume_time(until) if until else None
    _print_conversation(HubClient.locate().park(id, until=resume_at, reason=reason), json=json)


@app.command
def resume(id: str, /, *, json: JsonFlag = False) -> None:
    """Make a conversation active again."""
    _print_conversation(HubClient.locate().resume(id), json=json)


@app.command
def complete(id: str, /, *, json: JsonFlag = False) -> None:
    """Mark a conversation as complete."""
    _print_conversation(HubClient.locate().complete(id), json=json)


@app.command
def export(directory: Path | None = None, /, *, json: JsonFlag = False) -> None:
    """Export each conversation as a JSON file in agent-pulse's format. The hub need not be running.

    Parameters
    ----------
    directory
        Default: a new timestamped directory in the working directory.
    """
    runtime = open_runtime()
    directory = directory or Path(f"conversations-{get_utc_now().astimezone():%Y%m%d-%H%M%S}")
    agent = registry_file.load_registry(runtime.home).agent
    exported_count = export_directory(runtime.store, directory, agent)
    if json:
        print_json_lines([{"folder": str(directory.absolute()), "conversations": exported_count}])
    else:
        print_escaped(f"Exported {format_count(exported_count, 'conversation')} to {directory}")


@app.command(name="import")
def import_conversations(directory: Path | None = None, /, *, json: JsonFlag = False) -> int:
    """Import the conversations in a directory. The hub need not be running. Exits with 1 on an invalid file.

    Parameters
    ----------
    directory
        Default: the registry's conversationsDir.
    """
    runtime = open_runtime()
    registry = registry_file.load_registry(runtime.home)
    result = import_directory(runtime.store, directory or registry.conversations_dir, registry.agent)
    if json:
        print_json_lines([vars(result)])
    else:
        for name, reason in result.problems.items():
            print_escaped(f"{name} was skipped: {reason}")
        print_escaped(f"{result.summary} from {format_count(result.files - len(result.problems), 'file')}.")
    return int(bool(result.problems))


def _parse_resume_time(text: str) -> datetime:
    for parse in (lambda: get_utc_now() + parse_duration(text), lambda: datetime.fromisoformat(text.strip())):
        try:
            return parse().astimezone()
        except ValueError, OverflowError:
            continue
    raise PulseError(f"{text!r} is neither a duration like 2h nor a time like 2027-01-15T09:00")


def _print_conversation(conversation: Conversation, *, json: bool) -> None:
    if json:
        print_json_lines([conversation.model_dump(mode="json", exclude={"rounds"}, exclude_none=True)])
        return
    fields = {
        "status": conversation.status,
        "rounds": conversation.round_count,
        "created": format_wire_time(conversation.created_at),
        "between": ",".join(conversation.participants),
        "resumes": conversation.resume_at and format_wire_time(conversation.resume_at),
        "reason": conversation.resume_reason,
    }
    pairs = (f"{key}={value}" for key, value in fields.items() if value is not None)
    print_escaped("  ".join([conversation.conversation_id, *pairs]))
