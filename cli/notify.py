"""`pulse notify`."""

import re
import sys
from contextlib import redirect_stdout
from json import detect_encoding
from typing import Annotated

from cyclopts import Parameter

from ..models.common.base import PulseError
from ..models.common.times import SECOND, get_utc_now
from ..models.notifications.notification import NotificationState
from ..models.notifications.plain_message import MAX_TEXT_LENGTH
from ..store.notifications import outbox
from ..tasks.operations.notifications import queue_plain_message
from ..tasks.pool import is_served
from .common import JsonFlag, open_runtime, print_json, print_line
lazy from ..tasks.notifications.dispatcher import deliver_pending

SEND_TIMEOUT = 30 * SECOND
MAX_STDIN_BYTES = 16 * MAX_TEXT_LENGTH


def notify(
    *words: Annotated[str, Parameter(name="TEXT", allow_leading_hyphen=True)],
    title: str = "",
    severity: str = "",
    channel: str = "",
    key: str = "",
    json: JsonFlag = False,
) -> int:
    """Send a plain message, with no incident and no LLM call. It works with or without `pulse up`.

    Exits with 0 if the message was sent or Pulse will send it, 2 if it was rejected, and 3 if it is stored
    but Pulse is not running and it could not be sent now.

    Parameters
    ----------
    words
        The message, or - to read it from stdin.
    title
        Default: the first line of the text.
    severity
        ok, warn, error or critical. Only critical is sent during quiet hours.
    channel
        Default: the default channel.
    key
        An idempotency key. A message whose key was already used on the channel is not sent again.
    """
    if not words:
        raise PulseError("TEXT is required, as in `pulse notify Backup finished`; - reads it from stdin")
    for word in words:
        if re.fullmatch(r"--?[A-Za-z][\w-]*(=.*)?", word):  # TEXT accepts a leading hyphen, for lists
            raise PulseError(f"unknown option {word}; to send it as the text, pass it on stdin")
    text = _read_stdin() if words == ("-",) else " ".join(words)
    fields = {"text": text, "title": title, "severity": severity, "channel": channel, "key": key}
    runtime = open_runtime()
    queued = queue_plain_message(runtime, fields, now=get_utc_now(), by="the CLI")
    if is_unattended := not is_served(runtime):
        # The terminal channel writes to stdout, which --json reserves for data.
        with redirect_stdout(sys.stderr if json else sys.stdout):
            deliver_pending(runtime, SEND_TIMEOUT)
    with runtime.store.read_transaction() as db:
        notification = outbox.get_notification(db, queued.id)
    state, error = (notification.state, notification.error) if notification else (NotificationState.SENT, "")
    is_sent = state is NotificationState.SENT
    if json:
        fields = {key: value for key, value in queued._asdict().items() if key != "summary"}
        print_json([fields | {"state": state, "error": error}])
    else:
        print_line(f"Sent to {queued.channel}." if is_sent and not queued.is_duplicate else queued.summary)
    if is_sent or not is_unattended:
        return 0
    outcome = "it stays queued until Pulse runs" if state is NotificationState.PENDING else "it was abandoned"
    print(f"The message was not sent, and {outcome}{f': {error}' if error else '.'}", file=sys.stderr)
    return 3


def _read_stdin() -> str:
    content = sys.stdin.buffer.read(MAX_STDIN_BYTES + 1)
    if len(content) > MAX_STDIN_BYTES:
        raise PulseError(f"the text is longer than the limit of {MAX_TEXT_LENGTH:,} characters")
    return content.decode(detect_encoding(content), errors="replace")
