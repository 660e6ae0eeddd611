"""Follows log files or the journal, and alerts once for each new error pattern."""

import re
import time
from collections.abc import Mapping
from datetime import datetime, timedelta
from pathlib import Path
from typing import Annotated, ClassVar, Self

from pydantic import AfterValidator, BeforeValidator, PlainValidator, model_validator

from ....models.checks.readings import Reading, Status
from ....models.common.base import coerce_to_list
from ....models.common.expressions import TimedPattern
from ....models.common.home import Home
from ....models.common.masking import mask_secrets
from ....models.common.quantities import parse_pattern
from ....models.common.text import format_count, truncate_text
from ....models.common.times import MINUTE, SECOND
from ....models.logs.assembler import LogRules
from ....models.logs.carry_over import build_id_aliases
from ....models.logs.cursors import LogCursor
from ....models.logs.error_rate import ErrorRate, SustainedErrors, format_sustained_cause
from ....models.logs.evaluation import LogEvaluation, LogEvaluator
from ....models.logs.normalization import TemplateMiner
from ....models.logs.patterns import PatternOccurrences
from ....models.logs.rate_limit import LogRateLimit
from ....models.logs.repeats import RepeatCounter
from ....models.relations import Resource
from ....store import Db, alerts, events, logs
from ...logs.files import LogFileReader
from ...logs.journal import JournalReader, has_journal
from ...logs.read_state import LogReadState
from ...logs.stream_cache import StreamCache
from ..base import Check, InspectionTool, ProbeContext

SYSLOG_FILES = (Path("/var/log/syslog"), Path("/var/log/messages"))
ROTATION_GRACE = 30 * SECOND
MAX_READ_TIME = 2 * SECOND
MAX_ERROR_LINES = 20
MAX_CARRIED_PATTERNS = 5000
_HTTP_5XX_TEMPLATE = re.compile(r"\bHTTP 5\d\d\b|\b5xx\b")
_MAX_LINE_LENGTH = 400
_PERMISSION_HINT = "add this user to the file's group (Debian: sudo usermod -aG adm $USER) and log in again"


def _compile_pattern(value: object) -> object:
    return parse_pattern(value, flags=re.IGNORECASE)


def _drop_empty_patterns(patterns: tuple[TimedPattern, ...]) -> tuple[TimedPattern, ...]:
    """Drop empty patterns: `ignore = ""` is meant to match nothing, but would match everything."""
    return tuple(pattern for pattern in patterns if pattern.pattern)


Patterns = Annotated[
    tuple[Annotated[TimedPattern, PlainValidator(_compile_pattern)], ...],
    BeforeValidator(coerce_to_list),
    AfterValidator(_drop_empty_patterns),
]


def has_system_log() -> bool:
    return has_journal() or any(file.exists() for file in SYSLOG_FILES)


