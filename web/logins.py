"""The page's logins, its signed session cookies, and the rate limit on failed logins."""

import hmac
import secrets
import threading
import time
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections import deque
from contextlib import suppress

from ..models.common.base import PulseError
from ..models.common.home import Home
from ..models.common.masking import register_secret
from ..models.common.token_files import ensure_token

LOGIN_FILE, SESSION_KEY_FILE, METRICS_TOKEN_FILE = "web-login", "web-session-key", "metrics-token"
CHANGES_TOKEN_FILE = "changes-token"
INTAKE_TOKEN_FILE = "intake-token"
MCP_TOKEN_FILE, NOTIFY_TOKEN_FILE = "mcp-token", "notify-token"
SESSION_LIFETIME_S = 30 * 86_400
FAILURE_WINDOW_S = 300
MAX_FAILURES_PER_ADDRESS, MAX_FAILURES_TOTAL = 10, 200
_MIN_MASKED_LENGTH = 12
"""A shorter password may be an ordinary word, which masking would remove from every log line."""


def load_logins(home: Home) -> dict[str, str]:
    """Return the passwords by user name, creating the file with one login if it is missing.

    It is read for each request, so that an edit applies immediately.
    """
    file = home.path / LOGIN_FILE
    try:
        text = home.ensure_secret(LOGIN_FILE, f"admin:{secrets.token_hex(12)}")
    except OSError as error:
        raise PulseError(f"cannot access {file} ({error.strerror})") from None
    logins: dict[str, str] = {}
    for line in map(str.strip, text.splitlines()):
        if line and not line.startswith("#"):
            user, _, password = map(str.strip, line.partition(":"))
            if not (user and password) or user in logins:
                raise PulseError(f"each line of {file} must be user:password, with a different user")
            logins[user] = password
            if len(password) >= _MIN_MASKED_LENGTH:
                register_secret(password)
    if not logins:
        raise PulseError(f"{file} has no login; add a line user:password, or delete it to generate one")
    return logins


def is_valid_login(home: Home, user: str, password: str) -> bool:
    expected = load_logins(home).get(user)
    return is_equal_secret(password, expected or secrets.token_hex()) and expected is not None


def is_equal_secret(actual: str, expected: str) -> bool:
    return hmac.compare_digest(actual.encode(errors="replace"), expected.encode(errors="replace"))


def create_session(home: Home, user: str) -> str:
    payload = (
        f"{urlsafe_b64encode(user.encode()).decode().rstrip('=')}.{int(time.time()) + SESSION_LIFETIME_S}"
    )
    return f"{payload}.{_sign_session(home, payload, load_logins(home)[user])}"


def find_session_user(home: Home, cookie: str) -> str | None:
    """Return the user of a valid session. Changing or removing a password ends that user's sessions."""
    payload, _, signature = cookie.rpartition(".")
    with suppress(ValueError):
        encoded_user, expires_at = payload.split(".")
        user = urlsafe_b64decode(encoded_user + "==").decode()
        password = load_logins(home).get(user)
        if password and is_equal_secret(signature, _sign_session(home, payload, password)):
            return user if time.time() < int(expires_at) else None
    return None


def _sign_session(home: Home, payload: str, password: str) -> str:
    key = ensure_token(home, SESSION_KEY_FILE).encode()
    return hmac.new(key, f"{payload}\n{password}".encode(errors="replace"), "sha256").hexdigest()


class LoginRateLimit:
    """Limits failed logins for each client address and in total. Existing sessions are never blocked."""

    def __init__(self) -> None:
        self._failures: deque[tuple[float, str]] = deque(maxlen=MAX_FAILURES_TOTAL)
        self.lock = threading.Lock()
        """Held from the test of the limit to the record of a failure, so that parallel guesses all count."""

    def get_retry_after_s(self, address: str) -> int:
        """Return how long `address` must wait before it may try again, or 0."""
        now = time.monotonic()
        recent = [(at, source) for at, source in self._failures if now - at < FAILURE_WINDOW_S]
        own = [at for at, source in recent if source == address]
        if len(own) >= MAX_FAILURES_PER_ADDRESS:
            return int(own[0] + FAILURE_WINDOW_S - now) + 1
        return int(recent[0][0] + FAILURE_WINDOW_S - now) + 1 if len(recent) >= MAX_FAILURES_TOTAL else 0

    def record_failure(self, address: str) -> None:
        self._failures.append((time.monotonic(), address))
