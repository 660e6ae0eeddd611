"""The hub's HTTP endpoints and their authorization: the REST API, and the hook on the peer port."""

import asyncio
import time
from collections.abc import Callable
from hmac import compare_digest
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import StreamingResponse
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from ..models.common.addresses import is_loopback
from ..models.common.base import PulseError
from ..models.hub.envelope import (
    PROTOCOL,
    Envelope,
    InvalidJsonError,
    InvalidMessageError,
    MessageTooLargeError,
    decode_json,
    encode_json,
)
from ..store import StoreError
from ..store.hub import messages
from .conversations import ACTIONS, ConversationService
from .http_server import JsonResponse, build_error_response, get_bearer_token, read_body
from .router import STORE_TIMEOUT_S, BacklogFullError, MessageRouter, UnknownPeerError

MAX_SUBSCRIBERS = 100
HOOK_PATH_PREFIX = "/hooks/"
_STATUS_BY_ERROR = {MessageTooLargeError: 413, UnknownPeerError: 404, BacklogFullError: 429, StoreError: 503}


class HubRestApi:
    def __init__(self, router: MessageRouter, conversations: ConversationService, token: str) -> None:
        self._message_router, self.conversations, self.token = router, conversations, token
        self._subscriber_count = 0
        self._router = Router(
            [
                Route("/status", self._get_status),
                Route("/peers", self._list_peers),
                Route("/events", self._stream_events),
                Route("/messages/{id:path}", self._get_message),
                Route("/conversations", self._list_conversations),
                Route("/conversations", self._create_conversation, methods=["POST"]),
                Route("/conversations/{id:path}", self._get_conversation),
                Route("/conversations/{id:path}/{action}", self._update_conversation, methods=["POST"]),
            ],
            redirect_slashes=False,
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            response = self._check_authorization(dict(scope["headers"]))
            if not response and scope["path"] == "/send" and scope["method"] == "POST":
                response = await self._handle_send(receive)  # routing would cost as much as the commit
            scope["app"] = self  # makes the router raise `HTTPException` instead of responding in plain text
            await (response or self._router)(scope, receive, send)
        except HTTPException as error:
            await build_error_response(error.status_code, error.detail.capitalize())(scope, receive, send)
        except InvalidJsonError as error:
            body = {"error": "Invalid JSON body", "detail": str(error.__cause__ or error)}
            await JsonResponse(body, 400)(scope, receive, send)
        except (PulseError, ValueError) as error:
            statuses = (status for cls, status in _STATUS_BY_ERROR.items() if isinstance(error, cls))
            await build_error_response(next(statuses, 400), error)(scope, receive, send)

    def _check_authorization(self, headers: dict[bytes, bytes]) -> JsonResponse | None:
        if compare_digest(get_bearer_token(headers), self.token.encode()):
            return None
        if not self._message_router.registry.api_without_token:
            reason = "Unauthorized: send the API token, which `pulse env` prints, as a bearer token"
            return build_error_response(401, reason)
        if _is_browser_request(headers):
            return build_error_response(403, "Forbidden: a web page can't use this API without the token")
        return None

    async def _handle_send(self, receive: Receive) -> JsonResponse:
        request = await _read_json_body(receive)
        registry = self._message_router.registry
        envelope = Envelope.from_send_request(registry.agent, request)
        if not isinstance(wait := request.get("wait"), bool | None):
            raise InvalidMessageError("wait must be true or false")
        entries = await self._message_router.send_message(envelope, wait)
        first = entries[0].envelope if entries else envelope  # for a duplicate, the stored original
        body: dict[str, Any] = {"messageId": first.id, "conversationId": first.conversation_id}
        if envelope.to in registry.peers:
            state = entries[0].state
            body |= {"delivered": state.has_arrived, "status": state}
            return JsonResponse(f'{encode_json(body)[:-1]},"msg":{first.text}}}')
        body["results"] = {entry.peer: entry.state.has_arrived for entry in entries}
        body["statuses"] = {entry.peer: entry.state for entry in entries}
        return JsonResponse(body)

    async def _get_status(self, _: Request) -> ASGIApp:
        router = self._message_router
        status = {
            "agent": router.registry.agent,
            "wsPort": router.registry.port,
            "apiPort": router.registry.api_port,
            "uptime": round(time.monotonic() - router.started_at, 3),
            "peers": {name: peer.get_status() for name, peer in router.peers.items()},
        }
        return JsonResponse(status)

    async def _list_peers(self, _: Request) -> ASGIApp:
        peers = self._message_router.peers
        return JsonResponse({"peers": [{"name": name, **peer.get_status()} for name, peer in peers.items()]})

    async def _get_message(self, request: Request) -> ASGIApp:
        message_id, run_read = request.path_params["id"], self._message_router.writer.run_read
        statuses = message_id.isprintable() and await run_read(messages.get_delivery_states, message_id)
        if not statuses:
            return build_error_response(404, "Message not found")
        return JsonResponse({"messageId": message_id, "statuses": statuses})

    async def _stream_events(self, request: Request) -> ASGIApp:
        last_id = request.headers.get("last-event-id", "").strip()
        if last_id and not (last_id.isascii() and last_id.isdigit() and len(last_id) < 20):
            raise InvalidMessageError("Last-Event-ID must be the number in an event's id line")
        if self._subscriber_count >= MAX_SUBSCRIBERS:
            return build_error_response(429, f"/events already has its limit of {MAX_SUBSCRIBERS} readers")
        events = self._message_router.event_stream.stream_events(int(last_id) if last_id else None)
        headers = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache"}

        async def stream_response(scope: Scope, receive: Receive, send: Send) -> None:
            self._subscriber_count += 1
            try:
                await StreamingResponse(events, headers=headers)(scope, receive, send)
            finally:
                self._subscriber_count -= 1

        return stream_response

    async def _list_conversations(self, request: Request) -> ASGIApp:
        return await _run_query(lambda: self.conversations.list_conversations(request.query_params))

    async def _get_conversation(self, request: Request) -> ASGIApp:
        conversation_id, query = request.path_params["id"], request.query_params
        return await _run_query(lambda: self.conversations.get_conversation(conversation_id, query))

    async def _create_conversation(self, request: Request) -> ASGIApp:
        body = await _read_json_body(request.receive)
        return await _run_query(lambda: self.conversations.create_conversation(body), 201)

    async def _update_conversation(self, request: Request) -> ASGIApp:
        conversation_id, action = request.path_params["id"], request.path_params["action"]
        if action not in ACTIONS:
            raise HTTPException(404)
        body = await _read_json_body(request.receive)
        return await _run_query(lambda: self.conversations.apply_action(conversation_id, action, body))


class HookEndpoint:
    """`POST /hooks/SENDER` on the peer port: receives messages from a peer that has no open WebSocket."""

    def __init__(self, router: MessageRouter) -> None:
        self._router = router

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            response = await self._handle_request(scope, receive)
        except InvalidMessageError as error:
            response = build_error_response(413 if isinstance(error, MessageTooLargeError) else 400, error)
        except TimeoutError:
            response = build_error_response(503, "the message is not stored yet; send it again")
        await response(scope, receive, send)

    async def _handle_request(self, scope: Scope, receive: Receive) -> JsonResponse:
        path: str = scope["path"]
        if scope["method"] != "POST" or not path.startswith(HOOK_PATH_PREFIX):
            return build_error_response(404, "Not found. This is the peer port; the REST API is on apiPort.")
        token = get_bearer_token(dict(scope["headers"])).decode("latin-1")
        if not (peer := self._router.authenticate_peer(path.removeprefix(HOOK_PATH_PREFIX), token)):
            return build_error_response(401, "Unauthorized")
        text = decode_json(await read_body(receive)).get("body")
        fields = decode_json(text) if isinstance(text, str) else {}
        if fields.get("protocol") != PROTOCOL:
            raise InvalidMessageError(f"body must be a {PROTOCOL} envelope, as a JSON string")
        envelope, stored = Envelope.from_peer(fields, peer.name), asyncio.Event()
        peer.receive_message(envelope, stored.set)
        await asyncio.wait_for(stored.wait(), STORE_TIMEOUT_S)
        return JsonResponse({"ok": True, "acknowledged": envelope.id})


def _is_browser_request(headers: dict[bytes, bytes]) -> bool:
    """Return whether a web page sent the request. The `Host` check detects DNS rebinding."""
    host = headers.get(b"host", b"localhost").decode("latin-1")
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    return b"origin" in headers or headers.get(b"sec-fetch-site", b"none") != b"none" or not is_loopback(name)


async def _read_json_body(receive: Receive) -> dict[str, Any]:
    body = await read_body(receive)
    return decode_json(body) if body else {}


async def _run_query(query: Callable[[], dict[str, Any] | None], status: int = 200) -> JsonResponse:
    def build_response() -> JsonResponse:
        if (result := query()) is None:
            return build_error_response(404, "Conversation not found")
        return JsonResponse(result, status)

    return await asyncio.to_thread(build_response)
