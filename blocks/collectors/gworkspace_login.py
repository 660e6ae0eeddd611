# pyright: reportMissingTypeStubs=false
"""Google sign-in and token refresh, through google-auth."""

import json
from dataclasses import dataclass
from datetime import datetime
from types import SimpleNamespace
from typing import Any, cast

lazy from google.auth.exceptions import ReauthFailError, RefreshError
lazy from google.oauth2.credentials import Credentials
lazy from google_auth_oauthlib.flow import Flow
lazy from oauthlib.oauth2 import OAuth2Error

from ...models.common.text import format_exception
from .account import build_expired_error, send_oauth_request
from .api import get_text
from .base import CollectorContext
from .errors import CollectorError, TransientError
from .http_client import build_connection_error
from .login_prompt import LoginPrompt
from .tokens import StoredCredentials, TokenStore

SERVICE = "Google's sign-in"
TIMEOUT_S = 30
_TRANSIENT_ERRORS = ("internal_failure", "server_error", "temporarily_unavailable")


def run_oauth_flow(client: dict[str, str], scopes: tuple[str, ...], prompt: LoginPrompt) -> str:
    """Sign in and return the credentials as JSON. `client` has the keys of Google's client_secret.json."""
    flow = cast(Any, Flow).from_client_config({"installed": client}, list(scopes))

    def build_auth_url(redirect_uri: str) -> str:
        flow.redirect_uri = redirect_uri
        # Google issues a refresh token only with a new consent.
        return flow.authorization_url(access_type="offline", prompt="consent select_account")[0]

    code = prompt.authorize_user(build_auth_url)["code"]
    try:
        flow.fetch_token(code=code, timeout=TIMEOUT_S)
    except Warning as scope_warning:
        # oauthlib raises a Warning if the granted scopes differ. Google lets the user deselect each one.
        granted = cast(Any, scope_warning)
        if missing := set(scopes) - set(granted.new_scope):
            names = " and ".join(sorted(scope.rpartition("/")[2] for scope in missing))
            hint = "select every checkbox, or set calendar or mail to false"
            raise CollectorError(f"access to {names} was not granted: {hint}") from None
        flow.oauth2session.token = granted.token
    except OAuth2Error as error:
        raise CollectorError(f"the sign-in was refused: {_append_hint(format_exception(error))}") from None
    except OSError as error:
        raise build_connection_error(SERVICE, error) from None
    if not flow.credentials.refresh_token:
        raise CollectorError("Google issued no refresh token, so the sign-in would expire in an hour")
    return flow.credentials.to_json()


@dataclass
class GoogleSession:
    context: CollectorContext
    stored: StoredCredentials
    client_secret: str
    """Overrides the stored client secret if set, so that rotating it needs no new sign-in."""

    def get_token(self, force_refresh: bool) -> str:
        stored = json.loads(self.stored.secret)
        expiry = datetime.fromisoformat(stored["expiry"]).replace(tzinfo=None) if "expiry" in stored else None
        credentials: Any = Credentials(
            stored["token"],
            refresh_token=stored["refresh_token"],
            token_uri=stored["token_uri"],
            client_id=stored["client_id"],
            client_secret=self.client_secret or stored["client_secret"],
            expiry=expiry,
        )
        if credentials.valid and not force_refresh:
            return credentials.token

        def send_refresh(url: str, method: str, body: bytes, headers: object, **_: object) -> SimpleNamespace:
            request = {"content": body, "headers": headers}
            response = send_oauth_request(
                SERVICE, self.context, method, url, stored["refresh_token"], **request
            )
            if get_text(response.parse_json(), "error") in _TRANSIENT_ERRORS:
                raise TransientError(f"{SERVICE} is unavailable")  # otherwise the SDK would sleep and retry
            return SimpleNamespace(status=response.status, headers=response.headers, data=response.body)

        try:
            credentials.refresh(send_refresh)
        except RefreshError as error:
            message = str(error.args[0])
            is_expired = message.startswith(("invalid_grant", "Reauthentication"))
            if is_expired or isinstance(error, ReauthFailError):
                hint = "If this happens every week, the app is in Testing: publish it."
                raise build_expired_error(self.context, f"{message} {hint}") from None
            raise CollectorError(f"{SERVICE} rejected the token refresh: {_append_hint(message)}") from None
        token_store = TokenStore(self.context.home, self.context.name)
        self.stored = token_store.update_secret(self.stored, credentials.to_json())
        return credentials.token


def _append_hint(message: str) -> str:
    return f"{message}; check client_id and client_secret" if "invalid_client" in message else message
