"""The candidate causes of a failure, and their form in notifications and prompts."""

import json
from collections.abc import Callable
from datetime import datetime
from enum import StrEnum
from hashlib import sha256
from typing import Annotated, Self

from pydantic import AfterValidator

from ..alerts.alert import SELF_CHECK_NAME
from ..common.base import Model
from ..common.masking import Masked
from ..common.text import format_count, truncate_text
from ..common.times import SECOND, format_duration
from ..notifications.notification import MessageSection
from .magnitudes import SYMPTOM_MAGNITUDE

MIN_CAUSE_SCORE, MIN_NOTIFIED_SCORE = 0.25, 0.1
MAX_HEADLINE_LENGTH, MAX_SUMMARY_LENGTH, MAX_DETAIL_LENGTH = 100, 300, 800
MAX_FURTHER_LINES, MAX_NOTIFIED_HEALTHY = 4, 5
CAUSE_HEADING, EVIDENCE_HEADING = "Probable cause", "Evidence"
NO_CAUSE_TEXT = "No probable cause was found beyond the failure itself."


class CandidateKind(StrEnum):
    FAILURE = "failure"
    LOG_ERROR = "log_error"
    UNUSUAL_LINE = "unusual_line"
    ANOMALY = "anomaly"
    TREND = "trend"
    CHANGE = "change"


class Candidate(Model):
    kind: CandidateKind
    checks: tuple[str, ...]
    """The checks that observed it. Empty for a change of the whole host."""
    time: datetime
    summary: Annotated[
        Masked, AfterValidator(lambda text: truncate_text(" ".join(text.split()), MAX_SUMMARY_LENGTH))
    ]
    detail: Annotated[Masked, AfterValidator(lambda text: truncate_text(text, MAX_DETAIL_LENGTH))] = ""
    """A stack trace or a diff."""
    note: str = ""
    """How it differs from the usual state, such as `new, 37 times`."""
    identity: Masked = ""
    """The summary without its variable parts. Empty if it must not affect the reuse of a diagnosis."""
    magnitude: float = 0
    is_failure_itself: bool = False
    """Whether the alert already reports it, and it explains no other failing check."""
    is_concurrent: bool = False
    """Whether it belongs to a service that a failing check is not related to. It is never the cause."""
    score: float = 0

    @property
    def title(self) -> str:
        has_prefix = self.checks and self.kind is not CandidateKind.CHANGE
        return f"{self.checks[0]}: {self.summary}" if has_prefix else self.summary

    @property
    def full_note(self) -> str:
        return ", ".join(filter(None, ("concurrent" if self.is_concurrent else "", self.note)))


