"""The loopback HTTP server that the fakes are built on."""

import json
import sys
import threading
from dataclasses import dataclass, field
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class Request:
    method: str
    path: str
    headers: Message
    body: bytes

    def json(self):
        return json.loads(self.body)


@dataclass
class Response:
    body: object = b""
    """Bytes and text are sent unchanged, anything else as JSON."""
    status: int = 200
    headers: dict = field(default_factory=dict)


class FakeServer:
    """Override `handle_request`, or pass it. Returning None drops the connection."""

    def __init__(self, handler=None, port=0):
        self.requests = []
        self.port = port
        self.stopping = threading.Event()
        """Wait on this to block a handler until the server stops."""
        self._handler = handler or self.handle_request
        self._server = None

    def handle_request(self, request):
        return Response("ok")

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def start(self):
        """Start serving. After `stop`, the same port is reused."""
        self.stopping.clear()
        self._server = _Server(("127.0.0.1", self.port), _Handler)
        self._server.fake = self
        self.port = self._server.server_address[1]
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def stop(self):
        self.stopping.set()
        if self._server:
            self._server.shutdown()
            self._server.server_close()
            self._server = None

    __enter__ = start

    def __exit__(self, *_):
        self.stop()


class _Server(ThreadingHTTPServer):
    request_queue_size = 1024

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, client_address)


class _Handler(BaseHTTPRequestHandler):
    def handle_any(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = Request(self.command, self.path, self.headers, body)
        self.server.fake.requests.append(request)
        response = self.server.fake._handler(request)
        if response is None:
            return
        content, content_type = response.body, "text/plain"
        if not isinstance(content, bytes | str):
            content, content_type = json.dumps(content), "application/json"
        content = content.encode() if isinstance(content, str) else content
        self.send_response(response.status)
        for name, value in (
            {"Content-Type": content_type, "Content-Length": len(content)} | response.headers
        ).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = handle_any

    def log_message(self, *_):
        pass
