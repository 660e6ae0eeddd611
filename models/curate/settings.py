"""The `[curate]` settings, the processing progress of a transcript, and session notes."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from datetime import datetime
from fnmatch import fnmatch
from itertools import chain, product
from pathlib import Path, PurePosixPath
from typing import Annotated, Self

from pydantic import BeforeValidator, Field

from ..common.base import ConfigSection, Model, coerce_to_list
from ..common.masking import Masked
from ..common.text import truncate_text
from ..common.times import DAY, HOUR, Duration
from ..schedules.schedule import Cron

MAX_ATTEMPTS = 3
MAX_ITEMS, MAX_ITEM_LENGTH = 12, 600

_LABELLED_LINE = re.compile(
    r"[\W\d_]*(title|summary|decision|lesson|open)(?:s|[ _]ends?)?[*_ ]*(?::[*_ ]*(.*))?", re.IGNORECASE
)
_EMPTY_VALUE = re.compile(r"\W*(none|n/a|nothing)?\W*", re.IGNORECASE)


class CurateSettings(ConfigSection):
    transcripts: Path | None = None
    """Claude Code's `projects` directory. Default: the one in `CLAUDE_CONFIG_DIR`, or in `~/.claude`."""
    exclude: Annotated[tuple[str, ...], BeforeValidator(coerce_to_list)] = ()
    """Directory names, paths or globs. A session that ran in or below one is never sent to the LLM."""
    idle: Duration = 2 * HOUR
    """How long a transcript must be unchanged to count as finished."""
    look_back: Duration = 7 * DAY
    """Sessions that ended more than this long before the first run are skipped."""
    max_calls_per_day: Annotated[int, Field(ge=1)] = 20
    """The maximum number of LLM calls per day."""
    cron: Cron = "30 22 * * *"
    """The schedule. The default is late, to use the budget left by the day's other routine calls."""

    def is_excluded(self, directory: str) -> bool:
        path = PurePosixPath(_normalize_path(directory))
        variants = chain.from_iterable(map(_expand_exclusion, self.exclude))
        patterns = [_normalize_path(variant).rstrip("/") for variant in variants]
        return any(
            fnmatch(ancestor, pattern) or fnmatch(ancestor, f"*/{pattern}")
            for ancestor, pattern in product(map(str, (path, *path.parents)), patterns)
        )


def _expand_exclusion(exclusion: str) -> Iterator[str]:
    """Yield every interpretation of `exclusion`, because a missed match discloses a session irreversibly."""
    path = os.path.normpath(os.path.expanduser(os.path.expandvars(exclusion)))  # noqa: PTH111 (Path raises)
    # Claude Code records resolved paths, and a directory name may contain literal brackets.
    for variant in (path, os.path.realpath(path)) if path.startswith("/") else (path,):
        yield from (variant, variant.replace("[", "[[]"))


def _normalize_path(path: str) -> str:
    """Return `path` in lowercase NFC. macOS may store accented characters decomposed."""
    return unicodedata.normalize("NFC", path).lower()


class TranscriptProgress(Model):
    transcript: str
    """`DIRECTORY/SESSION_ID`."""
    size: int = 0
    """The file size when it was last processed."""
    read_to: int = 0
    """The byte offset up to which the transcript is summarized or needs no note."""
    attempts: int = 0
    """The failed, possibly billed LLM calls for the next part."""


class SessionSummary(Model):
    title: Masked = ""
    summary: Masked = ""
    decisions: tuple[Masked, ...] = ()
    lessons: tuple[Masked, ...] = ()
    open_ends: tuple[Masked, ...] = ()

    @classmethod
    def parse_reply(cls, reply: str) -> Self:
        """Parse labelled lines, which unlike JSON survive truncation. Unlabelled text is the summary."""
        by_label: dict[str, list[str]] = defaultdict(list)
        label = "summary"
        for line in reply.splitlines():
            if match := _LABELLED_LINE.fullmatch(line.strip()):
                label, line = match[1].lower(), match[2] or ""
            if not _EMPTY_VALUE.fullmatch(line):
                by_label[label].append(re.sub(r"^[-*•] +", "", line.strip()))
                label = "summary" if label == "title" else label

        def get_items(label: str) -> tuple[str, ...]:
            items = list(dict.fromkeys(by_label[label]))[:MAX_ITEMS]
            return tuple(truncate_text(item, MAX_ITEM_LENGTH) for item in items)

        return cls(
            title=truncate_text(next(iter(by_label["title"]), ""), 80),
            summary=truncate_text(" ".join(by_label["summary"]), 4000),
            decisions=get_items("decision"),
            lessons=get_items("lesson"),
            open_ends=get_items("open"),
        )


class SessionNote(Model):
    """The summary of a session, or of the part that was appended after it was resumed."""

    transcript: str
    project: str
    """The name of the project note, which is unique for each directory."""
    directory: Masked
    branch: Masked
    ended_at: datetime
    takeaways: SessionSummary
    turns: int
    turns_left_out: int

    id: int = 0
    path: str = ""
    """Relative to the vault. Empty until the note is written."""
