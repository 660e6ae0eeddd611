"""A tool that calls a Python function. The signature is its schema, and the docstring its description."""

import inspect
import json
from collections.abc import Callable
from functools import partial
from typing import Any, cast

from pydantic import TypeAdapter, validate_call

from ...models.common.base import PulseError
from ...models.common.home import Home
from ...models.common.masking import mask_data, mask_secrets
from ...models.common.text import format_exception, truncate_text
from ...utils.function_loader import FunctionReference, call_function, load_function
from .base import MAX_DESCRIPTION_LENGTH, MAX_OUTPUT_BYTES, UserTool
from .tool import Tool


class FunctionTool(UserTool):
    function: FunctionReference
    """`module:function`, or the function itself. It may be async."""

    def to_tool(self, name: str, home: Home) -> Tool:
        function = load_function(self.function, home)
        try:
            schema, validated = TypeAdapter[Any](cast(Any, function)).json_schema(), validate_call(function)
        except Exception as error:
            reason = format_exception(error).partition(". ")[0]
            message = f"the function's parameters need types that JSON can carry ({reason})"
            raise PulseError(message) from error
        if schema.get("type") != "object":
            raise PulseError("the function's parameters must be ones that can be given by name")
        docstring = truncate_text(mask_secrets(inspect.getdoc(function) or ""), MAX_DESCRIPTION_LENGTH)
        description, call = self.get_description(name, docstring), partial(self._call_function, validated)
        return Tool(name, description, _strip_defaults(schema), call, self.hard_timeout)

    def _call_function(self, function: Callable[..., object], /, **kwargs: object) -> str:
        try:
            result = call_function(partial(function, **kwargs), self.timeout.total_seconds())
        except BaseException as error:  # includes `SystemExit`; this is never the main thread
            raise PulseError(f"The function raised {format_exception(error)}") from error
        if not isinstance(result, str):
            result = json.dumps(mask_data({"result": result})["result"], ensure_ascii=False)
        return result[:MAX_OUTPUT_BYTES]


def _strip_defaults(schema: dict[str, Any]) -> dict[str, Any]:
    """Remove non-numeric defaults from `schema`, since a default is often an API key from the environment."""
    for parameter in schema.get("properties", {}).values():
        if not isinstance(parameter.get("default"), int | float):
            parameter.pop("default", None)
    return schema


TOOL = FunctionTool
