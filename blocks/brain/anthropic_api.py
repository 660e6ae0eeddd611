"""The client for Anthropic's Messages API or a compatible server."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any, cast, override

lazy import anthropic
lazy from anthropic import Anthropic, APIStatusError
lazy from anthropic.types import Message

from ...models.brain.calls import TokenUsage
from ...models.brain.errors import ModelCallError, ModelErrorReason
from ...models.brain.reasoning import strip_reasoning
from ...models.brain.transcript import (
    TRUNCATED_STOP_REASONS,
    AssistantMessage,
    ToolDefinition,
    ToolRequest,
    Transcript,
    Turn,
)
from ...utils.deferred_imports import defer_imports
from ...utils.threads import run_with_timeout
from .client import MISSING_ROUTE_STATUSES, ModelClient, convert_connection_error, convert_status_error

DEFAULT_BASE_URL = "https://api.anthropic.com"

defer_imports("anthropic", "anthropic")  # a call needs few of the SDK's thousands of modules


class AnthropicClient(ModelClient):
    @override
    def build_request(self, transcript: Transcript) -> dict[str, Any]:
        """Return a request body. Newer models reject `temperature` and a forced `tool_choice`."""
        messages: list[Turn] = [{"role": "user", "content": transcript.prompt}]
        for reply, outputs in transcript.exchanges:
            results = [
                {"type": "tool_result", "tool_use_id": request.id, "content": text, "is_error": failed}
                for request, text, failed in outputs
            ]
            messages += [reply.turn, {"role": "user", "content": results}] if results else [reply.turn]
        body = {"model": self.settings.model, "max_tokens": transcript.max_tokens, "messages": messages}
        optional = {
            "system": transcript.system,
            "tools": list(transcript.tools),
            "tool_choice": {"type": "none"} if transcript.tools and not transcript.allow_tools else None,
            "output_config": self.settings.effort and {"effort": self.settings.effort},
        }
        return body | {name: value for name, value in optional.items() if value}

    @override
    def _send(self, request: dict[str, Any], timeout: timedelta) -> AssistantMessage:
        with self._open_client(timeout) as client:
            message = run_with_timeout(timeout, lambda: cast(object, client.messages.create(**request)))
        body = message.to_dict(mode="json", warnings=False) if isinstance(message, Message) else {}
        if "content" not in body:
            raise self._build_protocol_error()
        return _parse_message(body)

    @override
    def _verify_model(self, tools: Sequence[ToolDefinition], timeout: timedelta) -> str:
        with self._open_client(timeout) as client:
            run_with_timeout(timeout, lambda: self._count_tokens(client, tools))
        return self._format_ignored_url_hint("ANTHROPIC_BASE_URL")

    @override
    def _convert_sdk_error(self, error: Exception, timeout: timedelta) -> ModelCallError | None:
        if isinstance(error, anthropic.APIStatusError):
            return convert_status_error(error.response)
        is_connection_error = isinstance(error, anthropic.APIConnectionError)
        return convert_connection_error(error, timeout) if is_connection_error else None

    def _count_tokens(self, client: Anthropic, tools: Sequence[ToolDefinition]) -> None:
        """Make the free request that validates the model's name and `tools`."""
        # A compatible server may reject tools, which does not prevent a diagnosis.
        transcript = Transcript("", "Hi", 1, tools if self.settings.is_vendor_hosted else ())
        request = self.build_request(transcript)
        arguments = {key: request[key] for key in ("model", "messages", "tools") if key in request}
        try:
            usage = client.messages.count_tokens(**arguments)
        except APIStatusError as error:
            if not self.settings.base_url or error.status_code not in MISSING_ROUTE_STATUSES:
                raise
            # Not every compatible server counts tokens, but all of them list their models.
            model_ids = [model.id for model in client.models.list().data or []]
            self._verify_messages_route(client)
            self._require_listed_model(model_ids)
        else:
            if not hasattr(usage, "input_tokens"):
                raise self._build_protocol_error()

    def _verify_messages_route(self, client: Anthropic) -> None:
        """Raise `ModelCallError` if the server lacks `/v1/messages`. An empty request is invalid, so free."""
        try:
            client.post("/v1/messages", cast_to=object, body={})
        except APIStatusError as error:
            if error.status_code in MISSING_ROUTE_STATUSES:
                message = (
                    f"the server at {self.key_path}.base_url has only OpenAI's API, and no /v1/messages; "
                    f'set {self.key_path}.api = "openai"'
                )
                raise ModelCallError(ModelErrorReason.ERROR, message) from None

    def _open_client(self, timeout: timedelta) -> Anthropic:
        settings = self.settings
        client = anthropic.Anthropic(
            # Given no key, the SDK would look for other credentials on this machine.
            api_key=settings.resolved_api_key or "none",
            base_url=settings.base_url or DEFAULT_BASE_URL,  # given None, the SDK reads ANTHROPIC_BASE_URL
            timeout=timeout.total_seconds(),
            max_retries=0,  # each attempt needs its own reservation
            open_telemetry=False,
        )
        # ANTHROPIC_CUSTOM_HEADERS may hold credentials, so it goes only to the proxy of ANTHROPIC_API_KEY.
        if not settings.is_anthropic_proxy:
            client._custom_headers = {}  # pyright: ignore[reportPrivateUsage]
        return client

    def _build_protocol_error(self) -> ModelCallError:
        message = f"not a Messages API response; check {self.key_path}.base_url"
        return ModelCallError(ModelErrorReason.ERROR, message)


def _parse_message(body: dict[str, Any]) -> AssistantMessage:
    blocks: list[dict[str, Any]] = body["content"] or []
    # Proxies add an empty text block to a tool call, and the API rejects it when it is sent back.
    blocks = [block for block in blocks if block["type"] != "text" or block["text"].strip()]
    text = "".join(block["text"] for block in blocks if block["type"] == "text")
    return AssistantMessage(
        text=strip_reasoning(text, is_truncated=body.get("stop_reason") in TRUNCATED_STOP_REASONS),
        tool_requests=tuple(
            ToolRequest.model_validate(block) for block in blocks if block["type"] == "tool_use"
        ),
        stop_reason=body.get("stop_reason") or "",
        model=body.get("model") or "",
        tokens=_parse_usage(body.get("usage") or {}),
        turn={"role": "assistant", "content": blocks},
    )


def _parse_usage(usage: dict[str, Any]) -> TokenUsage | None:
    uncached, cache_read, cache_write, output = (
        usage.get(f"{kind}_tokens") or 0
        for kind in ("input", "cache_read_input", "cache_creation_input", "output")
    )
    # The API reports cached tokens separately from input tokens; the price list includes them.
    total = uncached + cache_read + cache_write
    tokens = TokenUsage(input=total, output=output, cache_read=cache_read, cache_write=cache_write)
    return tokens if total else None
