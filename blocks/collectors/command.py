"""Items from the output of a program."""

import os
import shutil
from collections.abc import Iterator
from typing import Annotated

from pydantic import BeforeValidator, SecretStr

from ...models.briefing.item_parser import parse_entries, parse_items
from ...models.briefing.items import BriefingItem, ItemKind
from ...models.common.base import normalize_case
from ...models.common.command_line import Command
from ...models.common.masking import mask_secrets, register_secret
from ...utils.commands import run_command
from .base import Collector, CollectorContext, has_decoding_errors
from .errors import CollectorError, CollectorTimeoutError, MissingDependencyError, TransientError

MAX_OUTPUT_BYTES = 20_000_000
_EXIT_NOT_FOUND = 127  # from a shell


class CommandCollector(Collector):
    """A program that prints a JSON list of items, or one item per line."""

    _block_type_name = "Pulse Command Collector"

    command: Command
    """The program and its arguments. It runs in the home directory, without a shell."""
    secrets: dict[str, SecretStr] = {}
    """Environment variables for the program. Their values are masked in all output."""
    kind: Annotated[ItemKind, BeforeValidator(normalize_case)] = "task"
    """The default kind of an item."""

    def run_preflight(self, context: CollectorContext) -> None:
        program = self.command[0]
        if not (context.home.resolve_path(program).exists() if os.sep in program else shutil.which(program)):
            raise MissingDependencyError(f"{program} is not installed: install it, or give its full path")

    def read_items(self, context: CollectorContext) -> Iterator[BriefingItem | str]:
        environment = {name: value.get_secret_value() for name, value in self.secrets.items()}
        for secret in environment.values():
            register_secret(secret)
        program, timeout_s = self.command[0], context.seconds_left()
        result = run_command(
            self.command, context.home.path, timeout_s, environment=environment, max_bytes=MAX_OUTPUT_BYTES
        )
        if result.exit_code is None:
            raise CollectorTimeoutError(f"{program} timed out")
        if code := result.exit_code:
            output_tail = mask_secrets(result.stderr.strip() or result.stdout.strip())[-300:]
            exit_description = f"exited with {code}" if code > 0 else f"was killed by signal {-code}"
            # An exit code does not distinguish a lock or a lost connection from a permanent error.
            error_class = MissingDependencyError if code == _EXIT_NOT_FOUND else TransientError
            raise error_class(f"{program} {exit_description}{f': {output_tail}' if output_tail else ''}")
        if result.is_truncated:
            raise CollectorError(f"{program} printed more than the limit of {MAX_OUTPUT_BYTES / 1e6:g} MB")
        if not result.stdout.strip() and (error_text := mask_secrets(result.stderr.strip())):
            yield f"{program} printed only to standard error: {error_text[-200:]}"
        if has_decoding_errors(result.stdout):
            yield f"The output of {program} is not valid UTF-8, so items may be wrong or missing."
        yield from parse_items(parse_entries(result.stdout), self.kind, context.day, context.zone)
