"""`pulse nag`"""

import sys
from datetime import datetime
from typing import Annotated

from cyclopts import App, Parameter

from ..models.common.times import format_timestamp, get_utc_now
from ..models.config.settings import Config
from ..models.nag.commitments import Commitment
from ..models.nag.due_dates import parse_due
from ..store import nag
from ..tasks.nag import commitments
from ..tasks.pool import is_deployed
from ..tasks.runtime.context import Runtime
from ..utils.pid_lock import get_running_pid
from .common import JsonFlag, console, open_runtime, print_json, print_table, sanitize_text

ACTOR = "the command line"

app = App(name="nag", help="Manage commitments and their reminders.", help_format="plaintext")


@app.command
def add(text: str, /, *, due: str, json: JsonFlag = False) -> None:
    """Add a commitment, or reschedule the open one that has the same text.

    Parameters
    ----------
    text
        The commitment's text.
    due
        The due date, such as friday, "tomorrow 3pm", "in 2 days", "15 jan" or 2027-01-15.
    """
    runtime, now = open_runtime(), get_utc_now()
    due_date = parse_due(due, now, runtime.config.timezone)
    with runtime.store.write_transaction() as db:
        added = commitments.add_commitment(db, text, due_date, now, by=ACTOR)
    _print_commitment(runtime, added, now, json=json)
    if not json and get_running_pid(runtime.home) is None and not is_deployed(runtime):
        print("Reminders are sent only while `pulse up` is running.", file=sys.stderr)


@app.command(name="list")
def list_commitments(*, all: Annotated[bool, Parameter(negative="")] = False, json: JsonFlag = False) -> None:
    """List the open commitments by due date.

    Parameters
    ----------
    all
        Include completed commitments.
    """
    runtime, now = open_runtime(), get_utc_now()
    config, zone = runtime.config, runtime.config.timezone
    with runtime.store.read_transaction() as db:
        entries = nag.list_open(db) + (nag.list_done(db) if all else [])

    def format_row(commitment: Commitment) -> tuple[str, ...]:
        next_text = ""
        if next_at := commitments.get_reminder_time(config, commitment):
            next_text = format_timestamp(max(next_at, now), now, zone)
            next_text += " (snoozed)" if commitment.snoozed_until else ""
        status = "done" if commitment.done_at else commitment.format_status(now, zone)
        return str(commitment.id), commitment.text, commitment.format_date(zone), status, next_text

    if json:
        print_json(_serialize_commitment(config, commitment) for commitment in entries)
    elif entries:
        print_table(("#", "Commitment", "Due", "Status", "Next reminder"), map(format_row, entries))
    else:
        console.print('No commitment is open. Add one with `pulse nag add "send the contract" --due friday`.')


@app.command
def done(which: str, /, *, json: JsonFlag = False) -> None:
    """Mark a commitment as done, which ends its reminders.

    Parameters
    ----------
    which
        The commitment's number, or part of its text.
    """
    runtime, now = open_runtime(), get_utc_now()
    with runtime.store.write_transaction() as db:
        finished = commitments.complete_commitment(db, commitments.find_commitment(db, which), now, by=ACTOR)
    _print_commitment(runtime, finished, now, json=json)


@app.command
def snooze(
    which: str, /, until: Annotated[str, Parameter(alias="--for")] = "", *, json: JsonFlag = False
) -> None:
    """Postpone a commitment's next reminder, without changing its due date.

    Parameters
    ----------
    which
        The commitment's number, or part of its text.
    until
        A duration such as 2h, a date such as monday, or off. Default: tomorrow morning.
    """
    runtime, now = open_runtime(), get_utc_now()
    with runtime.store.write_transaction() as db:
        commitment, zone = commitments.find_commitment(db, which), runtime.config.timezone
        snoozed = commitments.snooze_commitment(db, commitment, until, now, zone, by=ACTOR)
    _print_commitment(runtime, snoozed, now, json=json)


def _print_commitment(runtime: Runtime, commitment: Commitment, now: datetime, *, json: bool) -> None:
    if json:
        print_json([_serialize_commitment(runtime.config, commitment)])
        return
    with runtime.store.read_transaction() as db:
        confirmation = commitments.format_confirmation(db, runtime.config, commitment, now)
    console.print(sanitize_text(confirmation), soft_wrap=True)


def _serialize_commitment(config: Config, commitment: Commitment) -> dict[str, object]:
    next_reminder = commitments.get_reminder_time(config, commitment)
    return {"id": commitment.id, **commitment.model_dump(), "next_reminder": next_reminder}
