"""The processing progress of each transcript, and the generated session notes."""

from collections.abc import Sequence
from datetime import datetime, timedelta

import sqlalchemy as sa

from ..models.curate.settings import SessionNote, TranscriptProgress
from .database import row_leases, schema
from .database.connection import Db
from .database.key_value import StateKey
from .database.schema import UtcDateTime, build_insert, load_all, metadata, to_row, upsert_rows

FIRST_RUN = StateKey("curate/first run", datetime)

transcripts = sa.Table(
    "transcripts",
    metadata,
    sa.Column("transcript", sa.String, primary_key=True),
    sa.Column("size", sa.BigInteger, nullable=False),
    sa.Column("read_to", sa.BigInteger, nullable=False),
    sa.Column("attempts", sa.Integer, nullable=False),
    *row_leases.build_lease_columns(),
)
session_notes = sa.Table(
    "session_notes",
    metadata,
    schema.build_id_column(),
    sa.Column("transcript", sa.String, nullable=False),
    sa.Column("project", sa.String, nullable=False, index=True),
    sa.Column("directory", sa.String, nullable=False),
    sa.Column("branch", sa.String, nullable=False),
    sa.Column("ended_at", UtcDateTime, nullable=False),
    sa.Column("takeaways", sa.JSON, nullable=False),
    sa.Column("turns", sa.Integer, nullable=False),
    sa.Column("turns_left_out", sa.Integer, nullable=False),
    sa.Column("path", sa.String, nullable=False),
    sa.Column("fingerprints", sa.JSON, nullable=False),
)
_NOTES_QUERY = sa.select(*(session_notes.c[name] for name in SessionNote.model_fields)).order_by(
    session_notes.c.ended_at, session_notes.c.id
)


def load_progress(db: Db) -> dict[str, TranscriptProgress]:
    return {row.transcript: row for row in load_all(db, TranscriptProgress, transcripts.select())}


def claim_transcript(db: Db, expected: TranscriptProgress, now: datetime, lease: timedelta) -> bool:
    """Lease the transcript. Return False if it is already leased or its progress differs from `expected`."""
    row_leases.release_dead_leases(db, transcripts)
    db.execute(build_insert(db, transcripts).on_conflict_do_nothing(), to_row(expected))
    unchanged = (transcripts.c[name] == value for name, value in to_row(expected).items())
    statement = transcripts.update().where(*unchanged, row_leases.is_unclaimed(transcripts, now))
    return bool(db.execute(statement.values(row_leases.build_lease(now, lease))).rowcount)


def release_transcript(db: Db, progress: TranscriptProgress) -> None:
    upsert_rows(db, transcripts, [to_row(progress) | row_leases.UNCLAIMED])


def add_note(db: Db, note: SessionNote, fingerprints: Sequence[str]) -> None:
    db.execute(session_notes.insert(), to_row(note) | {"fingerprints": fingerprints})


def get_turn_fingerprints(db: Db, directory: str) -> set[str]:
    """Return the fingerprints of the summarized turns of all transcripts in `directory`."""
    in_directory = session_notes.c.transcript.startswith(f"{directory}/", autoescape=True)
    return set[str]().union(*db.scalars(sa.select(session_notes.c.fingerprints).where(in_directory)))


def get_session_directory(db: Db, transcript: str) -> str | None:
    """Return the session's initial directory, if it has a note. It may have resumed in a subdirectory."""
    query = sa.select(session_notes.c.directory).where(session_notes.c.transcript == transcript)
    return db.scalar(query.limit(1))


def get_project_names(db: Db) -> dict[str, str]:
    """Return the project names by directory."""
    query = sa.select(session_notes.c.directory, session_notes.c.project).distinct()
    return {row.directory: row.project for row in db.execute(query)}


def list_project_notes(db: Db, project: str) -> list[SessionNote]:
    """Return the notes of `project`, oldest first."""
    return load_all(db, SessionNote, _NOTES_QUERY.where(session_notes.c.project == project))


def list_unwritten_notes(db: Db) -> list[SessionNote]:
    return load_all(db, SessionNote, _NOTES_QUERY.where(session_notes.c.path == ""))


def mark_written(db: Db, note: SessionNote) -> None:
    db.execute(session_notes.update().where(session_notes.c.id == note.id).values(path=note.path))
