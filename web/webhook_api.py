"""Receives other tools' webhooks. It responds 200 only after the commit, and needs no Prefect."""

import asyncio
import base64
import hmac
from contextlib import suppress

from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse

from ..models.common.base import PulseError
from ..models.common.times import get_utc_now
from ..models.common.token_files import ensure_token
from ..models.deployment_names import INTAKE
from ..models.intake.payloads import MAX_BODY_BYTES, InvalidPayloadError
from ..store import StoreError, pause_state
from ..tasks.intake.ingest import CapacityExceededError, ingest_alerts
from ..tasks.runtime.context import Runtime
from .logins import INTAKE_TOKEN_FILE


async def receive_webhook(runtime: Runtime, request: Request) -> JSONResponse:
    try:
        expected_token = ensure_token(runtime.home, INTAKE_TOKEN_FILE).encode()
    except PulseError:
        return _build_error(503, f"{INTAKE_TOKEN_FILE} is unreadable or invalid")
    if not hmac.compare_digest(
        _parse_authorization(request.headers.get("authorization", "")), expected_token
    ):
        return _build_error(
            401, f"send the token in {INTAKE_TOKEN_FILE} as a bearer token or as the password"
        )
    route, _, source = request.scope["path"].strip("/").partition("/")
    if route != "alerts" or request.method not in ("POST", "PUT"):
        return _build_error(404, "post to /alerts or /alerts/SOURCE")
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > MAX_BODY_BYTES:
                break
    except ClientDisconnect:
        return _build_error(400, "the body is incomplete")
    return await asyncio.to_thread(_ingest_body, runtime, bytes(body), source)


def _ingest_body(runtime: Runtime, body: bytes, source: str) -> JSONResponse:
    """Store the alerts in `body`. Senders retry after a 503, but not after a 400."""
    try:
        with runtime.store.read_transaction() as db:
            if pause_state.is_paused(db, INTAKE):
                return _build_error(503, f"{INTAKE} is paused")
        receipt = ingest_alerts(runtime, body, source, get_utc_now())
        return JSONResponse(receipt.model_dump(mode="json"))
    except InvalidPayloadError as error:
        return _build_error(413 if len(body) > MAX_BODY_BYTES else 400, error)
    except (CapacityExceededError, StoreError) as error:
        return _build_error(503, error)


def _build_error(status: int, reason: object) -> JSONResponse:
    message = str(reason).encode(errors="replace").decode()  # it may quote a lone surrogate from the body
    return JSONResponse({"error": message}, status, {"WWW-Authenticate": "Bearer"} if status == 401 else None)


def _parse_authorization(header: str) -> bytes:
    scheme, _, credentials = header.partition(" ")
    with suppress(ValueError):
        is_basic = scheme.lower() == "basic"
        return base64.b64decode(credentials).partition(b":")[2] if is_basic else credentials.encode()
    return b""
