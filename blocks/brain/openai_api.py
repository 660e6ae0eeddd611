"""The client for OpenAI's Chat Completions API or a compatible server."""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import timedelta
from hashlib import sha256
from typing import Any, cast, override
from uuid import uuid4

lazy import httpx2
lazy import openai

from ...models.brain.calls import TokenUsage
from ...models.brain.errors import ModelCallError, ModelErrorReason
from ...models.brain.model_settings import NamedModel
from ...models.brain.reasoning import strip_reasoning
from ...models.brain.transcript import AssistantMessage, ToolDefinition, ToolRequest, Transcript, Turn
from ...utils.deferred_imports import defer_imports
from ...utils.threads import run_with_timeout
from .client import (
    MISSING_ROUTE_STATUSES,
    ModelClient,
    convert_connection_error,
    convert_error_body,
    convert_status_error,
)

DEFAULT_BASE_URL = "https://api.openai.com/v1"
MAX_TOOL_NAME_LENGTH = 64

_STOP_REASONS = {"length": "max_tokens", "content_filter": "refusal", "tool_calls": "tool_use"}
_REASONING_FIELDS = ("reasoning_content", "reasoning_details")
"""Some providers require these fields of a reply to be sent back with the tool results."""
_EFFORT_ERROR = re.compile(r"reasoning.effort|support thinking", re.IGNORECASE)

defer_imports("openai", "openai")