class LogCheck(Check):
    inspection_tool: ClassVar[InspectionTool | None] = InspectionTool(
        "log_context", "Return the log lines around a record. `part` is the id of the record's pattern."
    )
    raises_own_alerts: ClassVar[bool] = True
    delayed_metrics = ("errors_per_minute", "warnings_per_minute", "http_5xx_per_minute")
    needs_store: ClassVar[bool] = True

    path: Annotated[
        tuple[Path, ...], BeforeValidator(lambda v: [v] if isinstance(v, Path) else coerce_to_list(v))
    ] = ()
    """Files or globs."""
    journald: bool = False
    """Read the journal. `units` and `journal_directory` imply it."""
    units: Annotated[tuple[str, ...], BeforeValidator(coerce_to_list)] = ()
    """Read only the journal entries of these systemd units."""
    journal_directory: Path | None = None
    """An alternative journal directory, such as the host's mounted into a container."""
    system: bool = False
    """Apply the system log rules, which alert only on critical records."""
    match: Patterns = ()
    """A line that matches one of these is an error, regardless of its level."""
    ignore: Patterns = ()
    """A record whose first line or root cause matches one of these is dropped. Overrides `match`."""
    alert_on_rate: bool = True
    """Open an incident while errors occur at a sustained rate, even if their pattern is known."""

    @model_validator(mode="after")
    def _validate_source(self) -> Self:
        if self.path and self._uses_journal:
            raise ValueError("a log check reads either a path or the journal; use two checks")
        if not (self.path or self._uses_journal or self.system):
            raise ValueError("no log source: set path, journald = true or system = true")
        return self

    @property
    def rules(self) -> LogRules:
        return LogRules(self.match, self.ignore, self.system)

    def create_evaluator(self, name: str) -> LogEvaluator:
        return LogEvaluator(name, self.severity, self.system)

    def list_files(self, home: Home) -> list[Path]:
        """Return the paths and globs to read, or an empty list if the check reads the journal."""
        if self.path or self._uses_journal or has_journal():
            return [home.resolve_path(path) for path in self.path]
        return [next((file for file in SYSLOG_FILES if file.exists()), SYSLOG_FILES[0])]

    def run_probe(self, probe: ProbeContext) -> Reading:
        with probe.store.read_transaction() as db:
            old_cursor = logs.CURSORS.get(db, probe.name)
            rate_limit = logs.RATE_LIMITS.get(db, probe.name) or LogRateLimit()
            error_rate = logs.ERROR_RATES.get(db, probe.name) if self.alert_on_rate else None
        probe.saved_state.setdefault("started_at", probe.now)
        seconds = min(self.timeout / 5, MAX_READ_TIME).total_seconds()
        streams = probe.saved_state.setdefault("streams", StreamCache())
        repeats = probe.saved_state.pop("repeats", None) or RepeatCounter()
        state = LogReadState(self.rules, probe.now, probe.zone, time.monotonic() + seconds, streams, repeats)
        new_cursor = self._create_reader(probe.home).read_records(old_cursor, state)
        if state.behind_bytes:  # its patterns are worth their memory only while there is a backlog
            probe.saved_state["repeats"] = repeats

        occurrences: dict[str, PatternOccurrences] = {}
        evaluation = LogEvaluation(rate_limit)
        has_work = new_cursor != old_cursor or state.batch or rate_limit.is_list_due(probe.now)
        has_work = has_work or (self.alert_on_rate and (error_rate is None or error_rate.is_active))
        previous_probe_at: datetime | None = probe.saved_state.pop("caught_up_at", None)
        if new_cursor and has_work:
            id_aliases = _load_id_aliases(probe) if state.batch else {}
            with probe.store.read_transaction() if probe.dry_run else probe.store.write_transaction() as db:
                # If the cursor has moved, another process has already handled these lines.
                if logs.CURSORS.get(db, probe.name) == old_cursor:
                    occurrences, evaluation = self._commit_batch(
                        db, probe, state, old_cursor, new_cursor, id_aliases
                    )
                    if self.alert_on_rate and not probe.dry_run:
                        error_rate = self._update_error_rate(db, probe, occurrences)
                else:
                    previous_probe_at = None
        failures = state.errors + _list_missing_files(probe, state, old_cursor)
        reading = self._build_reading(probe.name, state, failures, occurrences, evaluation)
        if error_rate and error_rate.sustained and not failures:
            reading = self._add_sustained_errors(probe.name, reading, error_rate.sustained)
        if state.behind_bytes or failures or probe.dry_run:
            return reading
        probe.saved_state["caught_up_at"] = probe.now
        if previous_probe_at is None or previous_probe_at >= probe.now:
            return reading
        metrics = _compute_rates(reading, occurrences, probe.now - previous_probe_at)
        return reading.model_copy(update={"metrics": metrics})

    def list_resources(self) -> list[Resource]:
        return [Resource.from_unit(unit) for unit in self.units]

    def inspect_target(self, probe: ProbeContext, part: str) -> str:
        with probe.store.read_transaction() as db:
            cursor = logs.CURSORS.get(db, probe.name) or LogCursor()
            requested = logs.get_patterns(db, probe.name, [part]).get(part)
            patterns = [requested] if requested else logs.list_patterns(db, probe.name, 200)
        # System log records that are only counted must not reach the LLM, so its context lines are omitted.
        patterns = [pattern for pattern in patterns if pattern.notified_at or not self.system]
        if not patterns:
            return "This log has had no errors."
        pattern = patterns[0]
        if pattern.id != part:
            recent = (
                f"{other.id} ({format_count(other.count, 'time')}): {_get_first_line(other.sample)}"
                for other in patterns[:20]
            )
            return "\n".join(["Recent log patterns, by id:", *recent])
        lines = [] if self.system else self._create_reader(probe.home).read_context(pattern.position, cursor)
        text = mask_secrets("\n".join(lines))
        if pattern.sample.partition("\n")[0][:100] not in text:
            return f"Only the record itself is available:\n{pattern.sample}"
        return "\n".join(truncate_text(line, _MAX_LINE_LENGTH) for line in text.split("\n"))

    def list_warnings(self, home: Home) -> list[str]:
        reader = self._create_reader(home)
        units = reader.list_empty_units() if isinstance(reader, JournalReader) else []
        return [f"the journal has no entries of the unit {unit}; check its spelling" for unit in units]

    @property
    def _uses_journal(self) -> bool:
        return bool(self.journald or self.units or self.journal_directory)

    def _create_reader(self, home: Home) -> LogFileReader | JournalReader:
        if files := self.list_files(home):
            return LogFileReader(files)
        directory = home.resolve_path(self.journal_directory) if self.journal_directory else None
        return JournalReader(self.units, directory, self.timeout.total_seconds() * 0.8)

    def _commit_batch(
        self,
        db: Db,
        probe: ProbeContext,
        state: LogReadState,
        old: LogCursor | None,
        new: LogCursor,
        id_aliases: Mapping[str, str],
    ) -> tuple[dict[str, PatternOccurrences], LogEvaluation]:
        """Save the `new` cursor and alerts atomically, so that a crash neither loses nor repeats lines."""
        name, now = probe.name, probe.now
        miner = logs.TEMPLATE_MINERS.get(db, name) or TemplateMiner()
        rate_limit = logs.RATE_LIMITS.get(db, name) or LogRateLimit()
        occurrences, updated_miner = state.batch.group_by_pattern(miner, id_aliases)
        known_patterns = logs.get_patterns(db, name, occurrences.keys() | rate_limit.deferred_pattern_ids)
        evaluation = self.create_evaluator(name).evaluate_batch(occurrences, known_patterns, rate_limit, now)
        if probe.dry_run:
            return occurrences, evaluation
        logs.CURSORS.put(db, name, new)
        logs.save_patterns(db, name, evaluation.patterns.values())
        logs.add_counts(db, name, evaluation.unsent_counts, now)
        if updated_miner != miner:
            logs.TEMPLATE_MINERS.put(db, name, updated_miner)
        if evaluation.rate_limit != rate_limit:
            logs.RATE_LIMITS.put(db, name, evaluation.rate_limit)
        if old is None or old.sources != new.sources:
            text = f"Following {', '.join(new.sources)} from the end; existing lines are skipped."
            events.add_event(db, "log.started", name, text, now)
        for alert in evaluation.alerts:
            alerts.add_alert(db, alert)
        return occurrences, evaluation

    def _update_error_rate(
        self, db: Db, probe: ProbeContext, occurrences: Mapping[str, PatternOccurrences]
    ) -> ErrorRate:
        stored = logs.ERROR_RATES.get(db, probe.name)
        if stored and not stored.is_active and not any(group.is_alerting for group in occurrences.values()):
            return stored
        rate = stored.resume_at(probe.saved_state["started_at"]) if stored else ErrorRate.start_at(probe.now)
        patterns = logs.get_patterns(db, probe.name, rate.pattern_ids | occurrences.keys())
        muted_ids = {key for key, pattern in patterns.items() if pattern.muted}
        rate = rate.with_errors(occurrences, muted_ids, self.interval, probe.now)
        logs.ERROR_RATES.put(db, probe.name, rate)
        return rate

    def _add_sustained_errors(self, name: str, reading: Reading, sustained: SustainedErrors) -> Reading:
        return Reading(
            status=self.create_evaluator(name).get_severity(sustained.level),
            message=f"{sustained.summary}\n{reading.headline}",
            data=reading.data,
            cause=format_sustained_cause(sustained.pattern_id),
            opens_incident=True,
        )

    def _build_reading(
        self,
        name: str,
        state: LogReadState,
        failures: list[str],
        occurrences: Mapping[str, PatternOccurrences],
        evaluation: LogEvaluation,
    ) -> Reading:
        muted_ids = {key for key, pattern in evaluation.patterns.items() if pattern.muted}
        problems = [group for key, group in occurrences.items() if group.is_alerting and key not in muted_ids]
        errors = sum(group.count for group in problems)
        warnings = sum(group.count for group in occurrences.values() if not group.is_alerting)
        data = {
            "lines": state.line_count,
            "errors": errors,
            "warnings": warnings,
            "error_lines": [_get_first_line(group.sample.quote) for group in problems[:MAX_ERROR_LINES]],
            "behind_bytes": state.behind_bytes,
        }
        if failures:
            lines = (f"{text}; {_PERMISSION_HINT}" if text.endswith("denied") else text for text in failures)
            status = Status.WARN if self.system else Status.UNKNOWN
            return Reading(status=status, message="\n".join(lines), data=data, cause=failures[0])
        counts = f"{format_count(errors, 'error')} and {format_count(warnings, 'warning')}"
        message = f"{counts} in {format_count(state.line_count, 'new line')}"
        if not problems:
            message = message if state.line_count else "no new lines"
            return Reading(status=Status.OK, message=message, data=data)
        status = self.create_evaluator(name).get_severity(max(group.level for group in problems))
        return Reading(
            status=status, message=f"{message}\n{_get_first_line(problems[0].sample.quote)}", data=data
        )


