"""Estimates, from 0 to 1, how strongly a failure, log line, change or metric indicates a cause."""

import re
from math import log1p

from ..changes import ChangeKind
from ..checks.readings import Reading, Status
from ..logs.levels import LogLevel

SYMPTOM_MAGNITUDE = 0.4
"""Up to this magnitude, an observation reports that something else failed, and not why."""
RESPONSE_MAGNITUDE, EXPLICIT_CAUSE_MAGNITUDE = 0.3, 0.95
CHANGE_MAGNITUDES = {
    ChangeKind.CONFIG_FILE: 1.0,
    ChangeKind.MANUAL: 1.0,
    ChangeKind.IMAGE: 1.0,
    ChangeKind.REBOOT: 0.9,
    ChangeKind.PACKAGE: 0.65,
    ChangeKind.RESTART: 0.6,
    ChangeKind.ACTION: 0.6,
    ChangeKind.PULSE_CONFIG: 0.5,
}

_FAILURE_MAGNITUDES = {
    "disk": 0.9,
    "memory": 0.85,
    "process": 0.75,
    "systemd": 0.75,
    "docker": 0.75,
    "tcp": 0.55,
    "cpu": 0.5,
}
_LEVEL_MAGNITUDES = {
    LogLevel.QUIET: 0.32,
    LogLevel.WARNING: 0.42,
    LogLevel.ERROR: 0.65,
    LogLevel.CRITICAL: 0.88,
}
_EXPLICIT_CAUSE = re.compile(
    r"no space left|disk (?:is )?full|quota exceeded|read-only file ?system|out of memory|outofmemory"
    r"|memoryerror|oom[- _]?kill|cannot allocate memory|too many (?:open files|connections|clients)"
    r"|connection slots|segfault|segmentation fault|core dumped|i/o error|input/output error"
    r"|certificate.{0,40}(?:expired|not yet valid|verify failed|not trusted|mismatch)|expired certificate"
    r"|(?:received|caught|got) .{0,20}(?:shutdown|sig(?:term|kill|quit|int))|shutdown request"
    r"|(?:killed|terminated) (?:by|with) signal|exited on signal",
    re.IGNORECASE,
)
_STATE_CHANGE = re.compile(
    r"\b(?:shut(?:ting)? ?down|stopp(?:ing|ed)|exit(?:ing|ed)|terminat(?:ing|ed)|killed|sig(?:term|hup|kill)"
    r"|reload(?:ing|ed)?|reconfiguring|restarting|deploy(?:ing|ed)?|migrat(?:ing|ion)|failover|deadlock"
    r"|waiting for .{0,30}lock|(?:drop|alter|truncate|lock) table|revoked?|maintenance|read-only)\b",
    re.IGNORECASE,
)
_CONNECTION_SYMPTOM = re.compile(
    r"connection (?:was )?(?:refused|reset|closed|timed out|aborted)|econn(?:refused|reset)|broken pipe"
    r"|(?:could not|cannot|can't|unable to|failed to) connect|connect\(\) failed|no live upstreams"
    r"|upstream (?:timed out|prematurely closed)|closed the connection|no response within",
    re.IGNORECASE,
)
_RESPONSE_SYMPTOM = re.compile(
    r"\b(?:http|status)[ =:]{1,2}5\d\d\b|bad gateway|gateway time-?out|service unavailable"
    r"|internal server error",
    re.IGNORECASE,
)
_SATURATING_DEVIATION = 100


def estimate_line_magnitude(message: str, level: LogLevel) -> float:
    """Return the magnitude of a log record. `message` is its exception, if it has one."""
    if _EXPLICIT_CAUSE.search(message):
        return EXPLICIT_CAUSE_MAGNITUDE
    if _CONNECTION_SYMPTOM.search(message):
        return min(SYMPTOM_MAGNITUDE, _LEVEL_MAGNITUDES[level])
    if _RESPONSE_SYMPTOM.search(message):
        return 0.25
    if level >= LogLevel.ERROR and "FATAL" in message:  # PostgreSQL's FATAL has the level of an error
        return _LEVEL_MAGNITUDES[LogLevel.CRITICAL]
    return max(_LEVEL_MAGNITUDES[level], 0.6 if _STATE_CHANGE.search(message) else 0)


def estimate_failure_magnitude(check_type: str, reading: Reading) -> float:
    if reading.status in (Status.WARN, Status.UNKNOWN):
        return 0.25
    if _EXPLICIT_CAUSE.search(reading.headline):
        return EXPLICIT_CAUSE_MAGNITUDE
    if check_type in _FAILURE_MAGNITUDES:
        return _FAILURE_MAGNITUDES[check_type]
    if _CONNECTION_SYMPTOM.search(reading.headline):
        return 0.35
    return {"http": RESPONSE_MAGNITUDE, "tls": 0.85}.get(check_type, 0.6)


def estimate_deviation_magnitude(value: float, usual_low: float, usual_high: float) -> float:
    """Return the logarithm of the distance of `value` from the usual range, in widths of that range."""
    distance = max(usual_low - value, value - usual_high, 0)
    # A nearly constant metric would make any deviation significant.
    width = max(usual_high - usual_low, 0.01 * abs(usual_high), 1e-9)
    return min(log1p(distance / width) / log1p(_SATURATING_DEVIATION), 1)
