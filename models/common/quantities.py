"""Parsers and field types for percentages, sizes and regular expressions."""

import re
from contextlib import suppress
from typing import Annotated

from humanize import naturalsize
from pydantic import BeforeValidator, ByteSize, PlainValidator, TypeAdapter

from .expressions import TimedPattern

_BYTE_SIZE_ADAPTER = TypeAdapter(ByteSize)
_SIZE = re.compile(r"\s*\d*\.?\d+\s*[a-z]*\s*", re.IGNORECASE)


def parse_percent(value: object) -> float:
    """Parse `80` or `"80%"`."""
    with suppress(ValueError):
        if 0 <= (number := float(str(value).strip().removesuffix("%"))) <= 100:
            return number
    raise ValueError(f'{value!r} is not a percentage from 0 to 100; write it like 80 or "80%"')


def parse_size(value: object) -> int:
    """Parse `10 MB`, `1.5GiB` or `500k` into bytes. A bare number is a byte count."""
    # pydantic stops at the first invalid character, and would parse "1,5 GB" as one byte.
    if _SIZE.fullmatch(str(value)):
        with suppress(ValueError):
            return int(_BYTE_SIZE_ADAPTER.validate_python(str(value)))
    raise ValueError(f'{value!r} is not a size; write it like "10 MB" or "1.5 GiB"')


def parse_pattern(value: object, *, flags: int = 0) -> TimedPattern:
    match value:
        case TimedPattern():
            return value
        case str():
            return TimedPattern(value, flags)
        case re.Pattern(pattern=str(source)):  # pyright: ignore[reportUnknownMemberType]
            return TimedPattern(source, value.flags)
        case _:
            raise ValueError(f"{value!r} is not a regular expression; write it as a string")


def format_size(byte_count: float) -> str:
    """Format `byte_count` in decimal units (kB, MB)."""
    return naturalsize(byte_count).replace("Byte", "byte")


Percent = Annotated[float, BeforeValidator(parse_percent)]
Size = Annotated[int, BeforeValidator(parse_size)]
Pattern = Annotated[TimedPattern, PlainValidator(parse_pattern)]
