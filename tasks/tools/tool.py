"""A tool that the LLM can call. Tools are read-only, and their output is truncated and masked."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, NamedTuple

from jsonschema import ValidationError

from ...models.brain.transcript import ToolRequest
from ...models.common.base import PulseError
from ...models.common.masking import mask_secrets
from ...models.common.text import format_exception, truncate_text
from ...models.common.times import SECOND
from ...utils.threads import run_with_timeout
from .validation import validate_arguments

MAX_OUTPUT_LENGTH = 6000
TOOL_TIMEOUT = 15 * SECOND


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    schema: dict[str, Any]
    """The JSON Schema against which the arguments are validated before `function` runs."""
    function: Callable[..., str]
    """Called with keyword arguments."""
    timeout: timedelta = TOOL_TIMEOUT
    normalize_result: Callable[[str, Mapping[str, Any]], str] | None = None
    """Given a result and its arguments, removes what changes only because time passes, for `auto_gate`."""
    is_user_defined: bool = False
    """Whether it comes from `[tools.NAME]` or `[mcp.NAME]`. A small context omits built-in tools first."""

    @property
    def definition(self) -> dict[str, Any]:
        return {"name": self.name, "description": mask_secrets(self.description), "input_schema": self.schema}


class ToolResult(NamedTuple):
    text: str
    failed: bool = False


def build_input_schema(required: Mapping[str, object], optional: Mapping[str, object] = {}) -> dict[str, Any]:
    """Return the schema of an object with exactly the `required` and `optional` properties."""
    return {
        "type": "object",
        "properties": {**required, **optional},
        "required": list(required),
        "additionalProperties": False,
    }


def execute_tool(tools: Mapping[str, Tool], request: ToolRequest) -> ToolResult:
    """Run the requested tool. An error is returned as the result, so that the LLM can still answer."""
    failed = True
    try:
        if (tool := tools.get(request.name)) is None:
            raise PulseError(f"There is no tool {request.name!r}.")
        validate_arguments(request.input, tool.schema)
        text = run_with_timeout(tool.timeout, lambda: tool.function(**request.input)) or "(no output)"
        failed = False
    except ValidationError as error:
        path = ".".join(map(str, error.absolute_path))
        text = f"Invalid arguments: {error.message}" + (f" (in `{path}`)" if path else "")
    except PulseError as error:
        text = str(error)
    except Exception as error:
        text = format_exception(error)
    return ToolResult(truncate_text(mask_secrets(text), MAX_OUTPUT_LENGTH), failed)
