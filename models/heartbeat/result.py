"""The result of a heartbeat run, and the rules that skip one."""

import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime, tzinfo
from enum import StrEnum

from ..brain.errors import ModelCallError, ModelErrorReason
from ..common.base import Model
from ..common.run_result import RunResult
from ..common.times import DAY
from .settings import HeartbeatSettings

DEDUP_WINDOW = DAY

_COMMENT = re.compile(r"<!--(?:(?!<!--).)*?-->|^\[(?://|comment)\]: (?:#|<>)[^\n]*", re.DOTALL | re.MULTILINE)
_HEADING = re.compile(r"^[ \t]*#.*|^.+\n(?:={2,}|-{2,})[ \t]*$", re.MULTILINE)
_EMPTY_ITEM = re.compile(r"^[ \t]*+(?:\d++[.)]|[-*+] \[[xX]\]|```\w*)[ \t]*$", re.MULTILINE)
_DASH = re.compile(r"[\u2010-\u2015\u2212]")
_THOUSANDS_SEPARATOR = re.compile(r"(?<=\d),(?=\d{3}(?!\d))")
_TOKEN = re.compile(
    r"(?P<number>(?:(?<![\w.-])-?[$€£¥]?\.?)?\d++(?:[.,:/-]\d++)*+)|(?P<suffix>%|(?<=\w)#)|\S"
)


class SkipReason(StrEnum):
    """Why a run sent no notification."""

    OFF = "off"
    PAUSED = "paused"
    OUTSIDE_HOURS = "outside hours"
    EMPTY = "empty"
    UNCHANGED = "unchanged"
    NO_MODEL = "no model"
    BUDGET = "budget"
    BACKING_OFF = "backing off"
    OK = "ok"
    DUPLICATE = "duplicate"


@dataclass(frozen=True)
class HeartbeatResult(RunResult):
    event_type: str
    data: dict[str, object]

    @classmethod
    def from_skip(cls, reason: SkipReason, message: str, **data: object) -> HeartbeatResult:
        return cls(reason.capitalize(), message, "heartbeat.skip", {"reason": reason, **data})

    @classmethod
    def from_failure(cls, reason: ModelErrorReason, detail: str) -> HeartbeatResult:
        message = f"The heartbeat failed: {detail.rstrip('.')}."
        return cls("Failed", message, "heartbeat.error", {"reason": reason, "error": detail})

    @classmethod
    def from_model_error(cls, error: ModelCallError) -> HeartbeatResult:
        if error.reason in (SkipReason.NO_MODEL, SkipReason.BUDGET, SkipReason.BACKING_OFF, SkipReason.EMPTY):
            return cls.from_skip(SkipReason(error.reason.value), f"Skipped: {error}.")
        return cls.from_failure(error.reason, str(error))


class SentMessage(Model):
    """A notification from an earlier run."""

    sent_at: datetime
    text: str
    notification_id: int = 0


def check_active_hours(settings: HeartbeatSettings, now: datetime, zone: tzinfo) -> HeartbeatResult | None:
    hours = settings.active_hours
    if hours is None or hours.get_start_date(now, zone):
        return None
    zone = hours.timezone or zone
    window = f"{hours.start:%H:%M} to {hours.end:%H:%M}"
    message = f"Skipped: {now.astimezone(zone):%H:%M} in {zone} is outside the active hours, {window}."
    return HeartbeatResult.from_skip(SkipReason.OUTSIDE_HOURS, message)


def extract_instructions(prompt: str) -> str:
    """Return `prompt` without comments, or an empty string if only headings and empty list items remain."""
    text = _COMMENT.sub("", "\n".join(prompt.splitlines())).strip()
    return text if any(map(str.isalnum, _EMPTY_ITEM.sub("", _HEADING.sub("", text)))) else ""


def find_duplicate(text: str, sent_messages: Iterable[SentMessage], now: datetime) -> SentMessage | None:
    """Return the message within `DEDUP_WINDOW` that equals `text` but for case, spaces and punctuation."""
    recent = (sent for sent in sent_messages if now - sent.sent_at < DEDUP_WINDOW)
    tokens = _tokenize_text(text)
    return next((sent for sent in recent if _tokenize_text(sent.text) == tokens), None)


def _tokenize_text(text: str) -> list[str]:
    """Return the numbers, letters and symbols of `text`. A number keeps its sign and inner punctuation."""
    text = _THOUSANDS_SEPARATOR.sub("", _DASH.sub("-", unicodedata.normalize("NFKC", text).casefold()))
    return [match[0] for match in _TOKEN.finditer(text) if match.lastgroup or not _is_punctuation(match[0])]


def _is_punctuation(character: str) -> bool:
    return character in "`|" or unicodedata.category(character).startswith("P")
