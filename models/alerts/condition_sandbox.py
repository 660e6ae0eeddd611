"""A Jinja sandbox that limits the time and memory of a condition."""

import re
import sys
from collections.abc import Callable, Sized
from functools import wraps
from time import thread_time
from typing import Any

from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ..common.expressions import ExpressionTimeoutError

CONDITION_TIMEOUT_S = 0.5
MAX_RESULT_SIZE = 100_000
"""In items, or in bits for an integer. A larger operation could hold the GIL for a long time."""

# The filters and methods whose integer argument sets the size of their result.
_SIZED_CALLS = frozenset(
    ("batch", "center", "expandtabs", "indent", "ljust", "rjust", "round", "to_bytes", "tojson", "zfill")
)
_LARGE_FORMAT_WIDTH = re.compile(r"%[-+ #.\d]{0,20}?(?:\d{6}|\*)")


class ConditionSandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(("*", "**", "%"))

    def __init__(self) -> None:
        # The optimizer would evaluate constant expressions while the configuration is loaded.
        super().__init__(optimized=False)
        filters: dict[str, Any] = vars(self)["filters"]
        filters |= {
            name: _limit_call(name, filters[name]) for name in {*_SIZED_CALLS, "format"} & set(filters)
        }

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "%":
            _check_format(left)
        elif operator == "**" and isinstance(left, int) and isinstance(right, int):
            _check_size(left.bit_length() * right)
        elif operator == "*":
            for operand, count in ((left, right), (right, left)):
                if isinstance(count, int) and isinstance(operand, Sized):
                    _check_size(len(operand) * count)
        return super().call_binop(context, operator, left, right)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        limited = _limit_call(name, function) if (name := getattr(function, "__name__", "")) else function
        return super().call(context, limited, *args, **kwargs)


def evaluate_with_timeout(source: str, evaluate: Callable[[], object]) -> object:
    """Return `evaluate()`, which is interrupted at its first function call after the timeout."""
    deadline, previous_trace = thread_time() + CONDITION_TIMEOUT_S, sys.gettrace()

    def check_deadline(*_: object) -> None:
        if thread_time() > deadline:
            raise ExpressionTimeoutError(source)

    sys.settrace(check_deadline)
    try:
        return evaluate()
    except OverflowError as error:
        raise OverflowError(f"{error} in the expression '{source}'") from None
    finally:
        sys.settrace(previous_trace)


def _limit_call(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    if name != "format" and name not in _SIZED_CALLS:
        return function

    @wraps(function)
    def call_limited(*args: Any, **kwargs: Any) -> Any:
        if name == "format":
            _check_format(args[0] if args else None)
        else:
            # A filter's first argument is its input, which is a number only for `round`.
            for argument in (*args[name == "round" :], *kwargs.values()):
                _check_size(abs(argument) if isinstance(argument, int) else 0)
        return function(*args, **kwargs)

    return call_limited


def _check_format(template: object) -> None:
    if isinstance(template, str) and _LARGE_FORMAT_WIDTH.search(template):
        raise OverflowError(f"a format width may exceed {MAX_RESULT_SIZE:,}")


def _check_size(size: int) -> None:
    if size > MAX_RESULT_SIZE:
        raise OverflowError(f"a result's size exceeds {MAX_RESULT_SIZE:,}")
