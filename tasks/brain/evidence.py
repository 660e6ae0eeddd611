"""The evidence in LLM prompts. It is formatted as JSON lines, so quoted text can't pose as instructions."""

import json
import platform
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta, tzinfo
from itertools import batched
from math import ceil
from typing import Any, cast

from ...models.alerts.alert import Alert
from ...models.checks.readings import Reading
from ...models.common.masking import MASK, mask_data
from ...models.common.text import format_count, truncate_text
from ...models.common.times import DAY, format_duration
from ...models.evidence.candidates import RankedEvidence
from ...models.incidents.incident import Incident
from ...models.metrics.anomaly import ANOMALY_EVENT
from ...models.metrics.history import Rollup
from ...store import Db, events, incidents
from ...store.brain import diagnoses
from ...store.checks import states
from ...store.metrics import history
from ..actions.offers import ACTIONS_HEADING, list_prompt_entries
from ..checks import Check
from ..runtime.context import Runtime

EvidenceRecord = dict[str, Any]

MAX_DETAILED_ALERTS, MAX_BRIEF_ALERTS, MAX_DETAILED_CHECKS, MAX_OTHER_INCIDENTS = 6, 30, 4, 10
MAX_QUESTIONS_LENGTH, MIN_QUESTION_LENGTH = 16_000, 400
MAX_LINE_LENGTH = 4000
MAX_RANKED_EVIDENCE_LENGTH = 6000
RANKED_EVIDENCE_HEADING = "Evidence, ranked by a heuristic; `when` is relative to the first failed probe"
MAX_HISTORY_METRICS, MAX_ANOMALIES = 8, 8

_PRIVATE_SETTINGS = {"body", "environment", "headers"}
"""Secrets in these settings can have any format, so masking alone is not sufficient."""


def format_json_lines(*entries: EvidenceRecord) -> str:
    empty: tuple[object, ...] = (None, "", (), {})
    records = ({key: value for key, value in entry.items() if value not in empty} for entry in entries)
    lines = (json.dumps(mask_data(record), ensure_ascii=False) for record in records)
    return "\n".join(truncate_text(line, MAX_LINE_LENGTH) for line in lines)


def format_sections(preamble: str, sections: Mapping[str, str]) -> str:
    return "\n\n".join([preamble, *(f"## {heading}\n{text}" for heading, text in sections.items() if text)])


