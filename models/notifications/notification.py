"""Messages, and the notifications that carry them through the outbox."""

from datetime import datetime
from enum import StrEnum
from typing import Annotated
from urllib.parse import quote

from pydantic import AfterValidator, StringConstraints

from ..checks.readings import Status
from ..common.base import Model
from ..common.masking import Masked

MAX_ACTION_BYTES = 64
"""Telegram's limit for `callback_data`."""
MAX_URL_LENGTH = 500
"""Fits one Slack text element even if every character is escaped."""

_SYMBOLS = {
    Status.OK: "✅",
    Status.WARN: "🟡",
    Status.UNKNOWN: "❓",
    Status.ERROR: "🟠",
    Status.CRITICAL: "🔴",
}


class MessageSection(Model):
    """One section of a message. All fields are plain text, never markup."""

    heading: Masked = ""
    text: Masked = ""
    quote: Masked = ""
    """Rendered in a monospace font."""
    is_about_action: bool = False
    """Whether it has an action's offer or result, which a peer must not receive."""


def _validate_action(action: str) -> str:
    if not 0 < len(action.encode()) <= MAX_ACTION_BYTES:
        raise ValueError(f"action must be 1 to {MAX_ACTION_BYTES} bytes long")
    return action


class Button(Model):
    label: Annotated[Masked, StringConstraints(pattern=r"\S")]
    action: Annotated[str, AfterValidator(_validate_action)]
    """The payload that the service returns when the button is pressed."""


def _normalize_url(raw_url: str) -> str:
    """Percent-encode characters that are markup. Drop an unusable URL, so that its message is still sent."""
    url = quote(raw_url.strip(), safe="%/:?#[]@!$&'()*+,;=", errors="replace")
    return url if url.lower().startswith(("https://", "http://")) and len(url) <= MAX_URL_LENGTH else ""


class Message(Model):
    title: Masked
    severity: Status | None = None
    """None if the message reports neither a failure nor a recovery."""
    sections: tuple[MessageSection, ...] = ()
    footer: Masked = ""
    url: Annotated[Masked, AfterValidator(_normalize_url)] = ""
    """An HTTP or HTTPS link to the details, rendered at the end of the last part."""
    buttons: tuple[Button, ...] = ()
    """Attached to the last part, on services that support buttons."""

    @property
    def headline(self) -> str:
        """The title on one line, after the symbol of its severity."""
        symbol = _SYMBOLS[self.severity] if self.severity else ""
        return " ".join(f"{symbol} {self.title}".split()) or "Pulse"

    def with_footnote(self, note: str) -> Message:
        return self.model_copy(update={"footer": f"{self.footer}\n{note}".strip()})

    def with_section(self, section: MessageSection) -> Message:
        return self.model_copy(update={"sections": (*self.sections, section)})

    def without_actions(self) -> Message:
        sections = tuple(section for section in self.sections if not section.is_about_action)
        return self.model_copy(update={"sections": sections})

    def to_plain_text(self) -> str:
        fields = ((section.heading, section.text, section.quote) for section in self.sections)
        blocks = ("\n".join(filter(None, texts)) for texts in fields)
        return "\n\n".join(filter(None, (self.title, *blocks, self.footer, self.url)))


class Purpose(StrEnum):
    ALERT = "alert"
    """Fails over to another channel when its channel is down."""
    FOLLOW_UP = "addendum"
    """A diagnosis that arrived after its alert was sent."""
    UPDATE = "update"
    """Later members of an incident. It edits the alert's post, or else is a reply or is dropped."""
    BRIEFING = "briefing"
    """May contain private data, so it never fails over."""
    REPLY = "reply"


ACTION_REPORT_PREFIX = "action/"
"""Starts the key of a notification that only reports an action's result."""
AMENDMENTS = (Purpose.FOLLOW_UP, Purpose.UPDATE)
"""The purposes of the notifications that add sections to their parent."""


class NotificationState(StrEnum):
    PENDING = "pending"
    SENT = "sent"
    FAILED = "failed"
    DROPPED = "dropped"


class Notification(Model):
    """One message for one channel."""

    key: str
    """Deduplication key: a duplicate is dropped on the same channel, and is a copy on another."""
    channel: str
    purpose: Purpose
    message: Message
    created_at: datetime
    not_before: datetime
    checks: tuple[str, ...] = ()
    """The checks or deployments that it concerns, for `pulse why`."""
    incident_ids: tuple[int, ...] = ()
    """Later notifications for these incidents are posted in its thread."""
    wake_id: int | None = None
    """The id of the diagnosis request that it waits for, until `not_before`."""
    parent_id: int | None = None
    """The notification that it amends, or in whose thread it is posted."""
    failover_from: str = ""
    """The original channel, if this is a failover copy."""
    address: str = ""
    """Another conversation on the same service, such as a direct message. Empty for the default one."""
    thread: str = ""
    """The id of the post to reply to."""

    id: int = 0
    state: NotificationState = NotificationState.PENDING
    attempts: int = 0
    post_ids: tuple[str, ...] = ()
    """The service's id of each part that has been posted, so that a retry does not repeat it."""
    error: Masked = ""
    sent_at: datetime | None = None

    def with_follow_up(self, follow_up: Notification) -> Notification:
        sections = (*self.message.sections, *follow_up.message.sections)
        return self.model_copy(update={"message": self.message.model_copy(update={"sections": sections})})


class ChannelHealth(Model):
    channel: str
    pending: int = 0
    oldest_pending: datetime | None = None
    error: str = ""
    """The error of the last attempt. A successful attempt clears it."""
    permanent: bool = False
    last_sent: datetime | None = None
