"""Receives pings over HTTP. The token in a request is its only credential, and is never logged."""

import asyncio
import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from json import detect_encoding
from math import inf
from time import monotonic
from urllib.parse import unquote

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, PlainTextResponse, Response

from ..models.checks.pings import MAX_OUTPUT_LENGTH, Ping
from ..models.common.base import PulseError
from ..models.common.masking import mask_secrets, remove_partial_word
from ..models.common.times import get_utc_now
from ..tasks.operations.pings import PingIndex, load_ping_index, record_pings
from ..tasks.runtime.context import Runtime
from ..utils.batch_executor import BatchExecutor
from .ping_requests import PingTarget, parse_gatus_request, parse_healthchecks_request, parse_kuma_request

log = logging.getLogger(__name__)

MAX_BUFFERED_BODY_BYTES = 2 * MAX_OUTPUT_LENGTH
"""More than is stored, so that a secret across the limit is recognized and masked."""
MAX_BODY_BYTES, BODY_TIMEOUT_S = 10_000_000, 10
"""The rest of a body is read and discarded within these limits, because closing would fail the client."""
MAX_PENDING_PINGS_PER_CHECK = 100
COMMIT_INTERVAL_S = 0.05
MIN_INDEX_RELOAD_INTERVAL_S, INDEX_PREFETCH_AGE_S, MAX_INDEX_AGE_S = 0.25, 1.0, 5.0
_HEADERS = {"Ping-Body-Limit": str(MAX_OUTPUT_LENGTH), "Access-Control-Allow-Origin": "*"}
_PREFLIGHT_HEADERS = {"Access-Control-Allow-Methods": "*", "Access-Control-Allow-Headers": "Content-Type"}


class PingApi:
    """Its coroutines run on the listener's event loop. Only the two executors access the database."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._writer = BatchExecutor("ping-writer", partial(record_pings, runtime), COMMIT_INTERVAL_S)
        self._index_loader = BatchExecutor[None]("ping-index", self._load_index, MIN_INDEX_RELOAD_INTERVAL_S)
        self._index: PingIndex | None = None
        self._index_loaded_at = -inf
        self._pending_counts = Counter[str]()
        self._logged_error = ""

    async def receive_healthchecks_ping(self, request: Request) -> Response:
        async def record_request() -> None:
            targets = parse_healthchecks_request(_split_path(request)[1:], request.query_params)
            await self._record_ping(request, targets)

        return await self._respond(request, record_request, _build_text_response)

    async def receive_kuma_push(self, request: Request) -> Response:
        async def record_request() -> None:
            token = "/".join(_split_path(request)[2:])
            await self._record_ping(request, [parse_kuma_request(token, request.query_params)])

        return await self._respond(request, record_request, _build_kuma_response)

    async def receive_gatus_push(self, request: Request) -> Response:
        async def record_request() -> None:
            key, authorization = request.path_params["key"], request.headers.get("authorization", "")
            await self._record_ping(request, [parse_gatus_request(key, authorization, request.query_params)])

        return await self._respond(request, record_request, _build_text_response)

    async def _respond(
        self,
        request: Request,
        record_request: Callable[[], Awaitable[None]],
        build_response: Callable[[int, str], Response],
    ) -> Response:
        if request.method == "OPTIONS":  # a browser's preflight request is not a ping
            return Response(None, 204, _HEADERS | _PREFLIGHT_HEADERS)
        try:
            await record_request()
            response = build_response(200, "OK")
        except HTTPException as error:
            response = build_response(error.status_code, error.detail)
            response.headers.update(error.headers or {})
        except PulseError as error:
            # The cause may name the database or a setting, and the caller may be unauthenticated.
            if (cause := mask_secrets(str(error))) != self._logged_error:
                log.error("Cannot record a ping: %s", cause)
                self._logged_error = cause
            response = build_response(503, "the ping was not recorded; Pulse's log has the cause")
            response.headers["Retry-After"] = "5"
        response.headers.update(_HEADERS)
        return response

    async def _record_ping(self, request: Request, targets: Sequence[PingTarget]) -> None:
        """Return once the ping is committed."""
        name, target = await self._find_check(targets)
        if target.error:
            raise HTTPException(400, target.error)
        if self._pending_counts[name] >= MAX_PENDING_PINGS_PER_CHECK:
            message = f"rate limited: {MAX_PENDING_PINGS_PER_CHECK} pings of this check are in progress"
            raise HTTPException(429, message, {"Retry-After": "1"})
        self._pending_counts[name] += 1
        try:
            output = await _read_body(request)
            build_ping = partial(Ping, at=get_utc_now(), output=output, **target.fields)
            # Masking a long text would delay the other requests.
            is_short = len(output) + len(target.fields.get("message", "")) <= 1000
            ping = build_ping() if is_short else await asyncio.to_thread(build_ping)
            await asyncio.wrap_future(self._writer.submit((name, ping)))
        finally:
            self._pending_counts[name] -= 1

    async def _find_check(self, targets: Sequence[PingTarget]) -> tuple[str, PingTarget]:
        """A miss waits for the next reload, since its token may be new. All misses share that one query."""
        index_age_s = monotonic() - self._index_loaded_at
        if INDEX_PREFETCH_AGE_S < index_age_s < MAX_INDEX_AGE_S:
            self._index_loader.submit(None)  # under steady load, no valid ping waits for a reload
        if not (index_age_s < MAX_INDEX_AGE_S and (match := self._match_target(targets))):
            await asyncio.wrap_future(self._index_loader.submit(None))
            if not (match := self._match_target(targets)):
                raise HTTPException(404, "not found")
        return match

    def _match_target(self, targets: Sequence[PingTarget]) -> tuple[str, PingTarget] | None:
        for target in targets:
            if names := self._index and target.find_checks(self._index):
                if len(names) > 1:
                    raise HTTPException(409, "ambiguous token: several checks have it")
                return names[0], target
        return None

    def _load_index(self, _requests: list[None]) -> None:
        started_at = monotonic()
        self._index = load_ping_index(self._runtime, self._index)
        self._index_loaded_at = started_at


def _split_path(request: Request) -> list[str]:
    """Split before decoding, because a token may contain a slash."""
    return [unquote(segment) for segment in request.scope["raw_path"].decode("latin-1").split("/") if segment]


async def _read_body(request: Request) -> str:
    """Return the start of the body. If it is incomplete, the ping still counts."""
    body, byte_count = bytearray(), 0
    with suppress(ClientDisconnect, TimeoutError):
        async with asyncio.timeout(BODY_TIMEOUT_S):
            async for chunk in request.stream():
                body += chunk[: MAX_BUFFERED_BODY_BYTES - len(body)]
                if (byte_count := byte_count + len(chunk)) > MAX_BODY_BYTES:
                    break
    text = body.decode(detect_encoding(body), errors="replace")
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    return text if byte_count <= MAX_BUFFERED_BODY_BYTES else remove_partial_word(text)


def _build_text_response(status_code: int, message: str) -> Response:
    return PlainTextResponse(message, status_code)


def _build_kuma_response(status_code: int, message: str) -> Response:
    return JSONResponse({"ok": True} if status_code == 200 else {"ok": False, "msg": message}, status_code)
