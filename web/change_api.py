"""`POST /api/changes`, the HTTP equivalent of `pulse change`."""

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from ..models.common.base import PulseError
from ..models.common.times import get_utc_now
from ..tasks.operations.changes import record_change
from ..tasks.runtime.context import Runtime
from .access import AccessControl
from .actions import Form
from .logins import CHANGES_TOKEN_FILE


class ChangeApi:
    def __init__(self, runtime: Runtime, access: AccessControl) -> None:
        self._runtime, self._access = runtime, access

    def record_change(self, request: Request, form: Form) -> Response:
        self._access.verify_token(request, CHANGES_TOKEN_FILE)
        if "text" not in form:
            raise PulseError("send the form field 'text', as in: curl --data-urlencode 'text=deploy v1.4'")
        checks = [form["check"]] if form.get("check") else []
        change = record_change(self._runtime, form["text"], checks, get_utc_now())
        return JSONResponse(change.model_dump(mode="json"), 201)
