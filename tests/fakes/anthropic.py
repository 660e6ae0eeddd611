"""A fake of Anthropic's Messages API on loopback, with the real API's validation and error bodies."""

import itertools
import json
import re
from collections import deque

from fakes.server import FakeServer, Response

DIAGNOSIS = (
    "Likely cause: the service behind the check has stopped.\n"
    "Evidence: it was healthy until the last three probes.\n"
    "What to do: read its log, then restart it."
)
MODELS = ("claude-haiku-5-5", "claude-sonnet-5-6", "claude-opus-5-6")

_ALLOWED_FIELDS = {
    "model",
    "messages",
    "max_tokens",
    "system",
    "tools",
    "tool_choice",
    "output_config",
    "thinking",
}
_ALLOWED_FIELDS |= {"metadata", "stop_sequences", "stream", "cache_control", "service_tier"}
_ERROR_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    529: "overloaded_error",
}
_ids = itertools.count(1)

HANG = "hang"
"""Never responds."""
DROP = "drop"
"""Closes the connection without a response."""
WEB_PAGE = Response("<html><body>Sign in to the network</body></html>", headers={"Content-Type": "text/html"})


def build_text_reply(text, stop_reason="end_turn", **fields):
    """Return a text reply. `fields` override those of the message, such as `usage`."""
    return {"content": [{"type": "text", "text": text}] if text else [], "stop_reason": stop_reason, **fields}


def build_tool_reply(*requests):
    """Return a reply with a thinking block and a tool call for each `(name, arguments)` in `requests`."""
    thinking = {"type": "thinking", "thinking": "I should look.", "signature": f"signed-{next(_ids)}"}
    blocks = [
        {"type": "tool_use", "id": f"toolu_{next(_ids)}", "name": name, "input": args}
        for name, args in requests
    ]
    return {"content": [thinking, *blocks], "stop_reason": "tool_use"}


def build_error_response(status, message="It did not work", retry_after=None, error_code=None):
    error = {"type": _ERROR_TYPES.get(status, "api_error"), "message": message}
    if error_code:
        error["details"] = {"error_code": error_code}
    headers = {} if retry_after is None else {"Retry-After": retry_after}
    return Response({"type": "error", "error": error, "request_id": f"req_{next(_ids)}"}, status, headers)


def _has_text_after_tool_result(content):
    return isinstance(content, list) and (content[0]["type"], content[-1]["type"]) == ("tool_result", "text")


