"""An `[actions.NAME]` table."""

import shlex
from collections.abc import Mapping
from datetime import timedelta
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, StringConstraints

from ..common.base import ConfigSection, coerce_to_list
from ..common.command_line import Command
from ..common.masking import mask_data
from ..common.times import HOUR, MINUTE, Duration

MAX_COMMAND_LENGTH = 1000
"""A notification shows the command without truncation."""
BASE_VARIABLES = (
    "DBUS_SESSION_BUS_ADDRESS", "DOCKER_CONTEXT", "DOCKER_HOST", "HOME", "LANG", "LC_ALL", "LC_CTYPE",
    "LOGNAME", "PATH", "TMPDIR", "TZ", "USER", "XDG_RUNTIME_DIR",
)  # fmt: skip
"""The variables that every action inherits. An allowlist, because a secret may have any name."""


def _validate_command(command: tuple[str, ...]) -> tuple[str, ...]:
    if len(shlex.join(command)) > MAX_COMMAND_LENGTH:
        raise ValueError(f"the command exceeds {MAX_COMMAND_LENGTH:,} characters; move it into a script")
    return command


def _validate_checks(checks: tuple[str, ...]) -> tuple[str, ...]:
    if not checks:
        raise ValueError('name at least one check, like ["shop"]')
    return checks


def _validate_timeout(timeout: timedelta) -> timedelta:
    if timeout > HOUR:
        raise ValueError("must be at most 1h")
    return timeout


def _validate_variable_name(name: str) -> str:
    if not name.isidentifier():
        raise ValueError("expected the name of an environment variable, without a value")
    return name


_Timeout = Annotated[Duration, AfterValidator(_validate_timeout)]
_VariableName = Annotated[str, AfterValidator(_validate_variable_name)]


class Action(ConfigSection):
    command: Annotated[Command, AfterValidator(_validate_command)]
    """A list of arguments, or a string that is split at unquoted spaces. No shell is used."""
    checks: Annotated[tuple[str, ...], BeforeValidator(coerce_to_list), AfterValidator(_validate_checks)]
    """Names or globs of the checks whose incidents offer the action."""
    description: Annotated[str, StringConstraints(strip_whitespace=True, max_length=300)] = ""
    """What it does and when it helps. People and the LLM see it."""
    timeout: _Timeout = MINUTE
    """After this time, the command's process group is killed. At most 1h."""
    recovery_timeout: _Timeout = MINUTE
    """How long after the command's exit the check may still fail before it is reported as not fixed."""
    directory: Path = Path()
    """The working directory, relative to Pulse's home."""
    pass_environment: Annotated[tuple[_VariableName, ...], BeforeValidator(coerce_to_list)] = ()
    """Variables of Pulse's environment that the command needs, besides basic ones such as `PATH`."""

    @property
    def masked_command(self) -> str:
        """The command in shell quoting, with secrets masked."""
        return shlex.join(mask_data({"command": self.command})["command"])

    def matches_check(self, check: str) -> bool:
        return any(check == pattern or fnmatchcase(check, pattern) for pattern in self.checks)

    def filter_environment(self, environment: Mapping[str, str]) -> dict[str, str]:
        names = (*BASE_VARIABLES, *self.pass_environment)
        return {name: environment[name] for name in names if name in environment}
