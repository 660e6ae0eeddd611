"""Fake Slack Socket Mode server, which redelivers each envelope until it is acknowledged."""

import json
import logging
import socket
import threading
import uuid
from contextlib import suppress

from websockets.exceptions import ConnectionClosed
from websockets.sync.server import serve

MAX_RETRIES = 3


class FakeSocketMode:
    def __init__(self):
        self.unacknowledged = {}
        """By envelope id. Slack retries after minutes; this fake retries on each new connection."""
        self.acknowledged = []
        self.connections = []
        """The open connections, oldest first."""
        self.opened_count = 0
        self._tickets = set()
        self._lock = threading.RLock()
        self._server = None

    def create_url(self):
        """Return a single-use WebSocket URL."""
        with self._lock:
            if not self._server:
                silent_logger = logging.Logger("socket-mode", logging.CRITICAL)
                self._server = serve(
                    self._serve_connection,
                    "127.0.0.1",
                    0,
                    process_request=self._validate_ticket,
                    close_timeout=0.1,
                    logger=silent_logger,
                )
                threading.Thread(target=self._server.serve_forever, daemon=True).start()
            self._tickets.add(path := f"/link/?ticket={uuid.uuid4()}")
            return f"ws://127.0.0.1:{self._server.socket.getsockname()[1]}{path}"

    def deliver_envelope(self, envelope_type, payload):
        envelope = {
            "envelope_id": str(uuid.uuid4()),
            "type": envelope_type,
            "payload": payload,
            "retry_attempt": 0,
        }
        with self._lock:
            self.unacknowledged[envelope["envelope_id"]] = envelope
            self.send_frame(envelope)

    def replay_events(self, include_acknowledged=False):
        """Redeliver events with new envelope ids. Slack also does so after a late acknowledgement."""
        with self._lock:
            envelopes = [*(self.acknowledged if include_acknowledged else []), *self.unacknowledged.values()]
            self.unacknowledged.clear()
            for old in envelopes:
                if old["retry_attempt"] < MAX_RETRIES:
                    new = old | {"envelope_id": str(uuid.uuid4()), "retry_attempt": old["retry_attempt"] + 1}
                    self.unacknowledged[new["envelope_id"]] = new
                    self.send_frame(new)

    def send_disconnect(self, reason="refresh_requested"):
        self.send_frame({"type": "disconnect", "reason": reason})

    def drop_connections(self):
        """Close every connection without a closing handshake."""
        for connection in list(self.connections):
            with suppress(OSError):
                connection.socket.shutdown(socket.SHUT_RDWR)

    def send_frame(self, frame):
        with suppress(ConnectionClosed, IndexError):
            self.connections[-1].send(frame if isinstance(frame, str) else json.dumps(frame))

    def stop(self):
        self.drop_connections()
        if self._server:
            self._server.shutdown()
            self._server = None

    def _validate_ticket(self, connection, request):
        if request.path not in self._tickets:
            return connection.respond(401, "invalid ticket")
        self._tickets.remove(request.path)
        return None

    def _serve_connection(self, connection):
        with self._lock:
            self.connections.append(connection)
            self.opened_count += 1
            self.send_frame({"type": "hello", "num_connections": len(self.connections)})
            self.replay_events()
        with suppress(ConnectionClosed):
            for text in connection:
                with self._lock:
                    if envelope := self.unacknowledged.pop(json.loads(text)["envelope_id"], None):
                        self.acknowledged.append(envelope)
        self.connections.remove(connection)