class OpenAiClient(ModelClient):
    def __init__(self, model: NamedModel) -> None:
        super().__init__(model)
        # OpenAI's reasoning models reject `max_tokens`, and Ollama ignores its successor without an error.
        self._limit_parameter = "max_completion_tokens" if self.settings.is_vendor_hosted else "max_tokens"
        self._effort = self.settings.effort
        self._effort_rejection_count = 0
        self._tool_names: dict[str, str] = {}
        """Each tool's own name, by its name in the request."""

    @override
    def build_request(self, transcript: Transcript) -> dict[str, Any]:
        messages: list[Turn] = [{"role": "system", "content": transcript.system}] if transcript.system else []
        messages.append({"role": "user", "content": transcript.prompt})
        for reply, outputs in transcript.exchanges:
            messages.append(reply.turn)
            messages += (
                {"role": "tool", "tool_call_id": request.id, "content": f"Error: {text}" if failed else text}
                for request, text, failed in outputs
            )
        body = {"model": self.settings.model, "max_tokens": transcript.max_tokens, "messages": messages}
        optional = {
            "tools": [self._convert_tool(tool) for tool in transcript.tools],
            "tool_choice": "none" if transcript.tools and not transcript.allow_tools else None,
            "reasoning_effort": self._effort,
        }
        return body | {name: value for name, value in optional.items() if value}

    @override
    def adapt_to_rejection(self, request: dict[str, Any], failure: ModelCallError) -> bool:
        message = str(failure)
        if self._limit_parameter == "max_tokens" and "max_completion_tokens" in message:
            self._limit_parameter = "max_completion_tokens"
            return True
        if _EFFORT_ERROR.search(message) and self._effort_rejection_count < 2:
            self._effort_rejection_count += 1
            # In this API, some of OpenAI's models accept tools only with reasoning disabled.
            effort = "none" if "tools" in message and self._effort != "none" else None
            self._effort = effort
            return effort != request.get("reasoning_effort")
        return False

    @override
    def _send(self, request: dict[str, Any], timeout: timedelta) -> AssistantMessage:
        body = {self._limit_parameter if key == "max_tokens" else key: item for key, item in request.items()}
        with self._open_client(timeout) as client:
            create: Any = client.chat.completions.with_raw_response.create
            return self._parse_response(run_with_timeout(timeout, lambda: create(**body).http_response))

    @override
    def _verify_model(self, tools: Sequence[ToolDefinition], timeout: timedelta) -> str:
        with self._open_client(timeout) as client:
            listing = run_with_timeout(timeout, lambda: self._list_models(client))
        match listing:
            case None:
                return "; the server lists no models, so the model's name is not verified"
            # llama.cpp serves its one model under any name.
            case {"data": [{"owned_by": "llamacpp"}]}:
                pass
            case {"data": list() | None} | list():
                models: Any = cast(Any, listing)["data"] if isinstance(listing, dict) else cast(Any, listing)
                self._require_listed_model([model["id"] for model in models or ()])
            case _:
                raise self._build_protocol_error()
        return self._format_ignored_url_hint("OPENAI_BASE_URL")

    @override
    def _convert_sdk_error(self, error: Exception, timeout: timedelta) -> ModelCallError | None:
        if isinstance(error, openai.APIStatusError):
            return convert_status_error(error.response)
        return (
            convert_connection_error(error, timeout) if isinstance(error, openai.APIConnectionError) else None
        )

    def _list_models(self, client: openai.OpenAI) -> object:
        """Return the model list, or None if the server has only the chat route."""
        try:
            return client.get("/models", cast_to=object)
        except openai.APIStatusError as error:
            if error.status_code not in MISSING_ROUTE_STATUSES:
                raise
        try:
            client.post("/chat/completions", cast_to=object, body={})  # invalid, so free
        except openai.APIStatusError as error:
            if error.status_code in MISSING_ROUTE_STATUSES:
                raise self._build_protocol_error() from None
            if error.status_code not in (400, 422):
                raise
        return None

    def _open_client(self, timeout: timedelta) -> openai.OpenAI:
        # The SDK reads OPENAI_* variables in place of each argument that is None.
        client = openai.OpenAI(
            api_key=self.settings.resolved_api_key or "none",
            base_url=self.settings.base_url or DEFAULT_BASE_URL,
            timeout=timeout.total_seconds(),
            max_retries=0,  # each attempt needs its own reservation
        )
        client.admin_api_key = None
        client._custom_headers = {}  # pyright: ignore[reportPrivateUsage] (from OPENAI_CUSTOM_HEADERS)
        if not self.settings.is_vendor_hosted:
            client.organization = client.project = None
        return client

    def _convert_tool(self, tool: ToolDefinition) -> dict[str, Any]:
        name: str = tool["name"]
        if len(name) > MAX_TOOL_NAME_LENGTH:
            name = f"{name[: MAX_TOOL_NAME_LENGTH - 9]}_{sha256(name.encode()).hexdigest()[:8]}"
        self._tool_names[name] = tool["name"]
        parameters: dict[str, Any] = {"properties": {}, **tool["input_schema"]}  # this API requires the key
        function = {"name": name, "description": tool["description"], "parameters": parameters}
        return {"type": "function", "function": function}

    def _parse_response(self, response: httpx2.Response) -> AssistantMessage:
        if "json" not in response.headers.get("content-type", "") and not response.text.startswith("{"):
            raise self._build_protocol_error()
        body: Any = response.json()
        match body:
            # A gateway that has already sent HTTP 200 reports its provider's error in the body.
            case {"error": dict()} | {"choices": [{"error": dict()}, *_]}:
                error: Any = body.get("error") or body["choices"][0]["error"]
                status = error.get("code")
                failure = convert_error_body(status if isinstance(status, int) else 200, {"error": error})
                failure.maybe_billed = True
                raise failure
            case {"choices": [{"message": dict()}, *_]}:
                return self._parse_completion(cast(dict[str, Any], body))
            case {"choices": _}:
                message = "the LLM's response has no message"
                raise ModelCallError(ModelErrorReason.ERROR, message, maybe_billed=True)
            case _:
                raise self._build_protocol_error()

    def _parse_completion(self, body: dict[str, Any]) -> AssistantMessage:
        choice: dict[str, Any] = body["choices"][0]
        message: dict[str, Any] = choice["message"]
        finish_reason = "content_filter" if message.get("refusal") else choice.get("finish_reason") or ""
        text = _extract_text(message.get("content") or "")
        requests: list[ToolRequest] = []
        calls: list[dict[str, Any]] = []
        for call in cast(list[dict[str, Any]], message.get("tool_calls") or []):
            call_id, name = call.get("id"), call["function"].get("name") or "unnamed"
            if not call_id or any(request.id == call_id for request in requests):
                call_id = uuid4().hex[:9]
            arguments = _parse_arguments(call["function"].get("arguments"))
            requests.append(ToolRequest(id=call_id, name=self._tool_names.get(name, name), input=arguments))
            # Servers reject a history whose arguments are not a JSON object, even if their model wrote it.
            function = {
                "name": name,
                "arguments": json.dumps(arguments if isinstance(arguments, dict) else {}),
            }
            signature = {"extra_content": call["extra_content"]} if call.get("extra_content") else {}
            calls.append({"id": call_id, "type": "function", "function": function} | signature)
        reasoning = {field: message[field] for field in _REASONING_FIELDS if message.get(field)}
        return AssistantMessage(
            text=strip_reasoning(text, is_truncated=finish_reason == "length"),
            tool_requests=tuple(requests),
            stop_reason=_STOP_REASONS.get(finish_reason, "end_turn"),
            model=body.get("model") or "",
            tokens=_parse_usage(body.get("usage") or {}),
            turn={"role": "assistant", "content": text or None, "tool_calls": calls} | reasoning,
        )

    def _build_protocol_error(self) -> ModelCallError:
        message = (
            f"not a Chat Completions API response; check {self.key_path}.base_url, which usually ends in /v1"
        )
        return ModelCallError(ModelErrorReason.ERROR, message)


def _extract_text(content: str | list[dict[str, Any]]) -> str:
    """Return the text of `content`, which some providers split into typed parts."""
    if isinstance(content, str):
        return content
    return "".join(part["text"] for part in content if part.get("type") == "text")


def _parse_arguments(arguments: object) -> Any:
    """Decode a tool call's arguments. Invalid JSON stays a string, which the tool's schema then rejects."""
    if not isinstance(arguments, str):
        return {} if arguments is None else arguments
    try:
        decoded = json.loads(arguments.strip() or "{}")
    except ValueError, RecursionError:
        return arguments
    return {} if decoded is None else decoded


def _parse_usage(usage: Mapping[str, Any]) -> TokenUsage | None:
    input_tokens, output_tokens = usage.get("prompt_tokens"), usage.get("completion_tokens")
    if not input_tokens or output_tokens is None:
        return None
    details: Mapping[str, Any] = usage.get("prompt_tokens_details") or {}
    cache_read = min(details.get("cached_tokens") or 0, input_tokens)
    return TokenUsage(
        input=input_tokens,
        # OpenAI includes reasoning in `completion_tokens`; some providers include it only in the total.
        output=max(output_tokens, (usage.get("total_tokens") or 0) - input_tokens),
        cache_read=cache_read,
        cache_write=min(details.get("cache_write_tokens") or 0, input_tokens - cache_read),
    )
