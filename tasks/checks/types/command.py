"""Checks the exit code and output of a program, by the conventions of Nagios plugins."""

import re
from itertools import islice
from typing import Annotated

from pydantic import AfterValidator, SecretStr

from ....models.checks.nagios import parse_plugin_output
from ....models.checks.readings import Reading, Status
from ....models.common.base import PulseError
from ....models.common.command_line import Command
from ....models.common.masking import is_secret_name, mask_data, mask_secrets, register_secret
from ....models.common.text import truncate_text
from ....models.common.times import format_duration
from ....utils.commands import CommandResult, run_command
from ..base import Check, ProbeContext
from ..failures import CheckFailure, build_unknown, format_excerpt, normalize_cause

MAX_METRICS = 100
MAX_OUTPUT_LENGTH = 3000

_STATUS_BY_EXIT_CODE = {0: Status.OK, 1: Status.WARN, 2: Status.CRITICAL}
# The stack traces of runtimes that exit with 1 on an uncaught exception.
_STACK_TRACE = re.compile(
    r"Traceback \(most recent call last\):"  # Python
    r"|^[ \t]++at .*:\d++(?::\d++)?\)?$"  # Node.js, Deno, Bun, the JVM
    r"|:\d{1,9}:in [`']"  # Ruby
    r"|^stack traceback:",  # Lua
    re.MULTILINE,
)


def _validate_environment(environment: dict[str, SecretStr]) -> dict[str, SecretStr]:
    for name, value in environment.items():
        if not name.isidentifier():
            raise ValueError(f"{name!r} is not a valid environment variable name")
        if is_secret_name(name):
            register_secret(value.get_secret_value())
    return environment


Environment = Annotated[dict[str, SecretStr], AfterValidator(_validate_environment)]


class CommandCheck(Check):
    command: Command
    """A list of arguments, or a string that is split at unquoted spaces. No shell is used."""
    nagios: bool = True
    """Use Nagios exit codes. Set to false for an ordinary script, whose exit code 1 is a failure."""
    environment: Environment = {}
    """Additional environment variables. The values of those with secret-like names are masked."""

    def run_probe(self, probe: ProbeContext) -> Reading:
        environment = {name: value.get_secret_value() for name, value in self.environment.items()}
        timeout_s = self.timeout.total_seconds()
        try:
            result = run_command(self.command, probe.home.path, timeout_s, environment=environment)
        except PulseError as error:
            return build_unknown(str(error), "can't be run")

        text, values = parse_plugin_output(result.stdout)
        program, code = self.command[0], result.exit_code
        if code is None:
            status, cause = Status.CRITICAL, "timeout"
            exit_message = f"{program} did not finish within {format_duration(self.timeout)}"
        elif self.nagios and _has_crashed(result):
            # The end of a Python trace names the exception; other runtimes name it first.
            errors = mask_secrets(result.stderr.strip() or result.stdout.strip())
            summary = errors.rpartition("\n")[2] if "Traceback (" in errors else errors.partition("\n")[0]
            message = f"{program} failed with exit 1 instead of reporting a status: {format_excerpt(summary)}"
            details = truncate_text(errors, MAX_OUTPUT_LENGTH) if errors != summary else ""
            failure = CheckFailure(
                Status.UNKNOWN, f"{message}\n{details}".strip(), f"exit 1: {normalize_cause(summary)}"
            )
            return failure.to_reading(exit_code=code)
        else:
            is_nagios_code = self.nagios or code == 0
            status = _STATUS_BY_EXIT_CODE.get(code, Status.UNKNOWN) if is_nagios_code else Status.ERROR
            reason = f"exit {code}" if code >= 0 else f"signal {-code}"
            cause = f"{reason}: {normalize_cause(text or result.stderr)}".removesuffix(": ") if code else ""
            exit_message = f"{program} ended with {reason}{', expected exit 0' if code else ''}"

        # If the exit code is a Nagios code, the plugin's first output line is the best headline.
        streams = [text, result.stderr.strip()] if code != 0 else [text]
        is_plugin_output = text and code in (0, 1, 2, 3)
        lines = [*streams, exit_message if code else ""] if is_plugin_output else [exit_message, *streams]
        output = [truncate_text(mask_secrets(line), MAX_OUTPUT_LENGTH) for line in lines if line]
        masked = mask_data(dict(islice(values.items(), MAX_METRICS)))
        metrics = {mask_secrets(label): value for label, value in masked.items() if isinstance(value, float)}
        data = metrics | {"exit_code": code}
        return Reading(status=status, message="\n".join(output), cause=cause, data=data, metrics=metrics)


def _has_crashed(result: CommandResult) -> bool:
    """Return whether exit code 1 is a crash rather than a plugin's warning, which goes to stdout."""
    if result.exit_code != 1:
        return False
    has_only_errors = bool(result.stderr.strip()) and not result.stdout.strip()
    return has_only_errors or any(map(_STACK_TRACE.search, (result.stderr, result.stdout)))


CHECK = CommandCheck
