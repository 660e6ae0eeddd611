"""Interprets the fields of JSON and logfmt lines, under the key names that logging libraries use."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple, cast

from pydantic_core import from_json, to_json

from .levels import LEVEL_LETTERS, LEVEL_NAMES, MAX_HEADER_LENGTH, TRANSLATED_LEVELS, LogLevel

Fields = dict[str, Any]

LEVEL_KEYS = (
    *("level", "severity", "lvl", "levelname", "level_name", "loglevel", "log_level", "log.level", "@l"),
    *("@level", "severitytext", "severity_text", "error_severity", "levelno", "priority", "s", "l"),
    *("severitynumber", "severity_number"),
)
_MESSAGE_KEYS = (
    *("@mt", "messagetemplate"),  # Serilog's templates, which are preferred to its rendered messages
    *("msg", "message", "@m", "@message", "event", "short_message", "body"),
)
_TIME_KEYS = ("time", "ts", "timestamp", "@timestamp", "@t", "t", "asctime", "datetime", "date", "time_local")
_ERROR_KEYS = ("error", "err", "error.message", "exception", "exc_info", "@x", "reason", "cause")
_ERROR_PARTS = ("type", "class", "name", "message")
_TRACE_KEYS = ("stack", "stacktrace", "stack_trace", "traceback", "error.stack_trace")
_ORIGIN_KEYS = ("logger", "logger_name", "component", "module", "service", "sourcecontext")
_STATUS_KEYS = ("status", "status_code", "statuscode", "downstreamstatus", "response_code")
_RESPONSE_STATUS_KEYS = (
    *("response.status", "response.status_code", "response.statuscode", "res.statuscode", "http_status"),
    *("http.status", "http.status_code", "http.response.status_code", "httprequest.status"),
    "edgeresponsestatus",
)
NUMERIC_KEYS = (*LEVEL_KEYS, *_STATUS_KEYS, *_RESPONSE_STATUS_KEYS)
"""The keys whose numeric value can decide the level of a line."""
_REQUEST_KEY_SUFFIXES = ("method", "uri", "url", "path", "request")
_MAX_KEY_DEPTH = 3
_SMALL_VALUE_BYTES = 1024
SIGNIFICANT_KEYS = r"level|lvl|severity|priority|status|response|stack|cause|\bexc\b"
"""A logfmt line without error words can be a problem only if one of its keys matches this."""
_NULL_VALUES = ("null", "nil", "<nil>", "none", "false", "0")
_PAIR = re.compile(r'(?<![^\s])([\w.@-]+)=(?:"((?:[^"\\]|\\.)*)"?|(\S*))')


class _NumericScale(NamedTuple):
    identifying_keys: tuple[str, ...]
    """The scale applies to a record that has all of these keys."""
    levels: dict[int, LogLevel | None]
    """The level from each number up to the next, in ascending order. None means no level."""


_QUIET, _WARNING, _ERROR, _CRITICAL = LogLevel
_SYSLOG_LEVELS: dict[int, LogLevel | None] = {0: _CRITICAL, 3: _ERROR, 4: _WARNING, 5: _QUIET, 8: None}
_OPENTELEMETRY_LEVELS: dict[int, LogLevel | None] = {1: _QUIET, 13: _WARNING, 17: _ERROR, 21: _CRITICAL}
_SCALES_BY_KEY: dict[str, dict[int, LogLevel | None]] = {
    "priority": _SYSLOG_LEVELS,
    "levelno": {0: _QUIET, 30: _WARNING, 40: _ERROR, 50: _CRITICAL},  # Python
    "severitynumber": _OPENTELEMETRY_LEVELS,
    "severity_number": _OPENTELEMETRY_LEVELS,
}
_SCALES = (
    _NumericScale(("reqid", "remoteaddr"), {0: _QUIET, 2: _WARNING, 3: _ERROR, 4: _CRITICAL}),  # Nextcloud
    _NumericScale(("providername",), {0: _QUIET, 1: _CRITICAL, 2: _ERROR, 3: _WARNING, 4: _QUIET}),  # Windows
    _NumericScale(("short_message",), _SYSLOG_LEVELS),  # GELF
    _NumericScale(("facility",), _SYSLOG_LEVELS),
)
# These ranges do not overlap, so they need no identifying key. 0 is debug or info far more often than emerg.
# fmt: off
_DEFAULT_SCALE: dict[int, LogLevel | None] = {
    1: _CRITICAL, 3: _ERROR, 4: _WARNING, 5: _QUIET,  # syslog
    8: _ERROR,  # slog
    9: _QUIET, 40: _WARNING, 50: _ERROR, 60: _CRITICAL,  # pino, Bunyan
    100: _QUIET, 300: _WARNING, 400: _ERROR, 500: _CRITICAL,  # Monolog
    700: _QUIET, 900: _WARNING, 1000: _ERROR,  # java.util.logging
}
# fmt: on


def parse_logfmt(text: str) -> Fields:
    return {key: quoted.replace('\\"', '"') or bare for key, quoted, bare in _PAIR.findall(text)}


def parse_json(text: str) -> Fields | None:
    try:
        return from_json(text, allow_partial="trailing-strings")  # a long line may be truncated
    except ValueError:
        return None


def move_large_fields_last(text: str) -> str:
    """Reorder the JSON object in `text`, if any, so that truncation removes only its largest values."""
    start = text.find("{", 0, MAX_HEADER_LENGTH)
    fields = parse_json(text[start:]) if start >= 0 else None
    return text[:start] + to_json(_sort_fields(fields, _MAX_KEY_DEPTH)).decode() if fields else text


def _sort_fields(fields: Fields, depth: int) -> Fields:
    def get_sort_key(key: str) -> int:
        return 0 if key.lower() in LEVEL_KEYS else max(len(to_json(fields[key])), _SMALL_VALUE_BYTES)

    items = ((key, fields[key]) for key in sorted(fields, key=get_sort_key))
    return {
        key: _sort_fields(cast(Fields, value), depth - 1) if depth > 1 and isinstance(value, dict) else value
        for key, value in items
    }


def flatten_fields(fields: Fields, depth: int = _MAX_KEY_DEPTH) -> Fields:
    """Return `fields` with lowercase keys, and nested keys up to `depth` joined as in `log.level`."""
    flat = {key.lower(): value for key, value in fields.items()}
    for key, value in list(flat.items()) if depth > 1 else ():
        if isinstance(value, dict):
            for inner, item in flatten_fields(cast(Fields, value), depth - 1).items():
                flat[f"{key}.{inner}"] = item
                if key in ("fields", "record") and "." not in inner:
                    flat.setdefault(inner, item)
    return flat


def get_level(fields: Fields) -> LogLevel | None:
    for key in LEVEL_KEYS:
        if key in fields and (level := _parse_level(fields, key)) is not None:
            return level
    return LogLevel.QUIET if "@t" in fields else None  # Serilog omits "Information"


def _parse_level(fields: Fields, key: str) -> LogLevel | None:
    value = fields[key]
    name = str(cast(Fields, value).get("name") if isinstance(value, dict) else value).strip()
    if len(key) == 1 and not name.isupper():  # MongoDB's "s": "E", but not any other one-letter key
        return None
    if not (name.isdecimal() and len(name) <= 4):
        return LEVEL_NAMES.get(name.lower(), LEVEL_LETTERS.get(name.upper(), TRANSLATED_LEVELS.get(name)))
    scales = (scale.levels for scale in _SCALES if all(key in fields for key in scale.identifying_keys))
    levels = _SCALES_BY_KEY.get(key) or next(scales, _DEFAULT_SCALE)
    return next((level for minimum, level in reversed(levels.items()) if int(name) >= minimum), None)


def get_message(fields: Fields) -> str:
    return _get_first_value(fields, _MESSAGE_KEYS)


def add_context(message: str, fields: Fields) -> str:
    """Prefix `message` with the logger name and HTTP status, which distinguish similar messages."""
    status = get_http_status(fields)
    parts = (_get_first_value(fields, _ORIGIN_KEYS), f"status {status}" if status else "", message)
    return " ".join(filter(None, parts))


def get_timestamp(fields: Fields) -> str:
    return _get_first_value(fields, (*_TIME_KEYS, "t.$date", "time_iso8601", "startutc"))


def get_error(fields: Fields) -> str:
    """Return the error field of a line, followed by its stack trace if present."""
    error = _get_first_value(fields, _ERROR_KEYS)
    for key in ("err", "error", "exception"):
        if isinstance(fields.get(key), dict):
            parts = (_get_first_value(fields, [f"{key}.{part}"]) for part in _ERROR_PARTS)
            error = ": ".join(filter(None, parts))
    error = "" if error.lower() in _NULL_VALUES else error
    return "\n".join(filter(None, (error, _get_first_value(fields, _TRACE_KEYS))))


def get_http_status(fields: Fields) -> int | None:
    status = _get_first_value(fields, _STATUS_KEYS)
    return int(status) if len(status) == 3 and status.isdecimal() else None


def get_server_error(fields: Fields, has_level: bool) -> int | None:
    """Return the record's 5xx status. If `has_level`, a bare status key counts only beside a request key."""
    status = _get_first_value(fields, _RESPONSE_STATUS_KEYS)
    if not status and (status := _get_first_value(fields, _STATUS_KEYS)).startswith("5"):
        status = status if not has_level or any(key.endswith(_REQUEST_KEY_SUFFIXES) for key in fields) else ""
    return int(status) if len(status) == 3 and status.isdecimal() and status[0] == "5" else None


def decode_journal_field(value: object) -> str:
    """Decode a journal field, which is a list of bytes if it has color codes or is not UTF-8."""
    if not isinstance(value, list):
        return "" if value is None else str(value)
    items = cast(list[Any], value)
    if all(isinstance(item, int) and 0 <= item < 256 for item in items):
        return bytes(items).decode(errors="replace")
    return str(items[0])


def _get_first_value(fields: Fields, keys: Iterable[str]) -> str:
    for key in keys:
        value = fields.get(key)
        if value and isinstance(value, str | int | float):
            return str(value)
    return ""