def _load_id_aliases(probe: ProbeContext) -> dict[str, str]:
    """Return the stored pattern ids by current id. Only an upgrade changes them, so they are cached."""
    if "id_aliases" not in probe.saved_state:
        with probe.store.read_transaction() as db:
            patterns = logs.list_muted_or_notified(db, probe.name, MAX_CARRIED_PATTERNS)
            miner = logs.TEMPLATE_MINERS.get(db, probe.name) or TemplateMiner()
        probe.saved_state["id_aliases"] = build_id_aliases(patterns, miner)
    return probe.saved_state["id_aliases"]


def _compute_rates(
    reading: Reading, occurrences: Mapping[str, PatternOccurrences], elapsed: timedelta
) -> dict[str, float]:
    counts = {
        "errors": reading.data["errors"],
        "warnings": reading.data["warnings"],
        "http_5xx": sum(
            group.count for group in occurrences.values() if _HTTP_5XX_TEMPLATE.search(group.template)
        ),
    }
    return {f"{name}_per_minute": count / (elapsed / MINUTE) for name, count in counts.items()}


def _list_missing_files(probe: ProbeContext, state: LogReadState, cursor: LogCursor | None) -> list[str]:
    """Return the errors for missing files, except within `ROTATION_GRACE` if files were being read."""
    if not state.missing:
        probe.saved_state.pop("missing_since", None)
        return []
    missing_for = probe.now - probe.saved_state.setdefault("missing_since", probe.now)
    may_be_rotating = cursor and cursor.positions and not probe.dry_run and missing_for < ROTATION_GRACE
    return [] if may_be_rotating else state.missing


def _get_first_line(quote: str) -> str:
    return truncate_text(quote.partition("\n")[0], _MAX_LINE_LENGTH)


CHECK = LogCheck
