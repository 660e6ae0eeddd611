"""A tool that runs a fixed command. It has no parameters, so the LLM can't alter the command."""

from ...models.common.base import PulseError
from ...models.common.command_line import Command
from ...models.common.home import Home
from ...models.common.times import format_duration
from ...utils.commands import run_command
from ..checks.types.command import Environment
from .base import MAX_OUTPUT_BYTES, UserTool
from .tool import Tool, build_input_schema


class CommandTool(UserTool):
    command: Command
    """A list of arguments, or a string that is split at spaces outside quotes. No shell is used."""
    environment: Environment = {}
    """Environment variables to add to those of Pulse."""

    def to_tool(self, name: str, home: Home) -> Tool:
        description, schema = self.get_description(name), build_input_schema({})
        return Tool(name, description, schema, lambda: self._run_command(home), self.hard_timeout)

    def _run_command(self, home: Home) -> str:
        extra_env = {name: value.get_secret_value() for name, value in self.environment.items()}
        timeout_s = self.timeout.total_seconds()
        exit_code, stdout, stderr, _ = run_command(
            self.command, home.path, timeout_s, environment=extra_env, max_bytes=MAX_OUTPUT_BYTES
        )
        if exit_code == 0:
            return stdout.strip() or stderr.strip()
        if exit_code is None:
            failure = f"did not finish within {format_duration(self.timeout)}"
        else:
            failure = f"ended with exit {exit_code}" if exit_code > 0 else f"ended with signal {-exit_code}"
        lines = (f"{self.command[0]} {failure}.", stderr.strip(), stdout.strip())
        raise PulseError("\n".join(filter(None, lines)))


TOOL = CommandTool
