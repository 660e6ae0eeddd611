"""A fake of OpenAI's Chat Completions API on loopback, with the real API's validation and error bodies."""

import itertools
import json
import re
from collections import deque

from fakes.anthropic import DIAGNOSIS, DROP, HANG
from fakes.server import FakeServer, Response

MODEL = "gpt-5-mini"
MAX_TOOLS = 128

_ALLOWED_FIELDS = {"model", "messages", "max_tokens", "max_completion_tokens", "tools", "tool_choice"}
_ALLOWED_FIELDS |= {"reasoning_effort", "parallel_tool_calls", "stream", "store", "metadata", "seed", "stop"}
_ids = itertools.count(1)


def build_text_reply(text, finish_reason="stop", **fields):
    """Return a text reply. `fields` override those of the completion, such as `usage`."""
    return build_reply({"content": text}, finish_reason, **fields)


def build_tool_reply(*requests):
    """Return a reply with a tool call for each `(name, arguments)`. String arguments are sent unchanged."""
    functions = (
        {"name": name, "arguments": arguments if isinstance(arguments, str) else json.dumps(arguments)}
        for name, arguments in requests
    )
    calls = [{"id": f"call_{next(_ids)}", "type": "function", "function": function} for function in functions]
    return build_reply({"content": None, "tool_calls": calls}, "tool_calls")


def build_reply(message, finish_reason="stop", **fields):
    choice = {"index": 0, "message": {"role": "assistant", **message}, "finish_reason": finish_reason}
    return {"choices": [choice], **fields}


def build_error_response(status, message="It did not work", code=None, retry_after=None):
    error_type = code if code == "insufficient_quota" else "invalid_request_error"
    error = {"message": message, "type": "server_error" if status >= 500 else error_type, "code": code}
    return Response({"error": error}, status, {} if retry_after is None else {"Retry-After": retry_after})


def count_tokens(body):
    """Count a token for each digit, each punctuation mark and each word of up to six letters."""
    texts = [message.get("content") or "" for message in body["messages"]]
    return len(re.findall(r"[A-Za-z]{1,6}|\S", " ".join([*texts, json.dumps(body.get("tools", []))])))


