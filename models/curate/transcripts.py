"""Parses a Claude Code transcript of any size into a bounded excerpt. The format is not stable."""

import json
import re
from collections import deque
from collections.abc import Callable, Container, Iterator
from contextlib import suppress
from datetime import datetime
from hashlib import sha256
from typing import Any, BinaryIO, NamedTuple, cast

from pydantic_core import from_json

from ..common.masking import mask_secrets, remove_partial_word
from ..common.text import format_count, truncate_text

MAX_LINE_BYTES = 1_000_000
"""A longer line contains an image or tool output, and only its start is parsed."""
MAX_TURN_LENGTH = 1500
MAX_HEAD_LENGTH, MAX_MIDDLE_LENGTH, MAX_TAIL_LENGTH = 4000, 8000, 12_000
"""The character budgets of an excerpt. The tail is largest: most decisions and open items are there."""
MIN_SESSION_LENGTH = 80

_MASKING_MARGIN = 3000
"""Extra characters kept until a turn is masked, because a truncated secret may not be recognized."""
_TURN_OVERHEAD = 50
"""Characters reserved for the role label and the marker of omitted turns."""
_NON_MESSAGE_FLAGS = ("isMeta", "isCompactSummary", "isSidechain", "isApiErrorMessage")
_INJECTED_TAGS = re.compile(
    r"<(system-reminder|(?:local-command|command|bash|ide)[-_]\w+|task-notification)>.*?(?:</\1>|\Z)",
    re.DOTALL,
)


class TranscriptTurn(NamedTuple):
    number: int
    role: str
    text: str
    fingerprint: str
    """Identifies copies of this turn in other transcripts. Empty if the turn has no id."""

    @property
    def length(self) -> int:
        return min(len(self.text), MAX_TURN_LENGTH) + _TURN_OVERHEAD


class TurnSample:
    """The first turns, the last turns, and evenly spaced turns in between."""

    def __init__(self) -> None:
        self.turn_count = 0
        self._head: list[TranscriptTurn] = []
        self._middle: list[TranscriptTurn] = []
        self._tail: deque[TranscriptTurn] = deque()
        self._tail_length = 0
        self._stride = 1

    def add_turn(self, role: str, text: str, fingerprint: str) -> None:
        if len(text) > MAX_TURN_LENGTH + _MASKING_MARGIN:
            text = remove_partial_word(text[: MAX_TURN_LENGTH + _MASKING_MARGIN])
        turn = TranscriptTurn(self.turn_count, role, text, fingerprint)
        self.turn_count += 1
        if not self._tail and sum(item.length for item in self._head) + turn.length <= MAX_HEAD_LENGTH:
            self._head.append(turn)
            return
        self._tail.append(turn)
        self._tail_length += turn.length
        while self._tail_length > MAX_TAIL_LENGTH:
            self._tail_length -= self._tail[0].length
            self._sample_middle(self._tail.popleft())

    def _sample_middle(self, turn: TranscriptTurn) -> None:
        if turn.number % self._stride == 0:
            self._middle.append(turn)
            while sum(item.length for item in self._middle) > MAX_MIDDLE_LENGTH:
                # An even stride would keep only one of two alternating roles.
                self._stride *= 3
                self._middle = [item for item in self._middle if item.number % self._stride == 0]

    @property
    def turns(self) -> list[TranscriptTurn]:
        return [*self._head, *self._middle, *self._tail]

    @property
    def has_enough_content(self) -> bool:
        has_reply = any(item.role == "assistant" for item in self.turns)
        return has_reply and sum(len(item.text) for item in self.turns) >= MIN_SESSION_LENGTH

    def format_text(self) -> str:
        """Return the turns with secrets masked, within the sum of the three character budgets."""
        lines: list[str] = []
        expected = 0
        for turn in self.turns:
            if gap := turn.number - expected:
                lines.append(f"[{format_count(gap, 'turn')} omitted]")
            text = truncate_text(mask_secrets(turn.text), turn.length - _TURN_OVERHEAD + 10)
            lines.append(f"{turn.role.upper()}: {text}")
            expected = turn.number + 1
        return "\n\n".join(lines)


