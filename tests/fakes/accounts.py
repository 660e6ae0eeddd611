"""Shared parts of the fake services that require a sign-in: TLS, OAuth grants and a browser."""

import base64
import functools
import hashlib
import secrets
import ssl
import threading
from urllib.parse import parse_qs, parse_qsl, urlencode, urlsplit
from urllib.request import urlopen

import trustme

from fakes.server import FakeServer, Response


@functools.cache
def get_ca():
    return trustme.CA()


@functools.cache
def _create_ssl_context():
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    get_ca().issue_cert("127.0.0.1").configure_cert(context)
    return context


def install_ca(directory, monkeypatch):
    """Make httpx and requests trust only the fakes' CA, in this process and its children."""
    get_ca().cert_pem.write_to_path(file := directory / "authority.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(file))
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(file))


def encode_base64url(data):
    return base64.urlsafe_b64encode(data).decode().rstrip("=")


class FakeApi(FakeServer):
    """Subclasses implement `handle_api_request`."""

    def __init__(self):
        super().__init__()
        self.faults = {}
        """Each value replaces the next response whose path contains its key. None drops the connection."""
        self._lock = threading.Lock()

    def find_requests(self, part):
        return [request for request in self.requests if part in request.path]

    def handle_request(self, request):
        url = urlsplit(request.path)
        request.route, request.lists = url.path, parse_qs(url.query)
        request.query = dict(parse_qsl(request.body.decode() if request.method == "POST" else url.query))
        with self._lock:
            for part in self.faults:
                if part in request.path:
                    return self.faults.pop(part)
            return self.handle_api_request(request)


class FakeOAuthApi(FakeApi):
    client_id = "11111111-2222-3333-4444-555555555555"
    user = "ada@example.com"

    def __init__(self):
        super().__init__()
        self.lifetime = 3599
        """The lifetime of the next access token, in seconds."""
        self.consents = True
        self.denied_scopes = set()
        """The scopes that the user denies."""
        self.secrets = []
        """Every token and code that was issued."""
        self.access_tokens, self.refresh_tokens, self._codes = {}, {}, {}

    @property
    def url(self):
        return f"https://127.0.0.1:{self.port}"

    def start(self):
        super().start()
        accept = self._server.get_request

        def accept_tls():
            connection, address = accept()
            return _create_ssl_context().wrap_socket(connection, server_side=True), address

        self._server.get_request = accept_tls
        return self

    __enter__ = start

    def revoke_tokens(self):
        self.access_tokens.clear()
        self.refresh_tokens.clear()

    def build_redirect_url(self, auth_url):
        """Return the URL that the browser is redirected to after a sign-in at `auth_url`."""
        assert auth_url.startswith(self.url)
        params = dict(parse_qsl(urlsplit(auth_url).query))
        assert (params["client_id"], params["response_type"]) == (self.client_id, "code")
        assert params["code_challenge_method"] == "S256"
        assert urlsplit(params["redirect_uri"]).hostname in ("localhost", "127.0.0.1")
        self.consent = params
        result = (
            {"code": self._generate_token(self._codes, params)}
            if self.consents
            else {"error": "access_denied"}
        )
        return f"{params['redirect_uri']}/?{urlencode(result | {'state': params['state']})}"

    def open_browser(self, auth_url):
        """Simulate a sign-in in a local browser."""
        urlopen(self.build_redirect_url(auth_url)).close()

    def get_scopes(self, request):
        """Return the scopes of the request's token, or None if it is unknown or expired."""
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        return self.access_tokens.get(token) if scheme == "Bearer" else None

    def build_oauth_error(self, error, description):
        return Response({"error": error, "error_description": description}, 400)

    def _generate_token(self, table, value):
        self.secrets.append(token := secrets.token_urlsafe(24))
        table[token] = value
        return token

    def _consume_code(self, form):
        """Return the consent parameters if the code is unused and its PKCE verifier matches."""
        params = self._codes.pop(form["code"], None)
        challenge = encode_base64url(hashlib.sha256(form.get("code_verifier", "").encode()).digest())
        matches = params and (params["code_challenge"], params["redirect_uri"]) == (
            challenge,
            form["redirect_uri"],
        )
        return params if matches else None

    def _build_grant(self, scope, with_refresh_token):
        scopes = set(scope.split()) - self.denied_scopes
        grant = {"token_type": "Bearer", "expires_in": self.lifetime, "scope": " ".join(sorted(scopes))}
        grant["access_token"] = self._generate_token(self.access_tokens, scopes)
        return grant | (
            {"refresh_token": self._generate_token(self.refresh_tokens, scopes)} if with_refresh_token else {}
        )