class FakeOpenAi(FakeServer):
    """Serves each reply given to `queue_replies` once, and then `default_reply`.

    A reply is a string, the result of a `build_*` function, `HANG`, `DROP`, or a function of the request
    body. With `key=None` any API key is accepted.
    """

    def __init__(self, key="sk-proj-fake-0123456789", models=(MODEL,), context_tokens=400_000):
        super().__init__()
        self.key, self.models, self.context_tokens = key, models, context_tokens
        self.default_reply = DIAGNOSIS
        self.calls = []
        """The bodies of the valid, authenticated requests to `/v1/chat/completions`."""
        self._replies = deque()

    def queue_replies(self, *replies):
        self._replies.extend(replies)
        return self

    def handle_request(self, request):
        route = (request.method, request.path)
        if self.key and request.headers.get("Authorization") != f"Bearer {self.key}":
            return build_error_response(401, "Incorrect API key provided.", "invalid_api_key")
        if route == ("GET", "/v1/models"):
            return Response({"object": "list", "data": [{"id": id, "object": "model"} for id in self.models]})
        if route != ("POST", "/v1/chat/completions"):
            return build_error_response(404, f"Unknown request URL: {request.method} {request.path}")
        body = request.json()
        if body.get("model") and body["model"] not in self.models:
            return build_error_response(
                404, f"The model `{body['model']}` does not exist.", "model_not_found"
            )
        if error := next(self._validate_request(body), None):
            return build_error_response(400, error)
        self.calls.append(body)
        return self._build_response(body)

    def _build_response(self, body):
        reply = self._replies.popleft() if self._replies else self.default_reply
        reply = reply(body) if callable(reply) else reply
        if reply is HANG:
            self.stopping.wait()
        if reply is HANG or reply is DROP:
            return None
        if isinstance(reply, Response):
            return reply
        reply = build_text_reply(reply) if isinstance(reply, str) else reply
        input_tokens = min(count_tokens(body), self.context_tokens)
        usage = {"prompt_tokens": input_tokens, "completion_tokens": 40, "total_tokens": input_tokens + 40}
        completion = {"id": f"chatcmpl-{next(_ids)}", "object": "chat.completion", "model": body["model"]}
        return Response(completion | {"created": 1, "usage": usage} | reply)

    def _validate_request(self, body):
        for name in ("model", "messages"):
            if not body.get(name):
                yield f"Missing required parameter: '{name}'."
        for name in body.keys() - _ALLOWED_FIELDS:
            yield f"Unknown parameter: '{name}'."
        functions = [tool["function"] for tool in body.get("tools", [])]
        if "tools" in body and not 0 < len(functions) <= MAX_TOOLS:
            yield f"Invalid 'tools': expected an array with a length from 1 to {MAX_TOOLS}."
        if not all(re.fullmatch(r"[a-zA-Z0-9_-]{1,64}", function["name"]) for function in functions):
            yield "Invalid 'tools[0].function.name': expected at most 64 characters of [a-zA-Z0-9_-]."
        if not all("properties" in function["parameters"] for function in functions):
            yield "Invalid schema for function: object schema missing properties."
        if "tool_choice" in body and not functions:
            yield "Invalid value for 'tool_choice': 'tool_choice' is only allowed when 'tools' are specified."
        yield from self._validate_messages(body["messages"])
        yield from self._validate_for_model(body)

    def _validate_for_model(self, body):
        if "max_tokens" in body:
            yield (
                "Unsupported parameter: 'max_tokens' is not supported with this model. "
                "Use 'max_completion_tokens' instead."
            )
        if (token_count := count_tokens(body) + body.get("max_completion_tokens", 0)) > self.context_tokens:
            yield (
                f"This model's maximum context length is {self.context_tokens} tokens. "
                f"However, you requested {token_count} tokens."
            )

    def _validate_messages(self, messages):
        pending_ids = []
        for message in messages:
            if message["role"] == "tool":
                if message.get("tool_call_id") not in pending_ids:
                    yield "Messages with role 'tool' must be a response to a message with 'tool_calls'."
                pending_ids.remove(message["tool_call_id"])
                continue
            if pending_ids:
                break
            calls = message.get("tool_calls")
            if calls == [] or not (calls or isinstance(message.get("content"), str)):
                yield "Invalid value for 'content': expected a string."
            pending_ids = [call["id"] for call in calls or ()]
        if pending_ids:
            yield "An assistant message with 'tool_calls' must be followed by a tool message for each call."


class FakeOllamaChat(FakeOpenAi):
    """Ollama's compatible API. It truncates a long prompt without an error, and reports its context size."""

    def __init__(self, context_tokens=4096, *, supports_tools=True, has_native_api=True):
        super().__init__(key=None, models=("smol:latest",), context_tokens=context_tokens)
        self.supports_tools, self.has_native_api, self.is_loaded = supports_tools, has_native_api, False

    def handle_request(self, request):
        if self.has_native_api and request.path == "/api/generate":
            self.is_loaded = True
            return Response({"done": True, "done_reason": "load"})
        if self.has_native_api and request.path == "/api/ps":
            models = [{"name": name, "context_length": self.context_tokens} for name in self.models]
            return Response({"models": models if self.is_loaded else []})
        return super().handle_request(request)

    def _validate_for_model(self, body):
        if body.get("tools") and not self.supports_tools:
            yield f"registry.ollama.ai/library/{body['model']} does not support tools"
        for call in (call for message in body["messages"] for call in message.get("tool_calls", ())):
            if not re.fullmatch(r"\{.*\}", call["function"]["arguments"]):
                yield "invalid tool call arguments"
