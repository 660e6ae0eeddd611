"""Plain output for the hub's commands, which import neither rich nor the database."""

import json
from collections.abc import Iterable
from typing import Annotated

from cyclopts import Parameter

from ..models.common.masking import mask_secrets

JsonFlag = Annotated[bool, Parameter(name="--json", negative="", help="Print one JSON object per line.")]


def print_escaped(*lines: str) -> None:
    """Print untrusted `lines` with secrets masked, and control characters and line breaks escaped."""
    for line in lines:
        print("".join(char if _is_terminal_safe(char) else ascii(char)[1:-1] for char in mask_secrets(line)))


def print_json_lines(objects: Iterable[object]) -> None:
    for item in objects:
        print(json.dumps(item))


def _is_terminal_safe(character: str) -> bool:
    return character.isprintable() or character in "\t\u00a0\u200c\u200d"
