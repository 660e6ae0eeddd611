"""Helpers that build a `Reading` from a probe's failures."""

import re
from collections.abc import Sequence
from datetime import timedelta
from itertools import combinations
from typing import Any, NamedTuple

from pydantic import BaseModel, model_validator

from ...models.checks.readings import Reading, Status, get_worst_status
from ...models.common.masking import mask_prefix, mask_secrets
from ...models.common.text import truncate_text
from ...models.common.times import format_duration

MAX_LISTED_ITEMS = 20

# Identifiers and amounts vary between failures. A status or exit code identifies the failure, and is kept.
_VARIABLE_TOKEN = re.compile(
    r"(?P<code>\b(?:status|code|http|errno|error|exit|signal)[ :=]{1,3}\d{1,3}\b(?![.,]\d))"
    r"|\b(?=[a-f-]{0,36}\d)[\da-f-]{8,}\b|\d+(?:[.,:]\d+)*",
    re.IGNORECASE,
)


class CheckFailure(NamedTuple):
    status: Status
    text: str
    cause: str
    part: str = ""

    def to_reading(self, **data: Any) -> Reading:
        return build_reading([self], "", data, {})


def build_reading(
    failures: Sequence[CheckFailure], ok_message: str, data: dict[str, Any], metrics: dict[str, float]
) -> Reading:
    """Combine `failures` into one reading, worst first. Its message is `ok_message` if there are none."""
    failures = sorted(failures, key=lambda failure: -failure.status.rank)
    failing = [failure for failure in failures if failure.status.is_failing]
    return Reading(
        status=get_worst_status(*(failure.status for failure in failures)),
        message=format_list([failure.text for failure in failures], "; ") or ok_message,
        cause=format_list(sorted({failure.cause for failure in failing or failures if failure.cause})),
        parts=tuple(sorted({failure.part for failure in failing if failure.part})),
        data=data,
        metrics=metrics,
    )


def build_unknown(message: str, cause: str | None = None) -> Reading:
    """Return an `unknown` reading. `message` should say how to fix the problem."""
    return Reading(status=Status.UNKNOWN, message=message, cause=cause or normalize_cause(message))


def format_list(items: Sequence[str], separator: str = ", ") -> str:
    more = [f"and {len(items) - MAX_LISTED_ITEMS:,} more"] if len(items) > MAX_LISTED_ITEMS else []
    return separator.join([*items[:MAX_LISTED_ITEMS], *more])


def format_excerpt(text: str, limit: int = 200) -> str:
    """Return external `text` as one line. It is masked first, because truncation could split a secret."""
    return truncate_text(" ".join(mask_prefix(text, limit).split()), limit)


def tail_log(log: str, line_count: int) -> list[str]:
    """Return the last `line_count` lines. `log` is masked as a whole, because a private key spans lines."""
    return [truncate_text(line, 300) for line in mask_secrets(log).splitlines()[-line_count:]]


def normalize_cause(text: str) -> str:
    """Derive a `Reading.cause` from an external message, by replacing its variable tokens."""
    first_line = format_excerpt(text.strip().partition("\n")[0])
    return _VARIABLE_TOKEN.sub(lambda match: match["code"] or "N", first_line)


def require_threshold_order(*keys: str, descending: bool = False) -> Any:
    """Return a validator that rejects a threshold beyond a more severe one. `keys` ascend in severity."""

    def validate_order(check: BaseModel) -> BaseModel:
        for lower_key, higher_key in combinations(keys, 2):
            first, second = getattr(check, lower_key), getattr(check, higher_key)
            if lower_key not in check.model_fields_set or first is None or second is None:
                continue
            if first < second if descending else first > second:
                default = format_duration(second) if isinstance(second, timedelta) else second
                hint = "" if higher_key in check.model_fields_set else f", which defaults to {default}"
                direction = "below" if descending else "above"
                raise ValueError(f"{lower_key} must not be {direction} {higher_key}{hint}")
        return check

    return model_validator(mode="after")(validate_order)
