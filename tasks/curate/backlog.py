"""Finds the finished transcripts that have unprocessed content."""

import os
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

from ...models.common.base import PulseError
from ...models.common.times import get_utc_now
from ...models.curate.settings import CurateSettings, TranscriptProgress
from ...models.curate.transcripts import TranscriptExcerpt
from ...store import Store, curate
from ..runtime.context import Runtime


@dataclass(frozen=True)
class SessionTranscript:
    file: Path
    size: int
    changed_at: datetime
    progress: TranscriptProgress

    @property
    def start_offset(self) -> int:
        """The offset to read from. It is 0 for a rewritten file, where fingerprints identify old turns."""
        return self.progress.read_to if self.size >= self.progress.size else 0

    def read_excerpt(self, store: Store, settings: CurateSettings) -> TranscriptExcerpt:
        """Read the part of the transcript that has no note yet."""
        with store.read_transaction() as db:
            fingerprints = curate.get_turn_fingerprints(db, self.progress.transcript.partition("/")[0])
        with self.file.open("rb") as stream:
            stream.seek(self.start_offset)
            return TranscriptExcerpt(stream, fingerprints, settings.is_excluded)


@dataclass
class TranscriptBacklog:
    due: list[SessionTranscript] = field(default_factory=list[SessionTranscript])
    """Oldest first, because Claude Code deletes old transcripts. Those with failed attempts come last."""
    active_count: int = 0
    expired_count: int = 0


def scan_transcripts(runtime: Runtime, settings: CurateSettings, dry_run: bool) -> TranscriptBacklog:
    """Return the backlog. Raise `PulseError` if the transcript directory is missing or unreadable."""
    default_path = Path(os.environ.get("CLAUDE_CONFIG_DIR") or "~/.claude", "projects")
    directory = runtime.home.resolve_path(settings.transcripts or default_path)
    if not (os.access(directory, os.R_OK | os.X_OK) and directory.is_dir()):
        raise PulseError(f"there is no folder {directory} that Pulse can read; set curate.transcripts")
    now = get_utc_now()
    with runtime.store.write_transaction() as db:
        # `look_back` counts from the first run, so that transcripts deferred by the budget do not expire.
        first_run = curate.FIRST_RUN.get(db) or now
        if not dry_run:
            curate.FIRST_RUN.put(db, first_run)
        progress = curate.load_progress(db)
    backlog = TranscriptBacklog()
    for file in _list_transcript_files(directory):
        with suppress(FileNotFoundError):
            stat_result = file.stat()
            name = os.fsencode(f"{file.parent.name}/{file.stem}").decode(errors="replace")
            previous = progress.get(name) or TranscriptProgress(transcript=name)
            changed_at = datetime.fromtimestamp(stat_result.st_mtime, UTC)
            if stat_result.st_size == previous.size:
                continue
            if changed_at < first_run - settings.look_back:
                backlog.expired_count += 1
            elif now - changed_at < settings.idle:
                backlog.active_count += 1
            else:
                backlog.due.append(SessionTranscript(file, stat_result.st_size, changed_at, previous))
    backlog.due.sort(key=lambda due: (due.progress.attempts, due.changed_at, due.file))
    return backlog


def _list_transcript_files(directory: Path) -> list[Path]:
    """List the transcripts. `directory` may be `projects`, its parent, or the directory of one project."""
    if (directory / "projects").is_dir():
        directory /= "projects"
    files = [*directory.glob("*.jsonl"), *directory.glob("*/*.jsonl")]
    return [file for file in files if not file.name.startswith("agent-") and file.is_file()]
