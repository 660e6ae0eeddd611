"""Decides who may make a request: authentication, and the same-origin rule for changes."""

from base64 import b64decode
from contextlib import suppress
from urllib.parse import urlsplit

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from ..models.common.token_files import ensure_token
from ..tasks.runtime.context import Runtime
from . import logins


class AccessControl:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._rate_limit = logins.LoginRateLimit()

    def authenticate_user(self, request: Request) -> str:
        """Return the user of the session cookie or of basic authentication. Raise 401 or 429."""
        cookie = request.cookies.get(self._cookie_name)
        if cookie and (user := logins.find_session_user(self._runtime.home, cookie)):
            return user
        scheme, _, credentials = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "basic":
            raise HTTPException(401, "Log in to continue.")
        user = password = ""
        with suppress(ValueError):
            user, _, password = b64decode(credentials).decode().partition(":")
        self.verify_login(request, user, password)
        return user

    def verify_login(self, request: Request, user: str, password: str) -> None:
        address = request.client.host if request.client else ""
        with self._rate_limit.lock:
            if wait_s := self._rate_limit.get_retry_after_s(address):
                message = f"Too many failed logins. Try again in {wait_s} s."
                raise HTTPException(429, message, {"Retry-After": str(wait_s)})
            if not logins.is_valid_login(self._runtime.home, user, password):
                self._rate_limit.record_failure(address)
                raise HTTPException(401, "Wrong user name or password.")

    def verify_metrics_token(self, request: Request) -> None:
        self.verify_token(request, logins.METRICS_TOKEN_FILE)

    def verify_token(self, request: Request, token_file: str) -> None:
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        expected = ensure_token(self._runtime.home, token_file)
        if scheme.lower() != "bearer" or not logins.is_equal_secret(token.strip(), expected):
            message = f"Send the token in {token_file} as a bearer token."
            raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})

    def verify_origin(self, request: Request) -> None:
        """Raise 403 if a browser says that another origin made the request. Scripts send neither header."""
        site, origin = request.headers.get("sec-fetch-site"), request.headers.get("origin")
        own_hosts = {request.headers.get("host"), urlsplit(self._runtime.config.web.url).netloc}
        is_foreign_site = site not in (None, "same-origin", "none")
        is_foreign_origin = origin is not None and origin.partition("://")[2] not in own_hosts
        if is_foreign_site or (is_foreign_origin and site != "same-origin"):
            raise HTTPException(403, "Changes are accepted only from Pulse's own page.")

    def start_session(self, request: Request, response: Response, user: str) -> None:
        is_https = request.url.scheme == "https" or request.headers.get("origin", "").startswith("https:")
        session = logins.create_session(self._runtime.home, user)
        # Lax, so that a link in a notification opens without a new login.
        response.set_cookie(
            self._cookie_name,
            session,
            logins.SESSION_LIFETIME_S,
            secure=is_https,
            httponly=True,
            samesite="lax",
        )

    def end_session(self, response: Response) -> None:
        response.delete_cookie(self._cookie_name)

    @property
    def _cookie_name(self) -> str:
        """Cookies are not specific to a port, so two instances on one host need different names."""
        return f"pulse_session_{self._runtime.config.web.port}"
