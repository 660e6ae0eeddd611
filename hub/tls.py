"""TLS contexts for the peer port and for outbound connections."""

import ssl
from pathlib import Path

from ..models.common.base import PulseError
from ..models.hub.registry import HubTlsSettings
from ..utils.tls import create_ssl_context


def create_server_context(tls: HubTlsSettings) -> ssl.SSLContext | None:
    if not tls.cert:
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        # With an empty password, an encrypted key fails instead of prompting on the terminal.
        context.load_cert_chain(tls.cert, tls.key, password="")
    except OSError as error:
        files = " and ".join(str(file) for file in (tls.cert, tls.key) if file)
        raise PulseError(f"tls: failed to load the certificate from {files}: {error.strerror}") from None
    return context


def create_client_context(ca: Path | None) -> ssl.SSLContext:
    try:
        return create_ssl_context(ca)
    except OSError as error:
        raise PulseError(f"ca: failed to load CA certificates from {ca}: {error.strerror}") from None
