"""Generates the input of `logs.py`: synthetic logs, and endless variations of a sample file."""

import json
import random
import re
import string
import time
from datetime import UTC, datetime, timedelta
from itertools import count, cycle

from prefect_pulse.models.logs.timestamps import find_timestamp

START = datetime(2027, 1, 4, tzinfo=UTC)
INFO_MESSAGES = (
    "request {id} served in {n} ms",
    "cache hit for key session:{id}",
    "user {n} signed in from 10.0.{n}.7",
    "job {id} finished with {n} rows written to /srv/data/{id}.csv",
)
ERROR_MESSAGES = ("connection to 10.0.{n}.7 failed after {n} ms", "job {id} failed: disk quota exceeded")
FORMATS = {
    "text": lambda time_text, level, message: (
        f"2027-01-04 {time_text},123 {level.upper()} [main] shop.api: {message}"
    ),
    "json": lambda time_text, level, message: json.dumps(
        {"time": f"2027-01-04T{time_text}Z", "level": level, "msg": message}
    ),
    "logfmt": lambda time_text, level, message: f'ts=2027-01-04T{time_text}Z level={level} msg="{message}"',
    "syslog": lambda time_text, _, message: f"Jan  4 {time_text} nas shop[812]: {message}",
    "access": lambda time_text, level, message: (
        f"10.0.0.{len(message)} - - [04/Jan/2027:{time_text} +0000]"
        f' "GET /{message.replace(" ", "/")} HTTP/1.1"'
        f' {200 if level == "info" else 502} 512 "-" "curl/8.5"'
    ),
}
_VARIABLE = re.compile(
    r"(?P<octets>(?<=\d\.)\d{1,3}\.\d{1,3}(?![.\d]))|(?P<hex>\b(?=\d*[a-f])[0-9a-f]{8,}\b)|\d{4,}"
)


def generate_log_lines(format_name, error_share=0.01):
    rng = random.Random(0)
    for second in cycle(range(86_400)):
        level, messages = ("error", ERROR_MESSAGES) if rng.random() < error_share else ("info", INFO_MESSAGES)
        message = rng.choice(messages).format(id=rng.randbytes(8).hex(), n=rng.randrange(255))
        yield FORMATS[format_name](time.strftime("%H:%M:%S", time.gmtime(second)), level, message)


def generate_stack_traces():
    """Yield a text log in which half of the records are errors with a Java stack trace of 20 frames."""
    for line in generate_log_lines("text", error_share=0.5):
        yield line
        if " ERROR " in line:
            yield f"java.sql.SQLException: {line.rpartition(': ')[2]}"
            yield from (
                f"\tat org.shop.Layer{name}.call(Layer{name}.java:{ord(name)})" for name in "ABCDEFGHIJ" * 2
            )


def generate_unique_errors():
    rng = random.Random(0)
    while True:
        words = ("".join(rng.choices(string.ascii_lowercase[6:], k=7)) for _ in range(5))
        yield f"2027-01-04 10:00:00 ERROR {' '.join(words)}"


def vary_sample(lines):
    """Yield `lines` endlessly, one second apart, with random ids, addresses and numbers of 4 or more digits.

    Shorter numbers stay, because an HTTP status or a numeric level decides whether a line is an error.
    """
    rng = random.Random(0)

    def randomize_value(match):
        if match["octets"]:
            return f"{rng.randrange(256)}.{rng.randrange(256)}"
        return (
            f"{rng.getrandbits(4 * len(match[0])):0{len(match[0])}x}"
            if match["hex"]
            else str(rng.randrange(10 ** len(match[0])))
        )

    timestamps = [find_timestamp(line, START, UTC) for line in lines]
    for second, (line, timestamp) in zip(count(), cycle(zip(lines, timestamps, strict=True))):
        start, end = timestamp.match.span() if timestamp else (0, 0)
        time_text = _format_like(timestamp.match, START + timedelta(seconds=second)) if timestamp else ""
        yield (
            _VARIABLE.sub(randomize_value, line[:start])
            + time_text
            + _VARIABLE.sub(randomize_value, line[end:])
        )


def _format_like(match, timestamp):
    """Return the text of `match` with the day and the time of `timestamp`."""
    values = {name: getattr(timestamp, name) for name in ("day", "hour", "minute", "second")}
    values["epoch"] = int(timestamp.timestamp())
    names = [name for name in values if match.groupdict().get(name)]
    text = match.string[: match.end()]
    for name in sorted(names, key=match.start, reverse=True):
        text = f"{text[: match.start(name)]}{values[name]:02}{text[match.end(name) :]}"
    return text[match.start() :]
