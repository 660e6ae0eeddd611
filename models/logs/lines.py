"""Parses one log line: removes its envelope and extracts its level and message."""

import re
from dataclasses import dataclass

from . import access, fields, levels
from .fields import Fields
from .levels import ERROR_WORDS, LEVEL_LETTERS, LEVEL_NAMES, LogLevel
from .stack_traces import CRASH
from .system_failures import FAILURE_PATTERNS

MAX_LINE_BYTES = 65_536
"""The remainder of a longer line is skipped."""
MAX_JSON_LINE_BYTES = 4 * 1024 * 1024
"""Up to this size, a JSON record is parsed whole and loses only its largest values."""

_DOCKER_PREFIX = '{"log":"'
_ANSI_ESCAPE = re.compile(r"(?:\x1b|#033)\[[0-9;?]{0,40}[A-Za-z]")
_ISO_TIMESTAMP = r"\d{4}-\d\d-\d\dT[\d:.]{8,18}(?:Z|[+-]\d\d:?\d\d)?"
_ENVELOPE = re.compile(
    rf"{_ISO_TIMESTAMP} std(?:out|err) (?P<cri>[FP]) ?"
    r"|<(?P<priority>\d{1,3})>(?:1 \S+ \S+ (?P<app>\S+) \S+ \S+ (?:-|(?:\[(?:[^\]\\]|\\.)*\])+) ?\ufeff?)?"
    r"|(?P<container>[A-Za-z][\w.-]{0,80}) +\| ?"
)
_SYSLOG = re.compile(
    rf"(?:(?:[\d-]\S* (?:\S+ ){{0,3}}?)??[A-Z][a-z][a-z] [ \d]?\d \d\d:\d\d:\d\d(?:\.\d+)?|{_ISO_TIMESTAMP})"
    r" (?P<host>[\w.@/#-]+) "
    r"(?P<program>[\w./()@-]+(?:(?: [A-Z][\w.-]*){1,3}(?=\[))?)(?:\[\d+\](?: \([^)]{1,200}\))?)?:(?: |$)"
)
_RESERVED_WORDS = frozenset((*LEVEL_NAMES, *ERROR_WORDS, *map(str.lower, LEVEL_LETTERS))) - {"system", "log"}
_LOGFMT = re.compile(r'(?:[\w.@-]+=(?:"(?:[^"\\]|\\.)*"|[^\s"]*) +){2}|[\w.]+=\S+ [\w.]+=')
_LOGFMT_LEVEL = re.compile(
    r'(?:[\w.@-]+=(?:"(?:[^"\\]|\\.)*+"|[^\s"]*+) ++)*?(?:level|lvl|severity)="?([A-Za-z]+)\b'
)
# How far `find_explicit_level` looks past a level: briefly after capitals, further after a letter or word.
_CONTEXT = re.compile(r'(?<=[A-Z]{2}).|(?<=I) [a-z]+.|/..|\d|[ "]*[^ "].?')
# The letters of a hexadecimal id are not a word.
_TWO_WORDS = re.compile(r"[^\W\d]{2}(?<![0-9a-f]{8})\W++(?![0-9a-f]{8})[^\W\d]{2}")
# These are followed by a unit's description, such as "GRUB failed boot detection".
_SYSTEMD_PROGRESS = ("Starting ", "Started ", "Finished ", "Stopping ", "Stopped ", "Reached target ")
_CRIT_PRIORITY = 2
_SUDO_AUTH_FAILURE = re.compile(
    r"incorrect password attempt|a password is required|authentication failure|conversation failed"
    r"|auth could not identify password"
)


@dataclass(slots=True)
class LogLine:
    text: str
    """The text quoted in alerts."""
    body: str
    """The text without the envelope of syslog, the journal or a container runtime."""
    message: str = ""
    """The part that is normalized into the pattern."""
    level: LogLevel = LogLevel.QUIET
    has_explicit_level: bool = False
    """Whether the level comes from a field rather than from keywords."""
    source: str = ""
    """The program or container."""
    priority: int | None = None
    timestamp: str = ""
    """The timestamp field. If empty, the timestamp is searched for in `text`."""
    error: str = ""
    """The error or stack trace in the fields of a structured line."""
    is_partial: bool = False
    """Whether a container runtime split the line, so that the next line continues it."""
    is_system_failure: bool = False
    """Whether the line reports a failure of the host, such as a degraded array."""
    quiet_prefix_length: int = 0
    """Any line that starts with this many of the same characters, ignoring digits, is quiet."""


def parse_line(text: str) -> LogLine:
    has_color = "\x1b" in text or "#033" in text
    if has_color:
        text = _ANSI_ESCAPE.sub("", text).replace("\x1b", "")
    line = LogLine(text, text)
    if text[:1] != "{":
        _unwrap_envelope(line)
    _parse_body(line)
    if failure := FAILURE_PATTERNS.get(line.source.rpartition("/")[2]):
        line.is_system_failure = bool(failure.search(line.body))
        line.level = max(line.level, LogLevel.ERROR) if line.is_system_failure else line.level
    if has_color or failure or line.priority is not None or line.is_partial:
        line.quiet_prefix_length = 0
    return line


def _unwrap_envelope(line: LogLine) -> None:
    if match := _ENVELOPE.match(line.body):
        if (match["container"] or "").lower() in _RESERVED_WORDS:
            return
        line.body = line.body[match.end() :]
        line.source = match["app"] or match["container"] or ""
        line.is_partial = match["cri"] == "P"
        if match["priority"]:
            line.priority = int(match["priority"]) % 8
    if match := _SYSLOG.match(line.body):
        host, program = match["host"].lower(), match["program"]
        # "10:00:00Z ERROR db: gone" and "10:00:00Z backup failed: full" only look like syslog.
        if host not in _RESERVED_WORDS and _RESERVED_WORDS.isdisjoint(program.lower().split()):
            line.body, line.source = line.body[match.end() :], program


