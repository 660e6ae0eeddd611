"""The terminal channel."""

import re
import sys
from datetime import datetime
from typing import ClassVar

lazy from rich.console import Console
lazy from rich.text import Text

from ...models.checks.readings import Status
from ...models.notifications.notification import Message
from .base import Channel, DeliveryError

_COLORS = {Status.OK: "green", Status.WARN: "yellow", Status.UNKNOWN: "magenta"}
# Control characters and bidirectional overrides.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


class TerminalChannel(Channel):
    """Prints messages on standard output."""

    _block_type_name = "Terminal Channel"
    _block_type_slug = "terminal-channel"

    has_threads: ClassVar[bool] = True

    def split_message(self, message: Message) -> list[Message]:
        return [message]

    def post_message(self, part: Message, thread: str | None = None) -> str:
        now = datetime.now().astimezone()
        try:
            encoding = sys.stdout.encoding or "utf-8"
            sys.stdout.write(_render_message(part, now).encode(encoding, "replace").decode(encoding))
            sys.stdout.flush()
        except (OSError, ValueError) as error:
            raise DeliveryError(f"failed to write to standard output: {error}") from None
        return now.isoformat()

    def verify_settings(self) -> str:
        return "standard output"


def _render_message(message: Message, now: datetime) -> str:
    text = Text(f"{now:%H:%M:%S} ")
    if severity := message.severity:
        text.append(f"{severity.upper()} ", f"bold {_COLORS.get(severity, 'red')}")
    text.append(" ".join(_replace_unprintable(message.title).split()), "bold")
    fields: list[tuple[str, str, str]] = []
    for section in message.sections:
        fields += [(section.heading, "  ", "bold"), (section.text, "  ", ""), (section.quote, "  | ", "cyan")]
    for content, margin, style in (*fields, (message.footer, "  ", "dim")):
        for line in _replace_unprintable(content).splitlines():
            text.append(f"\n{margin}{line}", style)
    if message.url:
        text.append("\n  ").append(message.url, f"link {message.url}")
    console = Console(soft_wrap=True)
    # Capture the output: rich exits the process if it prints to a closed pipe.
    with console.capture() as capture:
        console.print(text)
    return capture.get()


def _replace_unprintable(text: str) -> str:
    return _UNPRINTABLE.sub("\ufffd", text.replace("\r\n", "\n"))
