"""`pulse replay`."""

import sys
from datetime import tzinfo
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from ..models.common.base import PulseError
from ..models.common.config_errors import format_unknown_name
from ..models.common.home import Home
from ..models.common.text import format_count
from ..models.common.times import get_utc_now
from ..models.config.settings import Config
from ..models.metrics.csv_numbers import DecimalSeparator
from ..models.metrics.csv_series import Series
from ..models.metrics.csv_times import DateOrder
from ..models.metrics.detector import WARMUP_SAMPLES
from ..tasks.config.resolved_config import ResolvedConfig
from .common import JsonFlag, console, format_local_time, print_json, print_line, render_status, sanitize_text
lazy from ..tasks.brain.prices import estimate_diagnosis_usd
lazy from ..tasks.checks.types.log import LogCheck
lazy from ..tasks.logs.replay import LogReplay, ReplayMessage
lazy from ..tasks.monitor.metric_replay import iter_anomalies, read_series

_NO_TIMESTAMPS_WARNING = "The log has no usable timestamps, so it was replayed at one line per second."


def replay(
    file: Path,
    /,
    *,
    check: str | None = None,
    metric: Annotated[bool, Parameter(negative="")] = False,
    column: str | None = None,
    date_order: DateOrder | None = None,
    decimal: DecimalSeparator | None = None,
    as_json: JsonFlag = False,
) -> None:
    """Show the notifications and LLM cost that a log would cause, or the anomalies in a CSV file.

    Sends and stores nothing.

    Parameters
    ----------
    file
        The file to replay. A log may be compressed with gzip, bzip2, xz or zstd.
    check
        The log check whose rules apply. Default: the one that matches the file, else the built-in rules.
    metric
        Run the anomaly detector on a CSV file of times and values.
    column
        With --metric: the name or number of the column, or the series, if the file has several.
    date_order
        With --metric: the order in a date such as 01/02/2024. Default: inferred from the file.
    decimal
        With --metric: the decimal separator. Default: inferred from the file.
    """
    if metric and check is not None:
        raise PulseError("--check selects a log check, so it cannot be combined with --metric")
    if not metric and (column or date_order or decimal):
        raise PulseError("--column, --date-order and --decimal require --metric")
    home = Home.from_environment()
    config = Config.read_file(home.config)
    if metric:
        series = read_series(file, config.timezone, column=column, date_order=date_order, decimal=decimal)
        _print_anomalies(series, config.timezone, as_json=as_json)
    else:
        _replay_log(ResolvedConfig(home, config), config, file, check, as_json=as_json)


def _print_anomalies(series: Series, zone: tzinfo, *, as_json: bool) -> None:
    anomaly_count = 0
    for line, anomaly in iter_anomalies(series):
        anomaly_count += 1
        message = anomaly.format_message(series.name)
        if as_json:
            print_json([{"line": line, "time": anomaly.time, **anomaly.event_data, "message": message}])
        else:
            print_line(
                f"{format_local_time(anomaly.time, zone)}  {anomaly.kind:<14}  {message} (line {line})"
            )
    if len(series.samples) <= WARMUP_SAMPLES:
        print(f"The detector reports nothing in its first {WARMUP_SAMPLES} samples.", file=sys.stderr)
    if not as_json:
        skipped = format_count(series.skipped_row_count, "row")
        suffix = f" Skipped {skipped} without a time or a value." if series.skipped_row_count else ""
        anomalies = f"{anomaly_count:,} {'anomaly' if anomaly_count == 1 else 'anomalies'}"
        print_line(
            f"Read {format_count(len(series.samples), 'sample')} of {series.name}: {anomalies}.{suffix}"
        )


def _replay_log(
    resolved: ResolvedConfig, config: Config, log: Path, check: str | None, *, as_json: bool
) -> None:
    name, log_check = _select_check(resolved, log, check)
    evaluator = log_check.create_evaluator(name)
    log_replay = LogReplay(
        log, log_check.rules, evaluator, config.timezone, get_utc_now(), alert_on_rate=log_check.alert_on_rate
    )
    message_count = call_count = 0
    for message in log_replay.iter_messages():
        message_count, call_count = message_count + 1, call_count + message.needs_diagnosis
        if as_json:
            print_json([_to_json_object(message, name)])
        else:
            _print_message(message, config.timezone)
    if not log_replay.has_timestamps:
        print(_NO_TIMESTAMPS_WARNING, file=sys.stderr if as_json else sys.stdout)
    if not as_json:
        _print_summary(log_replay, message_count, call_count, config)


def _select_check(resolved: ResolvedConfig, log: Path, name: str | None) -> tuple[str, LogCheck]:
    checks = {name: check for name, check in resolved.checks.items() if isinstance(check, LogCheck)}
    if name is not None:
        if name not in checks:
            raise PulseError(format_unknown_name("log check", name, checks))
        return name, checks[name]
    for name, check in checks.items():
        for pattern in check.list_files(resolved.home):
            if log.resolve() == pattern.resolve() or _matches_glob(log.absolute(), pattern):
                return name, check
    return log.name, LogCheck(path=(log,))


def _matches_glob(log: Path, pattern: Path) -> bool:
    if "**" in pattern.parts:
        return fnmatchcase(str(log), str(pattern).replace("**/", "*"))
    return log.match(str(pattern))


def _to_json_object(message: ReplayMessage, check: str) -> dict[str, object]:
    included_fields = {"transition", "severity", "summary", "quote"}
    alerts = [{"kind": alert.part, **alert.model_dump(include=included_fields)} for alert in message.alerts]
    return {
        "time": message.time,
        "check": check,
        "brain": message.needs_diagnosis,
        "lines": [number for numbers in message.line_numbers for number in numbers],
        "alerts": alerts,
    }


def _print_message(message: ReplayMessage, zone: tzinfo) -> None:
    suffix = "  with a diagnosis" if message.needs_diagnosis else ""
    console.print(sanitize_text(format_local_time(message.time, zone) + suffix, "bold"))
    for alert, line_numbers in zip(message.alerts, message.line_numbers, strict=True):
        summary = sanitize_text(alert.summary + (f" (line {line_numbers[0]:,})" if line_numbers else ""))
        console.print(" ", render_status(alert.severity), summary, soft_wrap=True)
        if alert.quote:
            console.print(sanitize_text("    " + alert.quote.replace("\n", "\n    "), "dim"), soft_wrap=True)
    console.print()


def _print_summary(log_replay: LogReplay, message_count: int, call_count: int, config: Config) -> None:
    price = estimate_diagnosis_usd(config.brain) if call_count else 0
    cost = "the model's price is unknown" if price is None else f"about ${call_count * price:,.3f}"
    errors = format_count(log_replay.error_count, "error")
    warnings = format_count(log_replay.warning_count, "warning")
    print(f"Read {format_count(log_replay.line_count, 'line')}: {errors} and {warnings}.")
    patterns = format_count(log_replay.pattern_count, "pattern")
    notifications = format_count(message_count, "notification")
    print(f"Would report {patterns} in {notifications}, with {format_count(call_count, 'LLM call')}: {cost}.")