def _parse_body(line: LogLine, wrapped: bool = False) -> None:
    body = line.message = line.body
    if body[:1] == "{" and (values := fields.parse_json(body)):
        if wrapped or not _unwrap_json(line, values):
            _apply_fields(line, fields.flatten_fields(values))
        return
    if "=" in body[:40]:
        match = _LOGFMT_LEVEL.match(body)
        is_quiet = match and LEVEL_NAMES.get(match[1].lower()) is LogLevel.QUIET
        if match and is_quiet and not access.has_server_error_token(body):
            line.has_explicit_level = True
            line.quiet_prefix_length = len(line.text) - len(body) + match.end() + 1
            return
        if is_quiet or _LOGFMT.match(body):
            values = fields.flatten_fields(fields.parse_logfmt(body))
            if fields.get_level(values) is not None or fields.get_message(values):
                _apply_fields(line, values)
                return
    _parse_text(line)


def _parse_text(line: LogLine) -> None:
    body = line.body
    request = access.find_request(body)
    header_length = min(request.start(), levels.MAX_HEADER_LENGTH) if request else levels.MAX_HEADER_LENGTH
    explicit = levels.find_explicit_level(body, header_length)
    if explicit and (explicit.is_certain or (line.priority is None and not request)):
        # The program's own level overrides the envelope's: Docker marks all of stderr as errors.
        line.level, line.has_explicit_level = explicit.level, True
        # If the level may be a word of the message, the text before it stays in the message.
        if explicit.is_certain and _TWO_WORDS.search(body, explicit.end):
            line.message = body[explicit.end :]
        if explicit.is_certain and (context := _CONTEXT.match(body, explicit.end)):
            line.quiet_prefix_length = len(line.text) - len(body) + context.end()
    elif request:
        _apply_http_status(line, int(request["status"]))
    elif line.priority is not None:
        line.level, line.has_explicit_level = levels.SYSLOG_PRIORITIES[line.priority], True
    elif not (line.source == "systemd" and body.startswith(_SYSTEMD_PROGRESS)):
        line.level = LogLevel.ERROR if CRASH.match(body) else levels.infer_level(body)
    _apply_server_error(line, body)


def _apply_server_error(line: LogLine, text: str) -> None:
    """Make a quiet line an error if `text` reports a 5xx response: servers log every request as info."""
    if not line.level and (request := access.find_server_error(text)):
        _apply_http_status(line, int(request["status"]))


def _apply_http_status(line: LogLine, status: int) -> None:
    line.has_explicit_level = True
    if status >= 500:
        line.level, line.message = LogLevel.ERROR, f"HTTP {status}"


def _apply_fields(line: LogLine, values: Fields) -> None:
    level, message = fields.get_level(values), fields.get_message(values)
    line.timestamp = line.timestamp or fields.get_timestamp(values)
    line.error = fields.get_error(values)
    line.message = message or line.error or line.body
    if not level and (status := fields.get_server_error(values, has_level=level is not None)):
        _apply_http_status(line, status)
    elif level is not None:
        line.level, line.has_explicit_level = level, True
        line.message = fields.add_context(line.message, values) if level else line.message
    elif status := fields.get_http_status(values):
        _apply_http_status(line, status)
    elif explicit := levels.find_explicit_level(message):
        line.level, line.has_explicit_level = explicit.level, True
    elif line.error and "reason" not in values:
        line.level = LogLevel.ERROR
    else:
        line.level = levels.infer_level(line.message)
    _apply_server_error(line, message)


def _unwrap_json(line: LogLine, values: Fields) -> bool:
    """Unwrap a Docker json-file or journal entry, and return whether `values` was one."""
    if isinstance(values.get("log"), str):
        message, line.timestamp = values["log"], str(values.get("time", ""))
        line.is_partial = "stream" in values and len(message) >= 16_000 and not message.endswith("\n")
    elif "MESSAGE" in values:
        message = fields.decode_journal_field(values["MESSAGE"])
        line.timestamp = str(values.get("__REALTIME_TIMESTAMP", ""))
        line.source = fields.decode_journal_field(values.get("SYSLOG_IDENTIFIER") or values.get("_COMM"))
        priority = str(values.get("PRIORITY"))
        # journald records all of a service's stdout as info, so that priority is meaningless.
        if priority in tuple("01234567") and (priority, values.get("_TRANSPORT")) != ("6", "stdout"):
            line.priority = int(priority)
    else:
        return False
    raw_text = line.text
    line.body = _ANSI_ESCAPE.sub("", message).rstrip("\r\n")
    line.text = f"{line.source}: {line.body}" if line.source else line.body
    _parse_body(line, wrapped=True)
    prefix = _DOCKER_PREFIX + line.text[: line.quiet_prefix_length]
    is_verbatim = line.quiet_prefix_length and raw_text.startswith(prefix)
    line.quiet_prefix_length = len(_DOCKER_PREFIX) + line.quiet_prefix_length if is_verbatim else 0
    return True


def is_system_alert(line: LogLine) -> bool:
    """Return whether `line` has priority crit or higher, or reports a failure of the host."""
    if line.is_system_failure:
        return True
    if line.source.startswith("sudo") and _SUDO_AUTH_FAILURE.search(line.body):
        return False
    if line.priority is not None:
        return line.priority <= _CRIT_PRIORITY
    # Syslog files rarely have priorities. "fatal" is excluded: programs use it for a single connection.
    from_journal = bool(line.timestamp)
    return line.level is LogLevel.CRITICAL and not from_journal and "fatal" not in line.body.lower()
