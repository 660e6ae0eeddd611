"""Decides whether a line continues the preceding record, as a stack frame does."""

import re

from . import stack_traces
from .levels import LogLevel
from .lines import LogLine
from .records import LogRecord
from .stack_traces import CHAINED, CRASH, EXCEPTION, FRAME, LOGGED_EXCEPTION, TRACEBACK

_LEADING_TIMESTAMP = re.compile(r".{0,40}?\d\d:\d\d:\d\d")
_BRACKETED = re.compile(r"\[[^\]\[]*\]")
_LOGGER = re.compile(r"^\s*\S+ (?:\[[^\]]*\] )?")
_EXCEPTION_NAME = re.compile(r"[\w.]+(?::|$)")


def get_continuation(record: LogRecord, line: LogLine) -> str | None:
    """Return the text that `line` adds to `record`, or None if it starts a new record."""
    if is_trace_line(record, line):
        return line.body
    if line.body.startswith(TRACEBACK) or CRASH.match(line.body):
        return None
    # The rest of a multiline message. A line with error keywords is evaluated separately.
    if not (line.level or line.source or _has_header(line)) and _has_header(record.head):
        return line.body
    return _extract_prefixed_trace(record, line)


def is_standalone(line: LogLine) -> bool:
    """Return whether `line` starts a record after any record that awaits no exception."""
    body = line.body
    if not body.strip() or line.is_partial or is_indented(line) or body.startswith(TRACEBACK):
        return False
    if any(pattern.match(body) for pattern in (CRASH, FRAME, CHAINED, EXCEPTION, LOGGED_EXCEPTION)):
        return False
    has_own_header = line.level or line.source or _has_header(line)
    return bool(has_own_header) and not stack_traces.PREFIXED_FRAME.search(line.message)


def is_indented(line: LogLine) -> bool:
    has_indent = line.body.startswith(("  ", "\t", " \t", "#011"))
    return has_indent and not (line.has_explicit_level and _LEADING_TIMESTAMP.match(line.body))


def is_trace_line(record: LogRecord, line: LogLine) -> bool:
    body, root_cause, is_error = line.body, record.root_cause, record.level >= LogLevel.ERROR
    if CRASH.match(body):
        return is_error and not (root_cause.cause or root_cause.function or CRASH.match(record.head.body))
    if not body.strip() or is_indented(line) or FRAME.match(body) or CHAINED.match(body):
        return True
    if body.startswith(TRACEBACK):
        recent = [*record.first_lines, *(record.last_lines or ())][-2:]
        is_chained = any(CHAINED.match(text) for text in recent)
        return is_chained or (not root_cause.cause and (is_error or _can_precede_traceback(record.head)))
    if root_cause.awaits_exception:
        is_exception = line.source and not line.has_explicit_level and _EXCEPTION_NAME.match(body)
        return bool(is_exception) or not _has_header(line)
    # If the first line is itself a bare exception, a second one starts a new record.
    names_exception = LOGGED_EXCEPTION.match(body) or (is_error and EXCEPTION.match(body))
    return bool(names_exception) and not root_cause.cause and _has_header(record.head)


def _can_precede_traceback(warning: LogLine) -> bool:
    """Return whether `warning` may have been logged with a traceback. A JSON logger would embed it."""
    return not warning.body.startswith("{") and bool(stack_traces.EXCEPTION_CONTEXT.search(warning.message))


def _has_header(line: LogLine) -> bool:
    if EXCEPTION.match(line.body):
        return False
    return line.has_explicit_level or line.body[:1] == "{" or bool(_LEADING_TIMESTAMP.match(line.text))


def _extract_prefixed_trace(record: LogRecord, line: LogLine) -> str | None:
    """Return the trace text of a line that has its own logger header, or None."""
    if line.has_explicit_level and line.level != record.head.level:
        return None
    if match := stack_traces.PREFIXED_FRAME.search(line.message):
        # Only a logger name may precede the frame; otherwise this is a new message that ends in a trace.
        prefix = _BRACKETED.sub("", line.message[: match.start()])
        if not line.has_explicit_level or len(prefix.split()) <= 1:
            return line.message[match.start() :]
    if record.root_cause.awaits_exception and line.has_explicit_level and record.continuation_count:
        rest = _LOGGER.sub("", line.message)
        return rest if rest[:1].isspace() or _EXCEPTION_NAME.match(rest) else None
    return None