class RankedEvidence(Model):
    failed_at: datetime | None = None
    candidates: tuple[Candidate, ...] = ()
    """Ordered by descending score."""
    healthy_checks: tuple[str, ...] = ()
    """The related checks that pass."""
    errors: tuple[Masked, ...] = ()
    """The sources that could not be read."""

    @property
    def cause(self) -> Candidate | None:
        """The first candidate that is not concurrent, unless its score is too low or it is the failure."""
        first = next((item for item in self.candidates if not item.is_concurrent), None)
        return first if first and first.score >= MIN_CAUSE_SCORE and not first.is_failure_itself else None

    @property
    def headline(self) -> str:
        return truncate_text(self.cause.title, MAX_HEADLINE_LENGTH) if self.cause else ""

    @property
    def fingerprint(self) -> str:
        """A hash of the evidence without its numbers, times and order, or "" if there is none."""
        # Symptoms, unusual lines and metrics vary between outages, so they count only as the cause.
        stable_kinds = (CandidateKind.FAILURE, CandidateKind.LOG_ERROR, CandidateKind.CHANGE)
        identities = {
            (candidate.checks, candidate.identity)
            for candidate in self.candidates
            if candidate.identity
            and (
                candidate is self.cause
                or (candidate.is_failure_itself and candidate.kind is CandidateKind.FAILURE)
                or (
                    candidate.kind in stable_kinds
                    and candidate.magnitude > SYMPTOM_MAGNITUDE
                    and candidate.score >= MIN_CAUSE_SCORE
                )
            )
        }
        return sha256(repr(sorted(identities)).encode()).hexdigest() if identities else ""

    def filter_checks(self, predicate: Callable[[str], bool]) -> Self:
        """Keep the evidence of the checks that satisfy `predicate`. The host's changes belong to `pulse`."""
        candidates = (
            item for item in self.candidates if all(map(predicate, item.checks or [SELF_CHECK_NAME]))
        )
        changes = {
            "candidates": tuple(candidates),
            "healthy_checks": tuple(filter(predicate, self.healthy_checks)),
            "errors": self.errors if predicate(SELF_CHECK_NAME) else (),
        }
        return self.model_copy(update=changes)

    def to_sections(self) -> tuple[MessageSection, ...]:
        """Return the probable cause, or the statement that there is none, and then the further evidence."""
        cause = self.cause
        further = [
            item
            for item in self.candidates
            if item is not cause and item.score >= MIN_NOTIFIED_SCORE and not item.is_failure_itself
        ]
        lines = [f"• {self._format_line(item, 200)}" for item in further[:MAX_FURTHER_LINES]]
        if names := self.healthy_checks[:MAX_NOTIFIED_HEALTHY]:
            omitted_count = len(self.healthy_checks) - len(names)
            lines.append(
                f"Healthy: {', '.join(names)}{f' and {omitted_count} more' if omitted_count else ''}"
            )
        if self.errors:
            lines.append(f"Incomplete: {truncate_text('; '.join(self.errors), 200)}")
        first = MessageSection(text=NO_CAUSE_TEXT)
        if cause:
            diff = truncate_text(cause.detail, 400) if cause.kind is CandidateKind.CHANGE else ""
            text = self._format_line(cause, 2 * MAX_SUMMARY_LENGTH)
            first = MessageSection(heading=CAUSE_HEADING, text=text, quote=diff)
        return (first, MessageSection(heading=EVIDENCE_HEADING, text="\n".join(lines))) if lines else (first,)

    def to_prompt(self, max_length: int) -> str:
        """Return JSON lines of at most `max_length` characters in total. The lowest ranks are omitted."""
        context = {"healthy": self.healthy_checks[:20], "unreadable": self.errors[:3]}
        records: list[dict[str, object]] = [
            {
                "rank": rank,
                "score": round(item.score, 2),
                "kind": item.kind,
                "checks": item.checks[:5],
                "when": self._format_offset(item),
                "summary": item.summary,
                "note": item.full_note,
                "detail": item.detail if rank <= 5 else "",
            }
            for rank, item in enumerate(self.candidates, 1)
        ]
        records.insert(min(len(records), 3), dict(context))
        filled = ({key: value for key, value in record.items() if value} for record in records)
        lines = [json.dumps(record, ensure_ascii=False) for record in filled if record]
        for line_count in range(len(lines), 0, -1):
            omitted_count = len(lines) - line_count
            footer = (
                [json.dumps({"not_listed": format_count(omitted_count, "line")})] if omitted_count else []
            )
            if len(text := "\n".join([*lines[:line_count], *footer])) <= max_length:
                return text
        return ""

    def _format_line(self, candidate: Candidate, max_length: int) -> str:
        notes = ", ".join(filter(None, (candidate.full_note, self._format_offset(candidate))))
        return f"{truncate_text(candidate.title, max_length)} ({notes})"

    def _format_offset(self, candidate: Candidate) -> str:
        offset_s = round(((self.failed_at or candidate.time) - candidate.time) / SECOND)
        if abs(offset_s) <= 1:
            return "at the same time"
        return f"{format_duration(abs(offset_s) * SECOND)} {'earlier' if offset_s > 0 else 'later'}"