class TranscriptExcerpt:
    """The user and assistant messages of a transcript, without tool calls, tool output or thinking."""

    def __init__(
        self,
        stream: BinaryIO,
        known_fingerprints: Container[str] = (),
        is_excluded: Callable[[str], bool] = lambda directory: False,
    ) -> None:
        """Read `stream` from its current offset. `known_fingerprints` identifies summarized turns."""
        self.sample = TurnSample()
        self.directory = self.branch = self._timestamp = ""
        self.is_excluded = False
        self.read_to = stream.tell()
        last_directory = ""
        for record in self._read_records(stream):
            if (directory := _get_string(record, "cwd")) and directory != last_directory:
                self.directory, last_directory = self.directory or directory[:1000], directory
                self.is_excluded |= is_excluded(directory[:1000])
            if message := _extract_message(record):
                self._add_message(record, *message, known_fingerprints)

    @property
    def ended_at(self) -> datetime | None:
        with suppress(ValueError):
            timestamp = datetime.fromisoformat(self._timestamp)
            return timestamp if timestamp.tzinfo and 1970 < timestamp.year < 9999 else None

    def _add_message(self, record: dict[str, Any], role: str, text: str, known: Container[str]) -> None:
        uuid = _get_string(record, "uuid")
        fingerprint = uuid and sha256(f"{uuid}{text[:200]}".encode(errors="replace")).hexdigest()[:16]
        if fingerprint and fingerprint in known:
            # A resumed or forked session may start with a copy of its history. Discard up to this turn.
            self.sample = TurnSample()
            return
        self.sample.add_turn(role, text, fingerprint)
        self.branch = _get_string(record, "gitBranch")[:200] or self.branch
        self._timestamp = _get_string(record, "timestamp") or self._timestamp

    def _read_records(self, stream: BinaryIO) -> Iterator[dict[str, Any]]:
        while first_chunk := stream.readline(MAX_LINE_BYTES):
            last_chunk = first_chunk
            while len(last_chunk) == MAX_LINE_BYTES and not last_chunk.endswith(b"\n"):
                last_chunk = stream.readline(MAX_LINE_BYTES)
            record: object = None
            with suppress(ValueError, RecursionError):
                line = first_chunk.decode("utf-8-sig", errors="replace")
                is_whole = last_chunk is first_chunk
                record = json.loads(line) if is_whole else from_json(line, allow_partial="trailing-strings")
            if record is not None or last_chunk.endswith(b"\n"):  # otherwise the line is still being written
                self.read_to = stream.tell()
            if isinstance(record, dict):
                yield record


def _extract_message(record: dict[str, Any]) -> tuple[str, str] | None:
    message, attachment = record.get("message"), record.get("attachment")
    # In a truncated line, `type` may be missing.
    role = _get_string(record, "type") or _get_string(message, "role")
    content = _get_field(message, "content")
    if _is_queued_prompt(attachment):
        role, content = "user", _get_field(attachment, "prompt")
    if role not in ("user", "assistant") or any(map(record.get, _NON_MESSAGE_FLAGS)):
        return None
    blocks = cast(list[object], content) if isinstance(content, list) else []
    texts = [_get_string(block, "text") for block in blocks if _get_string(block, "type") == "text"]
    text = _INJECTED_TAGS.sub("", content if isinstance(content, str) else "\n".join(texts)).strip()
    return (role, text) if text else None


def _is_queued_prompt(attachment: object) -> bool:
    """Return whether the user typed `attachment` during a turn. Tasks and peers queue messages too."""
    return (
        _get_string(attachment, "type") == "queued_command"
        and _get_string(attachment, "commandMode") in ("", "prompt")
        and _get_string(_get_field(attachment, "origin"), "kind") in ("", "human")
        and not _get_field(attachment, "isMeta")
    )


def _get_field(record: object, key: str) -> object:
    return cast(dict[str, object], record).get(key) if isinstance(record, dict) else None


def _get_string(record: object, key: str) -> str:
    return value if isinstance(value := _get_field(record, key), str) else ""
