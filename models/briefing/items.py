"""The items that collectors return: events, mail, tasks and notes."""

import hashlib
import unicodedata
from datetime import date, datetime
from typing import Annotated, Literal

from pydantic import AfterValidator, AwareDatetime, BeforeValidator

from ..common.base import Model, normalize_case
from ..common.masking import mask_prefix, mask_secrets
from ..common.text import truncate_text

ItemKind = Literal["event", "mail", "task", "note"]
Priority = Literal["low", "normal", "high", "urgent"]

MAX_ID_LENGTH = 200


def compute_id(*parts: object) -> str:
    """Return a short hash of `parts`, which must be stable from day to day."""
    text = unicodedata.normalize("NFC", "\0".join(map(str, parts)))
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]


def _normalize_id(raw_id: str) -> str:
    """Hash an unusable id, since truncating or masking it could make two ids equal."""
    is_usable = len(raw_id) <= MAX_ID_LENGTH and raw_id.isprintable() and mask_secrets(raw_id) == raw_id
    return raw_id if is_usable else compute_id(raw_id)


def _limit_line(limit: int) -> AfterValidator:
    def normalize_text(text: str) -> str:
        return truncate_text(" ".join(mask_prefix(text, limit).split()), limit)

    return AfterValidator(normalize_text)


def _sanitize_url(url: str) -> str:
    url = url.strip()
    is_valid = len(url) <= 2000 and url.isprintable() and " " not in url and mask_secrets(url) == url
    return url if is_valid and url.lower().startswith(("https://", "http://")) else ""


class BriefingItem(Model):
    """An item with untrusted text. Each text field is masked, on one line, and of bounded length."""

    id: Annotated[str, AfterValidator(_normalize_id)]
    """Unique within its collector and stable across days. Each occurrence of an event has its own."""
    kind: Annotated[ItemKind, BeforeValidator(normalize_case)]
    title: Annotated[str, _limit_line(300)]
    detail: Annotated[str, _limit_line(500)] = ""
    who: Annotated[str, _limit_line(200)] = ""
    """The sender, organizer or assignee."""
    where: Annotated[str, _limit_line(200)] = ""
    """The room, the mail folder, the list or the file."""
    url: Annotated[str, AfterValidator(_sanitize_url)] = ""
    start: AwareDatetime | None = None
    """When an event starts, or when a mail was received."""
    end: AwareDatetime | None = None
    """Exclusive. An all-day event runs from midnight to midnight in the briefing's zone."""
    all_day: bool = False
    busy: bool = True
    """False for an event that is marked free, which conflicts with nothing."""
    due: date | None = None
    priority: Annotated[Priority, BeforeValidator(normalize_case)] = "normal"
    """Flagged or important mail is `high`."""
    bulk: bool = False
    """Whether it is mailing-list or automated mail."""

    def is_in_range(self, start: datetime, end: datetime) -> bool:
        """Return whether the item overlaps [`start`, `end`). An event can have zero duration."""
        if self.start is None:
            return False
        return self.start < end and (self.start >= start or (self.end or self.start) > start)


def get_due_sort_key(item: BriefingItem) -> date:
    """Sort undated items last, so that a limit drops them first."""
    return item.due or date.max


class CollectorOutput(Model):
    items: tuple[BriefingItem, ...] = ()
    warnings: tuple[Annotated[str, _limit_line(300)], ...] = ()
    """What was omitted and why. The briefing shows these, so that the items are not read as complete."""