@dataclass(frozen=True)
class EvidenceReader:
    """Reads a check's stored data, with timestamps in the configured time zone."""

    db: Db
    zone: tzinfo
    now: datetime

    def format_time(self, timestamp: datetime | None) -> str:
        return f"{timestamp.astimezone(self.zone):%F %T}" if timestamp else ""

    def get_state(self, check: str) -> list[EvidenceRecord]:
        return [
            {
                "latest_reading": self.format_time(state.checked_at),
                "status_since": self.format_time(state.since),
            }
            | serialize_reading(state.reading)
            for state in states.get_states(self.db, [check]).values()
        ]

    def list_events(self, check: str, period: timedelta, limit: int) -> list[EvidenceRecord]:
        recent = events.find_events(self.db, about=check, since=self.now - period, last=10 * limit)
        # Delivery and LLM events are no evidence about the failure.
        relevant = [event for event in recent if not event.type.startswith(("brain.", "notice."))][-limit:]
        return [
            {"event": event.type, "at": self.format_time(event.time), "text": truncate_text(event.text, 200)}
            for event in relevant
        ]

    def list_history(self, check: str, period: timedelta, max_points: int) -> list[EvidenceRecord]:
        """Return the history of `period` in at most `max_points` buckets, newest first."""
        hours = [
            hour
            for hour in history.list_rollups(self.db, [check], self.now - period, self.now)[::-1]
            if hour.probes
        ]
        bucket_size = ceil(len(hours) / max_points) or 1
        return [self._serialize_bucket(bucket) for bucket in batched(hours, bucket_size, strict=False)]

    def list_anomalies(self, check: str, period: timedelta) -> list[EvidenceRecord]:
        recent = events.find_events(
            self.db, about=check, types=[ANOMALY_EVENT], since=self.now - period, last=MAX_ANOMALIES
        )
        return [
            {"anomaly": truncate_text(event.text, 200), "at": self.format_time(event.time)}
            for event in recent
        ]

    def _serialize_bucket(self, hours: Sequence[Rollup]) -> EvidenceRecord:
        total = Rollup(hours[0].check, hours[-1].start, hours[0].last_at)
        for hour in hours:
            total.add_rollup(hour)
        metrics: dict[str, object] = {}
        for name, mean in list(total.metrics.items())[:MAX_HISTORY_METRICS]:
            low, high, _ = total.get_range(name)
            summary = {"min": round(low, 3), "mean": round(mean, 3), "max": round(high, 3)}
            metrics[name] = summary if low < high else summary["mean"]
        return {
            "until": self.format_time(total.last_at),
            "probes": total.probes,
            "failed": total.failures,
            "worst": total.worst,
            "metrics": metrics,
        }

    def list_incidents(self, check: str, limit: int) -> list[EvidenceRecord]:
        return [
            {
                "incident": truncate_text(incident.message, 200),
                "opened": self.format_time(incident.opened_at),
                "lasted": format_incident_duration(incident),
                "flapping": incident.flapping or None,
                "user_note": truncate_text(incident.note, 500),
            }
            for incident in incidents.list_recent(self.db, limit, check=check)
        ]

    def list_diagnoses(self, check: str, limit: int) -> list[EvidenceRecord]:
        return [
            {"diagnosis": truncate_text(diagnosis.text, 800), "at": self.format_time(diagnosis.created_at)}
            for diagnosis in diagnoses.list_for_check(self.db, check, limit)
        ]


def format_incident_duration(incident: Incident) -> str:
    return format_duration(incident.closed_at - incident.opened_at) if incident.closed_at else "still open"


def serialize_reading(reading: Reading) -> EvidenceRecord:
    return {
        "status": reading.status,
        "message": truncate_text(reading.message, 1200),
        "parts": reading.parts[:20],
        "data": reading.data,
    }


def build_alerts_prompt(
    runtime: Runtime, db: Db, alerts: Sequence[Alert], now: datetime, evidence: RankedEvidence | None = None
) -> str:
    """Return the prompt for a diagnosis request. Its size is bounded for any number of `alerts`."""
    reader = EvidenceReader(db, runtime.config.timezone, now)
    entries = [_serialize_alert(alert, reader) for alert in alerts[:MAX_DETAILED_ALERTS]]
    rest = alerts[MAX_DETAILED_ALERTS:]
    brief, omitted = rest[:MAX_BRIEF_ALERTS], rest[MAX_BRIEF_ALERTS:]
    entries += [{"alert": alert.check, "summary": truncate_text(alert.summary, 120)} for alert in brief]
    if omitted_count := len(omitted):
        entries.append({"not_listed": format_count(omitted_count, "more alert")})
    checks = list(dict.fromkeys(alert.check for alert in alerts))
    sections = {
        "Alerts, the likeliest cause first": format_json_lines(*entries),
        RANKED_EVIDENCE_HEADING: evidence.to_prompt(MAX_RANKED_EVIDENCE_LENGTH) if evidence else "",
        ACTIONS_HEADING: format_json_lines(*list_prompt_entries(db, runtime.config, alerts)),
        **_build_context_sections(runtime, reader, checks),
        "The user's own questions, to be answered first": _format_questions(alerts),
    }
    return _format_prompt(reader, sections)


def build_signals_prompt(runtime: Runtime, db: Db, alerts: Sequence[Alert], now: datetime) -> str:
    """Return the prompt for a module's decisions. A question may contain a file name, so it is quoted too."""
    reader, latest = EvidenceReader(db, runtime.config.timezone, now), alerts[-MAX_DETAILED_ALERTS:]
    entries = [
        {
            "module": alert.check,
            "at": reader.format_time(alert.raised_at),
            "question": truncate_text(alert.prompt, 2400),
        }
        for alert in latest
    ]
    signals = [{"signal": line} for alert in latest for line in alert.quote.splitlines()]
    sections = {
        "The user's questions": format_json_lines(*entries),
        "The signals, each after its number and score": format_json_lines(*signals),
    }
    return _format_prompt(reader, sections)


