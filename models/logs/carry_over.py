"""Matches stored patterns to the current parsing, masking and normalization, by rereading their samples."""

import json
import re
from collections.abc import Sequence
from datetime import datetime

from ..common.times import DAY
from .assembler import LogRules, RecordAssembler
from .levels import LogLevel
from .normalization import TemplateMiner, compute_pattern_id, normalize_record
from .patterns import LogPattern, NotifiedScope
from .records import LogRecord
from .targets import extract_targets

LEARNING_PERIOD, MIN_LEARNING_COUNT = DAY, 10
_PRIORITIES = {LogLevel.WARNING: "4", LogLevel.CRITICAL: "2"}


def build_id_aliases(patterns: Sequence[LogPattern], miner: TemplateMiner) -> dict[str, str]:
    """Return the stored id of each pattern whose sample now has another id, by that id.

    If several patterns now have the same id, the first in `patterns` is used.
    """
    stored_ids = {pattern.id for pattern in patterns}
    aliases: dict[str, str] = {}
    templates = {
        pattern.id: normalize_record(record) for pattern in patterns if (record := _parse_sample(pattern))
    }
    learned = miner.match_templates(templates.values())
    for pattern in patterns:
        if template := templates.get(pattern.id):
            is_alerting = pattern.id != compute_pattern_id(pattern.template, False)
            current_id = compute_pattern_id(learned.get(template, template), is_alerting)
            if current_id not in stored_ids:
                aliases.setdefault(current_id, pattern.id)
    return aliases


def restore_scope(pattern: LogPattern, now: datetime) -> LogPattern:
    """Return `pattern` with the level and targets of its sample, if it was notified without a scope."""
    if not pattern.notified_at or pattern.notified_scope.level:
        return pattern
    record = _parse_sample(pattern)
    level = max(record.level, LogLevel.ERROR) if record else pattern.level
    # A frequent pattern may have had many other targets, which would otherwise all be notified together.
    learning_until = now + LEARNING_PERIOD if pattern.count >= MIN_LEARNING_COUNT else None
    targets = {target.key: level for target in (extract_targets(record) if record else ())}
    scope = NotifiedScope(level=level, learning_until=learning_until).with_targets(targets, now)
    return pattern.model_copy(update={"notified_scope": scope})


def _parse_sample(pattern: LogPattern) -> LogRecord | None:
    """Return the record that `pattern.sample` quotes."""
    # A quote has no priority, which a record needs if only its priority or `match` made it an error.
    priority = _PRIORITIES.get(pattern.level, "3")
    source = pattern.sample.partition(": ")[0]
    if not pattern.template.startswith(f"{re.sub(r'\d', '', source)} | "):
        return _parse_first_record(pattern.sample) or _parse_first_record(f"<{priority}>{pattern.sample}")
    journal_entries = [
        {"SYSLOG_IDENTIFIER": source, "MESSAGE": line.removeprefix(f"{source}: ")}
        for line in pattern.sample.split("\n")
    ]
    journal_entries[0]["PRIORITY"] = priority
    return _parse_first_record("\n".join(map(json.dumps, journal_entries)))


def _parse_first_record(text: str) -> LogRecord | None:
    assembler = RecordAssembler(LogRules())
    records = list(assembler.process_block(f"{text}\n".encode(errors="replace")))
    return records[0] if records else assembler.close_record()
