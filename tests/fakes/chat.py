"""Base class of the fake chat services: simulated outages and a rate limit."""

import json
import math
import threading
import time

from fakes.server import FakeServer, Response


class FakeChatServer(FakeServer):
    def __init__(self, port=0, burst=3):
        super().__init__(port=port)
        self.messages = []
        """The posts that were accepted, with their edits applied."""
        self.rate_limited_count = 0
        """The number of requests that exceeded the rate limit."""
        self.burst = burst
        self._token_buckets = {}
        self._error_response, self._reject_until = None, 0
        self._lock = threading.Condition()

    def reject_requests(self, seconds=math.inf, *, error=None, status=503, retry_after=None):
        """For `seconds`, return a 429 with `retry_after`, the API error `error`, or a proxy's error page."""
        if retry_after is not None:
            self._error_response = self.build_rate_limit_error(retry_after)
        elif error:
            self._error_response = self.build_error(error)
        else:
            self._error_response = Response(
                "<html>Service Unavailable</html>", status, {"Content-Type": "text/html"}
            )
        self._reject_until = time.monotonic() + seconds

    def accept_requests(self):
        self._reject_until = 0

    def handle_request(self, request):
        with self._lock:
            is_rejecting = time.monotonic() < self._reject_until
            return self._error_response if is_rejecting else self.handle_api_request(request)

    def check_rate_limit(self, conversation, seconds_per_post=1):
        """Return a 429 response if `conversation` has exceeded its rate limit, else None."""
        now = time.monotonic()
        tokens, updated_at = self._token_buckets.get(conversation, (self.burst, now))
        tokens = min(self.burst, tokens + (now - updated_at) / seconds_per_post)
        if tokens < 1:
            self.rate_limited_count += 1
            return self.build_rate_limit_error(math.ceil((1 - tokens) * seconds_per_post))
        self._token_buckets[conversation] = (tokens - 1, now)
        return None


def format_channel_table(name, **keys):
    """Return a channel's table for pulse.toml, omitting the keys whose value is None."""
    lines = (f"{key} = {json.dumps(value)}\n" for key, value in keys.items() if value is not None)
    return f"[channels.{name}]\n{''.join(lines)}"


def count_utf16_units(text):
    return len(text.encode("utf-16-le")) // 2
