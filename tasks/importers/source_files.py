"""Reads an export within a size limit."""

import json
import sys
from pathlib import Path

from ...models.common.base import PulseError

MAX_SOURCE_BYTES = 20_000_000
STANDARD_INPUT = Path("-")


def read_source_text(path: Path) -> str:
    """Return the text of a file or of standard input, in UTF-8, or in UTF-16 as PowerShell saves it."""
    with sys.stdin.buffer if path == STANDARD_INPUT else path.open("rb") as stream:
        content = stream.read(MAX_SOURCE_BYTES + 1)
    if len(content) > MAX_SOURCE_BYTES:
        raise PulseError(f"it is larger than {MAX_SOURCE_BYTES // 1_000_000} MB")
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        raise PulseError(f"invalid {error.encoding.upper()} at byte {error.start}") from None


def read_json(path: Path) -> object:
    try:
        return json.loads(read_source_text(path))
    except ValueError as error:
        raise PulseError(f"invalid JSON: {error}") from None
    except RecursionError:
        raise PulseError("the JSON is nested too deeply") from None
