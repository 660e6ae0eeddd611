"""Checks that a server's TLS certificate chain is trusted and not about to expire."""

import ssl
import time
import warnings
from pathlib import Path
from typing import Annotated, Any, Self, cast

from pydantic import BeforeValidator, model_validator
lazy from cryptography import x509

from ....models.checks.readings import Reading, Status
from ....models.common.base import normalize_case
from ....models.common.times import DAY, HOUR, Duration
from ....utils.starttls import DEFAULT_PORTS, StartTlsError, StartTlsProtocol, negotiate_starttls
from ..assertions import check_expiry
from ..base import ProbeContext
from ..failures import CheckFailure, build_reading, format_excerpt, require_threshold_order
from ..network import (
    Port,
    SocketCheck,
    build_connection_failure,
    get_remaining_seconds,
    is_host_name,
    split_port_from_host,
)
from ..tls_contexts import ClientCertificateCheck, get_tls_context

_CERT_HAS_EXPIRED = 10  # OpenSSL's X509_V_ERR_CERT_HAS_EXPIRED

# Several public root certificates have the serial number 0.
warnings.filterwarnings("ignore", "Parsed a serial number which wasn't positive", module=__name__)


class TlsCheck(ClientCertificateCheck, SocketCheck):
    every: Duration = HOUR
    port: Port = 443
    """May be specified in `host` instead. With `starttls`, the default is that protocol's port."""
    starttls: Annotated[StartTlsProtocol, BeforeValidator(normalize_case)] | None = None
    """The plaintext protocol in which to request the upgrade to TLS."""
    server_name: str | None = None
    """The name to send as SNI and to match against the certificate. Default: `host`."""
    warn_within: Duration = 14 * DAY
    """Warn if the certificate expires within this time."""
    error_within: Duration = 7 * DAY
    """Fail if the certificate expires within this time."""
    verify: bool = True
    """If false, only the expiry is checked, as for a self-signed certificate."""
    ca_file: Path | None = None
    """A PEM file of CA certificates to trust instead of the defaults."""

    _validate_thresholds = require_threshold_order("warn_within", "error_within", descending=True)

    @model_validator(mode="before")
    @classmethod
    def _apply_protocol_port(cls, raw_value: Any) -> Any:
        table = split_port_from_host(cast(dict[str, Any], raw_value))
        port = DEFAULT_PORTS.get(str(normalize_case(table.get("starttls"))))
        return {"port": port} | table if port else table

    @model_validator(mode="after")
    def _validate_settings(self) -> Self:
        if self.server_name is not None and not is_host_name(self.server_name):
            raise ValueError(f"server_name: {self.server_name!r} is not a host name")
        return self

    def run_probe(self, probe: ProbeContext) -> Reading:
        ca_file = self.ca_file and probe.home.resolve_path(self.ca_file)
        client_certificate = self.resolve_client_certificate(probe.home)
        context = get_tls_context(self.verify, ca_file, is_http=False, client_certificate=client_certificate)
        deadline = time.monotonic() + self.timeout.total_seconds()
        data: dict[str, Any] = {"host": self.host, "port": self.port}
        verify_failures: list[CheckFailure] = []
        try:
            try:
                chain = self._fetch_chain(context, deadline, self.verify)
            except ssl.SSLCertVerificationError as error:
                verify_failures.append(self._build_failure(error))
                # Fetch it again without verification, to report its expiry and issuer.
                context = get_tls_context(verify=False, is_http=False, client_certificate=client_certificate)
                chain = self._fetch_chain(context, deadline, error.verify_code == _CERT_HAS_EXPIRED)
        except OSError as error:
            return build_reading(verify_failures or [self._build_failure(error)], "", data, {})

        certificate = min(chain, key=lambda certificate: certificate.not_valid_after_utc)
        expires = certificate.not_valid_after_utc
        metrics = {"days_left": round((expires - probe.now) / DAY, 2)}
        data |= metrics | {"expires": expires, "issuer": format_excerpt(chain[0].issuer.rfc4514_string())}
        expiry = self._check_expiry(certificate, certificate is chain[0], probe)
        results = [expiry] if expiry.status is Status.CRITICAL else [*verify_failures, expiry]
        failures = [result for result in results if result.status is not Status.OK]
        return build_reading(failures, expiry.text, data, metrics)

    def _fetch_chain(
        self, context: ssl.SSLContext, deadline: float, include_cas: bool
    ) -> list[x509.Certificate]:
        """Return the leaf, then the CAs of the verified path, which omits an unused cross-signature."""
        with self.open_connection(deadline) as connection:
            if self.starttls:
                negotiate_starttls(connection, self.starttls, self.server_name or self.host, deadline)
            connection.settimeout(get_remaining_seconds(deadline))
            with context.wrap_socket(connection, server_hostname=self.server_name or self.host) as tls_socket:
                leaf = tls_socket.getpeercert(binary_form=True) or b""
                authorities = tls_socket.get_verified_chain()[1:] if include_cas else []
        return [x509.load_der_x509_certificate(der) for der in (leaf, *authorities)]

    def _build_failure(self, error: OSError) -> CheckFailure:
        if isinstance(error, StartTlsError):
            reply = format_excerpt(error.reply)
            detail = f"the server replied {reply!r}" if reply else "the server closed the connection"
            text = f"{self.address}: STARTTLS for {self.starttls} failed: {detail}"
            return CheckFailure(Status.ERROR, text, "STARTTLS failed")
        return build_connection_failure(self.address, error, self.timeout)._replace(status=Status.ERROR)

    def _check_expiry(
        self, certificate: x509.Certificate, is_leaf: bool, probe: ProbeContext
    ) -> CheckFailure:
        expires = certificate.not_valid_after_utc
        label = (
            "certificate"
            if is_leaf
            else f"CA certificate {format_excerpt(certificate.subject.rfc4514_string())}"
        )
        result = check_expiry(label, expires, self.warn_within, self.error_within, probe)
        return result._replace(text=f"{self.address}: {result.text}")


CHECK = TlsCheck
