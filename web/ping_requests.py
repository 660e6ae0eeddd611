"""Parses the ping requests of Healthchecks, Uptime Kuma and Gatus."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from starlette.exceptions import HTTPException

from ..models.checks.ping_tokens import is_uuid
from ..models.checks.pings import PingKind
from ..models.common.go_durations import parse_go_duration
from ..models.common.times import MAX_DURATION
from ..tasks.operations.pings import PingIndex

MAX_LATENCY_MS = 1e11
_ACTIONS: dict[str, dict[str, Any]] = {
    "start": {"kind": PingKind.START},
    "log": {"kind": PingKind.LOG},
    "fail": {"exit_code": 1},
}


@dataclass(frozen=True)
class PingTarget:
    """One interpretation of a request."""

    find_checks: Callable[[PingIndex], list[str]]
    fields: dict[str, Any] = field(default_factory=dict[str, Any])
    """The fields of the `Ping`."""
    error: str = ""
    """Why the request is invalid, if this interpretation is the one that matches a check."""


def parse_healthchecks_request(segments: Sequence[str], query: Mapping[str, str]) -> list[PingTarget]:
    """Parse the path after `/ping`: `TOKEN[/ACTION]` or `PING_KEY/SLUG[/ACTION]`. Two segments match both."""
    if (run_id := query.get("rid")) is not None and not is_uuid(run_id):
        raise HTTPException(400, "invalid uuid format: rid must be a UUID")
    candidates: list[tuple[Callable[[PingIndex], list[str]], Sequence[str]]] = []
    if len(segments) in (1, 2):
        candidates.append((lambda index: index.find_by_token(segments[0]), segments[1:]))
    if len(segments) in (2, 3):
        candidates.append((lambda index: index.find_by_ping_key(segments[0], segments[1]), segments[2:]))
    targets: list[PingTarget] = []
    for find_checks, rest in candidates:
        action, fields = rest[0].lower() if rest else "0", {"run_id": (run_id or "").lower()}
        if action in _ACTIONS:
            targets.append(PingTarget(find_checks, fields | _ACTIONS[action]))
        elif re.fullmatch(r"[0-9]{1,20}", action):
            error = "invalid url format: the exit status must be 0 to 255" if int(action) > 255 else ""
            targets.append(PingTarget(find_checks, fields | {"exit_code": int(action)}, error))
    return targets


def parse_kuma_request(token: str, query: Mapping[str, str]) -> PingTarget:
    """Parse `status`, `msg` and `ping`. As in Uptime Kuma, a `ping` that is not a number is ignored."""
    is_up = (query.get("status") or "up").strip().lower() == "up"
    fields: dict[str, Any] = {"exit_code": int(not is_up), "message": query.get("msg", "")}
    with suppress(ValueError):
        if 0 <= (latency_ms := float(query.get("ping", "").removesuffix("ms"))) <= MAX_LATENCY_MS:
            fields["latency_ms"] = latency_ms
    return PingTarget(lambda index: index.find_by_token(token), fields)


def parse_gatus_request(key: str, authorization: str, query: Mapping[str, str]) -> PingTarget:
    """Parse `success`, `error` and `duration`."""
    if (success := query.get("success", "").lower()) not in ("true", "false"):
        raise HTTPException(400, "the query parameter success must be true or false")
    scheme, _, token = authorization.partition(" ")
    if scheme.lower() != "bearer" or not token.strip():
        raise HTTPException(401, "send the check's token as a bearer token", {"WWW-Authenticate": "Bearer"})
    fields: dict[str, Any] = {} if success == "true" else {"exit_code": 1, "message": query.get("error", "")}
    if duration := query.get("duration"):
        fields["duration_s"] = _parse_duration(duration)
    return PingTarget(lambda index: index.find_by_token_and_slug(token.strip(), key), fields)


def _parse_duration(text: str) -> float:
    if (seconds := parse_go_duration(text)) is not None and seconds <= MAX_DURATION.total_seconds():
        return seconds
    raise HTTPException(400, "invalid duration: expected a value like 250ms or 1m30s, of at most 10 years")
