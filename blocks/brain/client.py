"""What the clients of both APIs share: the interface, the timeout, and the classification of errors."""

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, cast

lazy import httpx2

from ...models.brain.errors import ModelCallError, ModelErrorReason
from ...models.brain.model_settings import NamedModel
from ...models.brain.transcript import AssistantMessage, ToolDefinition, Transcript
from ...models.common.text import format_exception
from ...models.common.times import SECOND, format_duration, parse_retry_after

MAX_VERIFY_TIMEOUT = 15 * SECOND
MISSING_ROUTE_STATUSES = (404, 405, 501)
MAX_LISTED_MODELS = 15

_REASON_BY_STATUS = {
    401: ModelErrorReason.UNAUTHORIZED,
    402: ModelErrorReason.NO_CREDIT,
    403: ModelErrorReason.UNAUTHORIZED,
    429: ModelErrorReason.RATE_LIMITED,
    503: ModelErrorReason.OVERLOADED,
    529: ModelErrorReason.OVERLOADED,
}
_GATEWAY_TIMEOUT_STATUSES = (408, 504, 524)
"""A proxy timed out, but the LLM behind it may have continued, and billed the call."""
_QUOTA_ERROR = re.compile(r"insufficient_quota|billing_hard_limit|billing_not_active|budget_exceeded")


class ModelClient(ABC):
    """A client for one model. A request is the API's JSON body, with the output limit in `max_tokens`."""

    def __init__(self, model: NamedModel) -> None:
        self.settings, self.key_path = model.settings, model.key_path

    @abstractmethod
    def build_request(self, transcript: Transcript) -> dict[str, Any]: ...

    def send_request(self, request: dict[str, Any]) -> AssistantMessage:
        """Send `request` once, or raise `ModelCallError`. This ignores the budget, so use `call_model`."""
        return self._call_with_timeout(lambda timeout: self._send(request, timeout), self.settings.timeout)

    def verify_connection(self, tools: Sequence[ToolDefinition] = ()) -> str:
        """Verify the URL, API key and model name at no cost. Raise `ModelCallError` if one is wrong."""
        timeout = min(self.settings.timeout, MAX_VERIFY_TIMEOUT)
        hint = self._call_with_timeout(lambda timeout: self._verify_model(tools, timeout), timeout)
        return f"{self.settings.model} at {self.settings.host}{hint}"

    def adapt_to_rejection(self, request: dict[str, Any], failure: ModelCallError) -> bool:
        """Avoid a parameter of this API that `failure` names. Return whether later requests will differ."""
        return False

    @abstractmethod
    def _send(self, request: dict[str, Any], timeout: timedelta) -> AssistantMessage: ...

    @abstractmethod
    def _verify_model(self, tools: Sequence[ToolDefinition], timeout: timedelta) -> str:
        """Return a hint to append to the result, which is usually empty."""

    @abstractmethod
    def _convert_sdk_error(self, error: Exception, timeout: timedelta) -> ModelCallError | None: ...

    def _format_ignored_url_hint(self, variable: str) -> str:
        is_ignored = not self.settings.base_url and os.environ.get(variable)
        return f"; {variable} is ignored, so set {self.key_path}.base_url to use it" if is_ignored else ""

    def _require_listed_model(self, model_ids: Sequence[str]) -> None:
        model = self.settings.model
        if not {model, f"{model}:latest", f"models/{model}"} & set(model_ids):
            listed = ", ".join(model_ids[:MAX_LISTED_MODELS]) + ", …" * (len(model_ids) > MAX_LISTED_MODELS)
            message = f"the server has no model {model}; it has {listed or 'none'}"
            raise ModelCallError(ModelErrorReason.ERROR, message)

    def _call_with_timeout[T](self, function: Callable[[timedelta], T], timeout: timedelta) -> T:
        if not self.settings.has_key_or_url:
            message = f"no API key; set {self.settings.api_key_variable} or {self.key_path}.api_key"
            raise ModelCallError(ModelErrorReason.UNAUTHORIZED, message)
        try:
            return function(timeout)
        except ModelCallError:
            raise
        except TimeoutError as error:
            raise convert_connection_error(error, timeout) from None
        except Exception as error:  # the SDKs validate nothing, so a malformed reply can raise anything
            message = f"the LLM call failed: {format_exception(error)}"
            unexpected = ModelCallError(ModelErrorReason.ERROR, message, maybe_billed=True)
            failure = self._convert_sdk_error(error, timeout) or unexpected
        if failure.reason is ModelErrorReason.UNAUTHORIZED and not self.settings.resolved_api_key:
            message = f"{failure}; no API key was sent, so set {self.key_path}.api_key"
            message += f"; {hint}" if (hint := self.settings.missing_key_hint) else ""
            raise ModelCallError(failure.reason, message, retry_after=failure.retry_after)
        raise failure


def convert_status_error(response: httpx2.Response) -> ModelCallError:
    try:
        body: object = response.json()
    except ValueError:
        body = None
    failure = convert_error_body(response.status_code, body, response.reason_phrase)
    failure.retry_after = parse_retry_after(response.headers.get("retry-after", ""))
    return failure


def convert_error_body(status: int, body: Any, detail: str = "") -> ModelCallError:
    """Return the error for `status`. `detail` is used if `body` has no message."""
    reason = _REASON_BY_STATUS.get(status, ModelErrorReason.ERROR)
    match body:
        case {"error": {"message": str(detail), "details": {"error_code": "enforced_spend_limit_reached"}}}:
            reason = ModelErrorReason.NO_CREDIT
        case {"error": {"message": str(detail), **fields}} | [{"error": {"message": str(detail), **fields}}]:
            error = cast(dict[str, object], fields)
            if _QUOTA_ERROR.search(f"{error.get('type')} {error.get('code')}"):
                reason = ModelErrorReason.NO_CREDIT
        case {"error": str(detail)} | {"message": str(detail)} | {"detail": str(detail)}:
            pass
        case _:
            pass
    message = f"the LLM API returned HTTP {status}: {' '.join(detail.split()) or reason}"
    return ModelCallError(reason, message, maybe_billed=status in _GATEWAY_TIMEOUT_STATUSES)


def convert_connection_error(error: Exception, timeout: timedelta) -> ModelCallError:
    cause = error.__cause__ or error
    if isinstance(cause, httpx2.TimeoutException | TimeoutError):
        reason, message = ModelErrorReason.TIMEOUT, f"the LLM call timed out after {format_duration(timeout)}"
    else:
        reason, message = ModelErrorReason.UNREACHABLE, f"LLM connection failed: {format_exception(cause)}"
    never_sent = isinstance(cause, httpx2.ConnectError | httpx2.ConnectTimeout | httpx2.LocalProtocolError)
    return ModelCallError(reason, message, maybe_billed=not never_sent)
