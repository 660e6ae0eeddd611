"""Cached TLS client contexts, and the client certificate settings of checks."""

import ssl
import threading
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple, Self

from pydantic import SecretStr, model_validator
lazy import httpx

from ...models.common.base import PulseError
from ...models.common.home import Home
from ...models.common.masking import register_secret
from ...utils.tls import create_ssl_context, disable_strict_x509
from .base import Check

_context_lock = threading.Lock()


class ClientCertificate(NamedTuple):
    certificate_file: Path
    key_file: Path
    password: SecretStr | None


class ClientCertificateCheck(Check):
    """A check that can authenticate with a TLS client certificate."""

    client_cert: Path | None = None
    """A PEM file with the client certificate, then its intermediates."""
    client_key: Path | None = None
    """A PEM file with the certificate's private key. Default: `client_cert`."""
    client_key_password: SecretStr | None = None
    """The password of an encrypted `client_key`."""

    @model_validator(mode="after")
    def _validate_client_certificate(self) -> Self:
        if (self.client_key or self.client_key_password) and not self.client_cert:
            raise ValueError("client_key and client_key_password require client_cert")
        if self.client_key_password:
            register_secret(self.client_key_password.get_secret_value())
        return self

    def resolve_client_certificate(self, home: Home) -> ClientCertificate | None:
        if not self.client_cert:
            return None
        key_file = home.resolve_path(self.client_key or self.client_cert)
        return ClientCertificate(home.resolve_path(self.client_cert), key_file, self.client_key_password)


def get_tls_context(
    verify: bool = True,
    ca_file: Path | None = None,
    *,
    is_http: bool = True,
    client_certificate: ClientCertificate | None = None,
) -> ssl.SSLContext:
    """Return a cached context, because loading the root certificates costs as much as 100 probes.

    `is_http` is part of the cache key: httpx sets ALPN on its context, which a non-HTTP server may reject.
    """
    with _context_lock:
        try:
            files = (ca_file, *(client_certificate or ())[:2])
            versions = tuple(_get_file_version(file) for file in files if file)
            return _create_context(verify, ca_file, client_certificate, versions, is_http)
        except OSError as error:
            reason = "it contains no PEM certificate" if isinstance(error, ssl.SSLError) else error.strerror
            raise PulseError(f"failed to load ca_file {ca_file}: {reason}") from error


def _get_file_version(file: Path) -> int | None:
    """Return the modification time. For an inaccessible file it is None, and loading reports the error."""
    with suppress(OSError):
        return file.stat().st_mtime_ns
    return None


def _load_client_certificate(context: ssl.SSLContext, certificate: ClientCertificate) -> None:
    certificate_file, key_file, password = certificate
    try:
        for file in (certificate_file, key_file):
            file.open("rb").close()  # OpenSSL's error does not name the file
        # Without a password, OpenSSL would prompt on the terminal for an encrypted key.
        context.load_cert_chain(certificate_file, key_file, password.get_secret_value() if password else "")
    except ssl.SSLError as error:
        reason = "expected a PEM certificate and its key, and client_key_password if the key is encrypted"
        if error.reason == "KEY_VALUES_MISMATCH":
            reason = f"the key in {key_file} belongs to another certificate"
        raise PulseError(f"failed to load client_cert {certificate_file}: {reason}") from error
    except OSError as error:
        raise PulseError(
            f"failed to load the client certificate: {error.filename}: {error.strerror}"
        ) from error


@lru_cache(maxsize=128)
def _create_context(
    verify: bool,
    ca_file: Path | None,
    client_certificate: ClientCertificate | None,
    _file_versions: tuple[int | None, ...],
    _is_http: bool,
) -> ssl.SSLContext:
    if verify and ca_file:
        context = create_ssl_context(ca_file)
    else:
        context = disable_strict_x509(httpx.create_ssl_context(verify))
        if verify:
            context.load_default_certs()  # a private CA is usually installed in the system's trust store
    context.set_ciphers("DEFAULT")  # OpenSSL's list, as in curl; Python's omits RSA key exchange
    if client_certificate:
        _load_client_certificate(context, client_certificate)
    return context