class FakeAnthropic(FakeServer):
    """Serves each reply given to `queue_replies` once, and then `default_reply`.

    A reply is a string, the result of a `build_*` function, `HANG`, `DROP`, `WEB_PAGE`, or a function of the
    request body. With `key=None` any API key is accepted, as local servers do.
    """

    def __init__(self, key="sk-ant-api03-stand-in-0123456789", models=MODELS, port=0):
        super().__init__(port=port)
        self.key, self.models = key, models
        self.default_reply = DIAGNOSIS
        self.counts_tokens = True
        self.calls = []
        """The bodies of the valid, authenticated requests to `/v1/messages`."""
        self._replies = deque()
        self._thinking_blocks = []

    def queue_replies(self, *replies):
        self._replies.extend(replies)
        return self

    def handle_request(self, request):
        route = (request.method, request.path.partition("?")[0])
        if self.key and request.headers.get("Authorization") != f"Bearer {self.key}":
            return build_error_response(401, "invalid API key")
        if not request.headers.get("anthropic-version"):
            return build_error_response(400, "anthropic-version: header is required")
        if route == ("GET", "/v1/models"):
            return Response(
                {"data": [{"type": "model", "id": name} for name in self.models], "has_more": False}
            )
        is_token_count = route == ("POST", "/v1/messages/count_tokens") and self.counts_tokens
        if not is_token_count and route != ("POST", "/v1/messages"):
            return build_error_response(404, "Not found")
        if len(request.body) > 32_000_000:
            return build_error_response(413, "Request exceeds the maximum size")
        body = request.json()
        if error := next(self._validate_request(body, is_token_count), None):
            return build_error_response(400, error)
        if body["model"] not in self.models:
            return build_error_response(404, f"model: {body['model']}")
        if is_token_count:
            return Response({"input_tokens": len(request.body) // 4})
        self.calls.append(body)
        return self._build_response(body, len(request.body) // 4)

    def _build_response(self, body, input_tokens):
        try:
            reply = self._replies.popleft()
        except IndexError:
            reply = self.default_reply
        reply = reply(body) if callable(reply) else reply
        if _has_text_after_tool_result(body["messages"][-1]["content"]):
            reply = build_text_reply("")  # the API documents this as a cause of empty replies
        if reply is HANG:
            self.stopping.wait()
        if reply is HANG or reply is DROP:
            return None
        if isinstance(reply, Response):
            return reply
        reply = build_text_reply(reply) if isinstance(reply, str) else reply
        self._thinking_blocks += [block for block in reply["content"] if block["type"] == "thinking"]
        output_tokens = min(len(json.dumps(reply["content"])) // 4, body["max_tokens"])
        usage = {
            "input_tokens": input_tokens,
            "output_tokens": output_tokens,
            "cache_read_input_tokens": None,
        }
        message = {"id": f"msg_{next(_ids)}", "type": "message", "role": "assistant", "model": body["model"]}
        return Response(message | {"stop_sequence": None, "usage": usage} | reply)

    def _validate_request(self, body, is_token_count):
        for name in ("model", "messages") if is_token_count else ("model", "messages", "max_tokens"):
            if not body.get(name):
                yield f"{name}: Field required"
        for name in body.keys() - _ALLOWED_FIELDS:
            yield f"{name}: Extra inputs are not permitted"
        if body.get("tool_choice", {}).get("type") in ("any", "tool"):
            yield "tool_choice: forced tool use is not supported for this model"
        names = [tool.get("name", "") for tool in body.get("tools", [])]
        if len(set(names)) < len(names) or not all(re.fullmatch(r"[\w-]{1,128}", name) for name in names):
            yield "tools: names must be unique and match ^[a-zA-Z0-9_-]{1,128}$"
        if any(tool.get("input_schema", {}).get("type") != "object" for tool in body.get("tools", [])):
            yield "tools: input_schema.type must be 'object'"
        if "tool_choice" in body and not names:
            yield "tool_choice: may only be specified while providing tools"
        yield from self._validate_turns(body["messages"], bool(names))

    def _validate_turns(self, turns, has_tools):
        pending_ids = []
        for index, turn in enumerate(turns):
            content = turn.get("content")
            blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
            if turn.get("role") not in ("user", "assistant") or not blocks:
                yield f"messages.{index}: a role and content are required"
            if any(block["type"] == "text" and not block["text"].strip() for block in blocks):
                yield f"messages.{index}: text content blocks must be non-empty"
            if any(block["type"] == "thinking" and block not in self._thinking_blocks for block in blocks):
                yield f"messages.{index}: thinking blocks cannot be modified"
            results = [block["tool_use_id"] for block in blocks if block["type"] == "tool_result"]
            results_first = all(block["type"] == "tool_result" for block in blocks[: len(results)])
            if sorted(results) != sorted(pending_ids) or not results_first:
                yield f"messages.{index}: each tool_use needs its tool_result first in the next message"
            pending_ids = [block["id"] for block in blocks if block["type"] == "tool_use"]
            if pending_ids and not has_tools:
                yield "tools: required when messages contain tool_use blocks"
        if pending_ids:
            yield "messages: tool_use ids were found without tool_result blocks"


class FakeOllama(FakeAnthropic):
    """Ollama, with a model that has no tool support. Older versions have only OpenAI's API."""

    def __init__(self, *, has_messages_api=True):
        super().__init__(key=None, models=("smol:latest",))
        self.has_messages_api = has_messages_api

    def handle_request(self, request):
        route = (request.method, request.path.partition("?")[0])
        if route == ("GET", "/v1/models"):
            return Response(
                {"object": "list", "data": [{"id": name, "object": "model"} for name in self.models]}
            )
        if route != ("POST", "/v1/messages") or not self.has_messages_api:
            return Response("404 page not found", 404, {"Content-Type": "text/plain"})
        body = request.json()
        if not body.get("model"):
            return build_error_response(400, "model is required")
        if body.get("tools"):
            return build_error_response(
                400, f"registry.ollama.ai/library/{body['model']} does not support tools"
            )
        return super().handle_request(request)
