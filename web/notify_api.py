"""`POST /api/notify`, the HTTP equivalent of `pulse notify`."""

from codecs import BOM_UTF8
from math import ceil

from pydantic_core import from_json
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from ..models.common.base import PulseError
from ..models.common.times import get_utc_now
from ..tasks.runtime.context import Runtime
from .access import AccessControl
from .actions import Form
from .logins import NOTIFY_TOKEN_FILE
lazy from ..models.notifications.plain_message import RateLimitError
lazy from ..tasks.operations.notifications import queue_plain_message


class NotifyApi:
    def __init__(self, runtime: Runtime, access: AccessControl) -> None:
        self._runtime, self._access = runtime, access

    def queue_message(self, request: Request, form: Form) -> Response:
        self._access.verify_token(request, NOTIFY_TOKEN_FILE)
        if "text" not in form:
            raise PulseError("send the field 'text', as in: curl --data-urlencode 'text=Backup finished'")
        try:
            queued = queue_plain_message(self._runtime, form, now=get_utc_now(), by="the HTTP API")
        except RateLimitError as error:
            headers = {"Retry-After": str(ceil(error.retry_after.total_seconds()))}
            raise HTTPException(429, str(error), headers) from None
        body = queued._asdict() | {"not_before": queued.not_before.isoformat()}
        return JSONResponse(body, 200 if queued.is_duplicate else 202)


def parse_json_fields(body: bytes) -> Form:
    """Parse a JSON object of strings as a form. A null is an omitted field."""
    try:
        fields: dict[str, object] = from_json(body.removeprefix(BOM_UTF8))
    except ValueError as error:
        raise PulseError(f"invalid JSON: {error}") from None
    if any(not isinstance(value, str | None) for value in fields.values()):
        raise PulseError("each value of the JSON object must be a string")
    return {name: value for name, value in fields.items() if isinstance(value, str)}
