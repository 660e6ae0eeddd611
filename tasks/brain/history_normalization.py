"""Removes from the history tools' results what changes only because their period moves with the clock.

No value is rounded or dropped, and each change keeps its time, so that `auto_gate` detects all of them.
"""

import json
import re
from collections.abc import Callable, Collection, Mapping
from itertools import groupby
from typing import Any

_METRIC_ROW = re.compile(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d,(.*)")


def build_normalizer(
    normalize: Callable[[str], str], probed_checks: Collection[str]
) -> Callable[[str, Mapping[str, Any]], str]:
    """Apply `normalize` only for `probed_checks`. For a webhook's check, a repeated reading is new data."""
    return lambda text, arguments: normalize(text) if arguments["check"] in probed_checks else text


def normalize_check_history(text: str) -> str:
    """Omit the latest reading's time, and merge consecutive buckets that are constant and equal."""
    records: list[object] = []
    has_newer_bucket = False
    for metrics, group in groupby(map(_parse_record, text.splitlines()), _get_constant_metrics):
        members = list(group)
        if metrics is None:
            records += ({**record, "latest_reading": None} for record in members)
            has_newer_bucket |= any("until" in record for record in members)
        else:
            # Buckets are newest first, so the end of the first run is the present.
            records.append([metrics, members[0]["until"] if has_newer_bucket else None])
            has_newer_bucket = True
    return json.dumps(records)


def normalize_metric_history(text: str) -> str:
    """Keep only the first row of each run of equal rows, and omit the time of the period's first row."""
    lines: list[str] = []
    previous_values = None
    for line in text.splitlines():
        if not (match := _METRIC_ROW.fullmatch(line)):
            lines.append(line)
        elif match[1] != previous_values:
            lines.append(match[1] if previous_values is None else line)
            previous_values = match[1]
    return "\n".join(lines)


def _parse_record(line: str) -> dict[str, Any]:
    try:
        return {**json.loads(line)}
    except ValueError, TypeError:  # truncated by the length limit
        return {"line": line}


def _get_constant_metrics(record: Mapping[str, Any]) -> dict[str, object] | None:
    """Return the metrics of a bucket in which every probe was `ok` and no metric varied, else None."""
    metrics: dict[str, object] = record.get("metrics", {})
    has_range = any(isinstance(value, dict) for value in metrics.values())
    return metrics if record.get("worst") == "ok" and not has_range else None
