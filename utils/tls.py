"""TLS client contexts."""

import ssl
from pathlib import Path


def create_ssl_context(ca_file: Path | None = None) -> ssl.SSLContext:
    """Return a context that trusts `ca_file`, or the system's CAs if `ca_file` is None."""
    return disable_strict_x509(ssl.create_default_context(cafile=ca_file))


def disable_strict_x509(context: ssl.SSLContext) -> ssl.SSLContext:
    """Accept a private CA that lacks extensions, as most from `openssl req` do. Only Python rejects them."""
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return context
