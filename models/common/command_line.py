"""A command in the configuration: a program and its arguments, without a shell."""

import re
import shlex
from collections.abc import Sequence
from typing import Annotated, cast

from pydantic import BeforeValidator

_QUOTED = re.compile(r"""\\.|'[^']*'|"(?:[^"\\]|\\.)*\"""", re.DOTALL)
_SHELL_OPERATORS = {"|", "||", "&&", "&", ";", "<", ">", ">>", "2>", "2>&1", ">/dev/null", "2>/dev/null"}


def _parse_command(value: object) -> tuple[str, ...]:
    if isinstance(value, str):
        if operators := _SHELL_OPERATORS.intersection(_QUOTED.sub("_", value).split()):
            raise ValueError(f'{min(operators)!r} needs a shell, but none is used; write ["sh", "-c", "…"]')
        try:
            value = shlex.split(value)
        except ValueError as error:
            raise ValueError(f"failed to split the command into arguments: {str(error).lower()}") from None
    arguments = cast(Sequence[object], value) if isinstance(value, list | tuple) else ()
    if not arguments or not arguments[0] or any(type(item) not in (str, int, float) for item in arguments):
        raise ValueError('a command is a program and its arguments, like ["check_load", "-w", "4"]')
    if any("\0" in str(argument) for argument in arguments):
        raise ValueError("a command must not contain a NUL character")
    return tuple(map(str, arguments))


Command = Annotated[tuple[str, ...], BeforeValidator(_parse_command)]
