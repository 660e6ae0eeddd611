"""Loads and calls user-defined functions, referenced as `module:function`."""

import importlib
import inspect
import sys
from collections.abc import Awaitable, Callable
from operator import attrgetter
from typing import Annotated, Any
lazy import asyncio

from pydantic import PlainValidator

from ..models.common.base import PulseError
from ..models.common.home import Home
from ..models.common.text import format_exception


def _parse_function(value: object) -> str | Callable[..., Any]:
    if callable(value):
        return value
    module, _, name = str(value).strip().partition(":")
    module = module.removesuffix(".py").replace("/", ".")
    if not all(part.isidentifier() for part in f"{module.replace('-', '_')}.{name}".split(".")):
        raise ValueError(f'{value!r} does not name a function; write it like "my_checks:queue_depth"')
    return f"{module}:{name}"


FunctionReference = Annotated[str | Callable[..., Any], PlainValidator(_parse_function)]


def load_function(function: FunctionReference, home: Home) -> Callable[..., Any]:
    """Import `function`, also searching `home`. Raise `PulseError` if it cannot be loaded."""
    if not isinstance(function, str):
        return function
    if str(home.path) not in sys.path:
        sys.path.append(str(home.path))  # last, so that a user's module cannot shadow a library
    module, _, name = function.partition(":")
    try:
        target = attrgetter(name)(importlib.import_module(module))
    except (Exception, SystemExit) as error:
        importlib.invalidate_caches()  # the file may exist by the next attempt
        raise PulseError(f"{function} can't be loaded: {format_exception(error)}") from error
    if not callable(target):
        raise PulseError(f"{function} is a {type(target).__name__}, not a function")
    return target


def call_function(function: Callable[[], object], timeout_s: float) -> object:
    """Call `function`. An async one is cancelled after `timeout_s`; a sync one cannot be interrupted."""
    result = function()
    if not inspect.isawaitable(result):
        return result

    async def wait_with_timeout(awaitable: Awaitable[object]) -> object:
        timeout = asyncio.timeout(timeout_s)
        try:
            async with timeout:
                return await awaitable
        except TimeoutError:
            if timeout.expired():
                raise TimeoutError(f"it did not finish within {timeout_s:g} s") from None
            raise

    return asyncio.run(wait_with_timeout(result))
