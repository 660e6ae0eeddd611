"""Items from a user-defined function."""

import inspect
from collections.abc import AsyncIterable, Callable, Iterator
from functools import partial
from typing import Annotated, Any

from pydantic import BeforeValidator

from ...models.briefing.item_parser import extract_entries, parse_entries, parse_items
from ...models.briefing.items import BriefingItem, ItemKind
from ...models.common.base import PulseError, normalize_case
from ...models.common.text import format_exception
from ...utils.function_loader import FunctionReference, call_function, load_function
from .base import Collector, CollectorContext
from .errors import CollectorError, MissingDependencyError, TransientError


class PythonCollector(Collector):
    """A Python function that returns or yields items."""

    _block_type_name = "Pulse Python Collector"

    function: FunctionReference
    """`module:function`. It can be async, and can take an argument named `context`."""
    kind: Annotated[ItemKind, BeforeValidator(normalize_case)] = "task"
    """The default kind of an item."""

    def run_preflight(self, context: CollectorContext) -> None:
        self._load_function(context)

    def read_items(self, context: CollectorContext) -> Iterator[BriefingItem | str]:
        function = self._load_function(context)
        if "context" in inspect.signature(function).parameters:
            function = partial(function, context=context)
        try:
            result = call_function(partial(_invoke_function, function), context.seconds_left())
            entries = parse_entries(result) if isinstance(result, str) else extract_entries(result)
            yield from parse_items(entries, self.kind, context.day, context.zone)
        except ModuleNotFoundError as error:
            raise _build_dependency_error(error) from None
        except (ConnectionError, TimeoutError) as error:
            context.seconds_left()
            raise TransientError(f"the function raised {format_exception(error)}") from None

    def _load_function(self, context: CollectorContext) -> Callable[..., Any]:
        try:
            return load_function(self.function, context.home)
        except PulseError as error:
            cause = error.__cause__
            if not isinstance(cause, ModuleNotFoundError):
                raise CollectorError(str(error)) from None
            if str(self.function).replace(":", ".").startswith(f"{cause.name}."):
                raise CollectorError(f"{error}; its module belongs in {context.home.path}") from None
            raise _build_dependency_error(cause) from None


def _invoke_function(function: Callable[[], object]) -> object:
    async def collect_entries(entries: AsyncIterable[object]) -> list[object]:
        return [entry async for entry in entries]

    result = function()
    return collect_entries(result) if inspect.isasyncgen(result) else result


def _build_dependency_error(error: ModuleNotFoundError) -> MissingDependencyError:
    return MissingDependencyError(
        f"the function needs the module {error.name}: install it in Pulse's environment"
    )