def build_check_prompt(runtime: Runtime, db: Db, check: str, reading: Reading, now: datetime) -> str:
    """Return the prompt for a manual diagnosis of `check`."""
    reader = EvidenceReader(db, runtime.config.timezone, now)
    current_state = format_json_lines({"check": check} | serialize_reading(reading))
    heading = "There is no alert: the user asks about this check's current state. If it is healthy, say so"
    sections = {heading: current_state, **_build_context_sections(runtime, reader, [check])}
    return _format_prompt(reader, sections)


def _format_prompt(reader: EvidenceReader, sections: Mapping[str, str]) -> str:
    preamble = f"It is {reader.format_time(reader.now)} ({reader.zone}). Pulse runs on {platform.system()}."
    return format_sections(preamble, sections)


def _serialize_alert(alert: Alert, reader: EvidenceReader) -> EvidenceRecord:
    return {
        "alert": alert.check,
        "transition": alert.transition,
        "severity": alert.severity,
        "at": reader.format_time(alert.raised_at),
        "part": alert.part,
        "summary": truncate_text(alert.summary, 800),
        "quote": _truncate_middle(alert.quote, 2400),
    }


def _truncate_middle(text: str, limit: int) -> str:
    """Keep both ends of `text`, since a stack trace has its message at one end and its cause at the other."""
    return text if len(text) <= limit else f"{text[: limit // 2]}\n…\n{text[-limit // 2 :]}"


def _build_context_sections(runtime: Runtime, reader: EvidenceReader, names: Sequence[str]) -> dict[str, str]:
    checks = runtime.resolved.checks
    sections = {
        f"The check {name}": format_json_lines(
            *([{"settings": _get_public_settings(checks[name])}] if name in checks else []),
            *reader.get_state(name),
            *reader.list_history(name, DAY, max_points=6),
            *reader.list_anomalies(name, DAY),
            *reader.list_incidents(name, limit=3),
        )
        for name in names[:MAX_DETAILED_CHECKS]
    }
    affected = set(names)
    others = [incident for incident in incidents.list_open(reader.db) if incident.check not in affected]
    entries = (
        {
            "check": incident.check,
            "opened": reader.format_time(incident.opened_at),
            "message": truncate_text(incident.message, 200),
        }
        for incident in others[-MAX_OTHER_INCIDENTS:]
    )
    sections[f"Other open incidents ({len(others)}), the latest last"] = format_json_lines(*entries)
    return sections


def _get_public_settings(check: Check) -> EvidenceRecord:
    values: EvidenceRecord = {}
    for name in type(check).model_fields:
        value = getattr(check, name)
        if name in _PRIVATE_SETTINGS or callable(value):
            values[name] = MASK if value else None
        elif name == "command" and isinstance(value, list | tuple):
            values["program"] = cast(Sequence[object], value)[0]  # an argument may be a bare password
        else:
            values[name] = format_duration(value) if isinstance(value, timedelta) else value
    return {name: value for name, value in values.items() if value not in (None, "", (), [], {})}


def _format_questions(alerts: Sequence[Alert]) -> str:
    questions = list(dict.fromkeys((alert.check, alert.prompt) for alert in alerts if alert.prompt))
    included = questions[: MAX_QUESTIONS_LENGTH // MIN_QUESTION_LENGTH]
    max_length = MAX_QUESTIONS_LENGTH // max(len(included), 1)
    lines = [f"About {check}: {truncate_text(prompt, max_length)}" for check, prompt in included]
    if omitted_count := len(questions) - len(included):
        lines.append(f"Tell the user that the size limit excluded {format_count(omitted_count, 'question')}.")
    return "\n\n".join(lines)
