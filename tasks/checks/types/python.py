"""Calls a user-defined function that returns `{"status": "ok" | "warn" | "error", ...}`."""

import traceback
from collections.abc import Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, cast

from ....models.checks.readings import MAX_MAGNITUDE, Reading, Status
from ....models.common.base import PulseError, normalize_case
from ....models.common.masking import mask_data
from ....models.common.text import format_exception
from ....utils.function_loader import FunctionReference, call_function, load_function
from ..base import Check, ProbeContext
from ..failures import MAX_LISTED_ITEMS, build_unknown, format_excerpt, normalize_cause

MAX_DATA_LENGTH = 100_000

_STATUSES = {status.value: status for status in Status} | {"warning": Status.WARN}


class PythonCheck(Check):
    function: FunctionReference
    """`module:function`, or the function itself. It takes no arguments, and may be async."""

    def run_probe(self, probe: ProbeContext) -> Reading:
        try:
            function = load_function(self.function, probe.home)
        except PulseError as error:
            message = f"{error}; put its module in {probe.home.path}"
            return build_unknown(message, normalize_cause(str(error)))
        try:
            result = call_function(function, self.timeout.total_seconds())
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # includes `SystemExit` and `CancelledError`
            message = f"the function raised {format_exception(error)}{_format_location(error, function)}"
            return build_unknown(message, normalize_cause(format_exception(error)))
        return _parse_result(result)


def _parse_result(result: object) -> Reading:
    mapping = cast(Mapping[object, object], result if isinstance(result, Mapping) else {})
    fields = {str(key): value for key, value in mapping.items()}
    raw_status = fields.pop("status", None)
    status = _STATUSES.get(str(normalize_case(getattr(raw_status, "value", raw_status))))
    if status is None:
        expected = 'a dict whose "status" is ok, warn, error, critical or unknown'
        result_text = format_excerpt(repr(cast(object, result)))
        return build_unknown(f"the function returned {result_text}, expected {expected}", "bad result")
    message = str(fields.pop("message", None) or "").strip()
    data = _filter_storable(fields)
    pairs = (f"{key}={format_excerpt(str(value), 80)}" for key, value in data.items())
    message = message or ", ".join(islice(pairs, MAX_LISTED_ITEMS)) or f"the function returned {status}"
    numbers = ((key, value) for key, value in data.items() if type(value) in (int, float))
    return Reading(
        status=status,
        message=message,
        data=data,
        metrics={
            key: value for key, value in islice(numbers, MAX_LISTED_ITEMS) if abs(value) < MAX_MAGNITUDE
        },
        cause="" if status is Status.OK else str(data.get("cause") or normalize_cause(message)),
    )


def _filter_storable(fields: dict[str, object]) -> dict[str, Any]:
    """Return `fields` without oversized or non-JSON values, so that they cannot invalidate the reading."""
    data: dict[str, Any] = {}
    capacity = MAX_DATA_LENGTH
    for key, value in fields.items():
        with suppress(ValueError, TypeError, RecursionError):
            if (length := len(key) + len(str(value))) <= capacity:
                data |= mask_data({key: value})
                capacity -= length
    return data


def _format_location(error: BaseException, function: object) -> str:
    """Format the innermost traceback line that is in the file of `function` rather than in a library."""
    file = getattr(getattr(function, "__code__", None), "co_filename", "")
    frames = traceback.walk_tb(error.__traceback__)
    lines = [line for frame, line in frames if frame.f_code.co_filename == file]
    return f" ({Path(file).name}, line {lines[-1]})" if lines else ""


CHECK = PythonCheck
