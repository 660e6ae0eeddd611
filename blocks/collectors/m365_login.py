# pyright: reportMissingTypeStubs=false
"""Microsoft Entra sign-in and token refresh, through msal."""

import warnings
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

lazy import msal

from .account import build_expired_error, send_oauth_request
from .api import Json, get_text
from .base import CollectorContext
from .errors import CollectorError, TransientError
from .login_prompt import LoginPrompt
from .tokens import StoredCredentials, TokenStore

SERVICE = "Microsoft's sign-in"

_HINTS_BY_CODE = {
    "AADSTS530035": "this tenant blocks device codes, so sign in without --device-code",
    "AADSTS7000218": 'enable "Allow public client flows" in the app registration',
    "AADSTS700016": "check client_id and tenant",
    "AADSTS50194": "set tenant to the app's directory id",
}


@dataclass
class _Transport:
    """The HTTP client interface that msal requires."""

    context: CollectorContext

    def get(self, url: str, **request: Any) -> SimpleNamespace:
        return self._send_request("GET", url, **request)

    def post(self, url: str, **request: Any) -> SimpleNamespace:
        return self._send_request("POST", url, **request)

    def _send_request(
        self, method: str, url: str, data: Json | None = None, **options: Any
    ) -> SimpleNamespace:
        form = {key: value for key, value in (data or {}).items() if value is not None}
        secret = form.get("refresh_token") or form.get("code", "")
        reply = send_oauth_request(SERVICE, self.context, method, url, secret, data=form or None, **options)
        if method == "GET" and reply.status != 200:
            raise CollectorError(f"{SERVICE} rejected the tenant: {_format_error(reply.parse_json())}")
        return SimpleNamespace(status_code=reply.status, text=reply.body.decode(), headers=reply.headers)


class EntraSession:
    def __init__(
        self,
        context: CollectorContext,
        client_id: str,
        authority: str,
        scopes: list[str],
        stored: StoredCredentials | None = None,
    ) -> None:
        self._context, self._scopes, self._stored = context, scopes, stored
        self._cache: Any = msal.SerializableTokenCache()
        self._cache.deserialize(stored.secret if stored else "")
        self._app: Any = msal.PublicClientApplication(
            client_id,
            authority=authority,
            token_cache=self._cache,
            http_client=_Transport(context),
            instance_discovery=False,  # discovery would query the public cloud about the configured one
        )

    def sign_in(self, prompt: LoginPrompt) -> str:
        result = self._run_device_flow(prompt) if prompt.device_code else self._run_redirect_flow(prompt)
        if "access_token" not in result:
            raise CollectorError(f"the sign-in was refused: {_format_error(result)}")
        return self._cache.serialize()

    def get_token(self, force_refresh: bool) -> str:
        account = next(iter(self._app.get_accounts()), None)
        result: Json | None = self._app.acquire_token_silent_with_error(
            self._scopes, account, force_refresh=force_refresh
        )
        if result is None:
            raise build_expired_error(self._context, "there is no refresh token")
        if "access_token" in result:
            if self._stored and self._cache.has_state_changed:
                token_store = TokenStore(self._context.home, self._context.name)
                self._stored = token_store.update_secret(self._stored, self._cache.serialize())
            return result["access_token"]
        if result.get("error") in ("invalid_grant", "interaction_required"):
            raise build_expired_error(self._context, _format_error(result))
        error_class = TransientError if result.get("error") == "temporarily_unavailable" else CollectorError
        raise error_class(f"{SERVICE} rejected the token refresh: {_format_error(result)}")

    def _run_device_flow(self, prompt: LoginPrompt) -> Json:
        flow: Json = self._app.initiate_device_flow(self._scopes)
        if "user_code" not in flow:
            return flow
        prompt.print_text(flow["message"])
        return self._app.acquire_token_by_device_flow(flow)

    def _run_redirect_flow(self, prompt: LoginPrompt) -> Json:
        flow: Json = {}

        def build_auth_url(redirect_uri: str) -> str:
            # msal recommends form_post, which cannot be pasted. PKCE makes an intercepted code useless.
            with warnings.catch_warnings(action="ignore"):
                flow.update(
                    self._app.initiate_auth_code_flow(self._scopes, redirect_uri, prompt="select_account")
                )
            return flow["auth_uri"]

        fields = prompt.authorize_user(build_auth_url)
        return self._app.acquire_token_by_auth_code_flow(flow, fields)


def _format_error(result: Json) -> str:
    """Return the error description without the trace ids, which differ for each request."""
    description = get_text(result, "error_description").partition("Trace ID:")[0].strip()
    message = description or get_text(result, "error")
    hint = _HINTS_BY_CODE.get(message.partition(":")[0])
    return f"{hint} ({message})" if hint else message
