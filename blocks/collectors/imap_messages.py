"""Converts IMAP FETCH responses to items."""

import email
import email.policy
import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime
from email.message import EmailMessage
from email.utils import parsedate_to_datetime
from html.parser import HTMLParser
from typing import NamedTuple

from ...models.briefing.items import BriefingItem, compute_id

HEADERS = (
    "FROM SUBJECT DATE MESSAGE-ID IMPORTANCE X-PRIORITY LIST-ID LIST-UNSUBSCRIBE PRECEDENCE AUTO-SUBMITTED"
    " CONTENT-TYPE CONTENT-TRANSFER-ENCODING"
)
MAX_HEADER_BYTES = 16_384
MAX_PREVIEW_BYTES = 16_384

_UID = re.compile(rb"\bUID (\d+)")
_INTERNAL_DATE = re.compile(rb'INTERNALDATE " ?(\d\d?)-(\w{3})-([^"]+)"')
_NEXT_MESSAGE = re.compile(rb"\d+ \(")
_MAX_FIELD_LENGTH = 2000
"""The standard library's parser takes superlinear time on a long header."""


class FetchResponse(NamedTuple):
    attributes: bytes
    data: bytes


def group_by_uid(lines: Iterable[bytes | tuple[bytes, bytes] | None]) -> dict[int, FetchResponse]:
    """Handle attributes before or after the data, and unsolicited flag updates for other messages."""
    messages: list[FetchResponse] = []
    for line in filter(None, lines):
        attributes, data = line if isinstance(line, tuple) else (line, b"")
        if messages and not _NEXT_MESSAGE.match(attributes):
            previous = messages.pop()
            attributes, data = previous.attributes + attributes, previous.data + data
        messages.append(FetchResponse(attributes, data))
    requested = (message for message in messages if b"BODY[" in message.attributes.upper())
    return {int(uid[1]): message for message in requested if (uid := _UID.search(message.attributes))}


def build_mail_item(head: FetchResponse, preview: str, folder: str) -> BriefingItem:
    message = email.message_from_bytes(head.data.rstrip() + b"\r\n\r\n")
    headers = {name.lower(): value for name, value in reversed(list(message.raw_items()))}
    received_at = _parse_internal_date(head.attributes)
    sender, subject = _decode_header(headers.get("from", "")), _decode_header(headers.get("subject", ""))
    is_important = (
        rb"\flagged" in head.attributes.lower()
        or headers.get("importance", "").strip().lower() == "high"
        or headers.get("x-priority", "").strip().startswith(("1", "2"))
    )
    is_bulk = (
        bool({"list-id", "list-unsubscribe"} & headers.keys())
        or headers.get("precedence", "").strip().lower() in ("bulk", "list", "junk")
        or headers.get("auto-submitted", "no").strip().lower() != "no"
    )
    # The UID changes with the folder, so it is only a fallback. Some devices reuse one Message-ID.
    message_id = headers.get("message-id") or (received_at, _UID.findall(head.attributes))
    return BriefingItem(
        id=compute_id(message_id, headers.get("date"), sender, subject),
        kind="mail",
        title=subject.strip() or "(no subject)",
        detail=preview,
        who=sender.replace('"', ""),
        where=folder,
        start=received_at,
        priority="high" if is_important else "normal",
        bulk=is_bulk,
    )


def _parse_internal_date(attributes: bytes) -> datetime | None:
    """Return the server's receipt time. The Date header is controlled by the sender."""
    if match := _INTERNAL_DATE.search(attributes):
        with suppress(ValueError):
            return parsedate_to_datetime(b" ".join(match.groups()).decode().replace("-0000", "+0000"))
    return None


def _decode_header(header: str) -> str:
    """Decode as unstructured text, since the address parser raises for many real addresses."""
    return str(email.policy.default.header_fetch_parse("subject", header[:_MAX_FIELD_LENGTH]))


def extract_preview(head: bytes, text: bytes) -> str | None:
    """Return the visible text of the body `text`, or None if it cannot be decoded."""
    with suppress(Exception):
        if len(text) >= MAX_PREVIEW_BYTES:
            text = text.rpartition(b"\n")[0] or text  # base64 that ends mid-line cannot be decoded
        message = email.message_from_bytes(head.rstrip() + b"\r\n\r\n" + text, policy=email.policy.default)
        if not isinstance(body := message.get_body(("plain", "html")), EmailMessage):
            return ""
        content: str = body.get_content()
        if body.get_content_subtype() == "html":
            return _VisibleTextParser(content).text
        return " ".join(line for line in content.splitlines() if not line.startswith(">"))
    return None


class _VisibleTextParser(HTMLParser):
    _HIDDEN_TAGS = ("style", "script", "title")

    def __init__(self, html: str) -> None:
        super().__init__()
        self.text, self._is_visible = "", True
        self.feed(html)

    def handle_starttag(self, tag: str, attrs: object) -> None:
        self._is_visible = tag not in self._HIDDEN_TAGS
        self.text += " " if tag in ("p", "div", "br", "td", "li") else ""

    def handle_endtag(self, tag: str) -> None:
        self._is_visible = True

    def handle_data(self, data: str) -> None:
        self.text += data if self._is_visible else ""
