"""Checks a domain's registration expiry and status by RDAP."""

import re
import threading
import time
from contextlib import suppress
from datetime import datetime, timedelta
from typing import Annotated, NamedTuple

import httpx
from pydantic import AfterValidator, BaseModel, Field, ValidationError

from ....models.checks.rdap import RdapBootstrap, RdapDomain
from ....models.checks.readings import Reading, Status
from ....models.common.base import PulseError
from ....models.common.times import DAY, HOUR, Duration, format_duration
from ....store.checks.known_targets import REGISTERED_DOMAINS
from ....utils.http import create_client, fetch_url
from ..assertions import check_expiry, prefix_failures
from ..base import Check, ProbeContext
from ..failures import CheckFailure, build_reading, require_threshold_order
from ..http_requests import REQUEST_ERRORS, Url
from ..network import build_connection_failure, get_remaining_seconds
from ..persistent_state import PersistentState
from ..tls_contexts import get_tls_context

BOOTSTRAP_URL = "https://data.iana.org/rdap/dns.json"
BOOTSTRAP_MAX_AGE = DAY
REGISTRATION_MAX_AGE = 3 * DAY
MAX_RESPONSE_BYTES = 2_000_000

_DOMAIN = re.compile(r"(?:[a-z\d_-]{1,63}\.){1,9}[a-z][a-z\d-]{1,62}")
_bootstrap_lock = threading.Lock()
_bootstrap_cache: dict[str, tuple[datetime, RdapBootstrap]] = {}


class _Registration(NamedTuple):
    domain: str
    expires: datetime
    suspensions: list[str]
    fetched_at: datetime


class _RdapUnavailableError(PulseError):
    """A server gave no usable response."""


def _parse_domain(value: str) -> str:
    with suppress(httpx.InvalidURL, UnicodeError):
        domain = httpx.URL(scheme="https", host=value.strip().removesuffix(".")).raw_host.decode()
        if _DOMAIN.fullmatch(domain):
            return domain
    raise ValueError(f'{value!r} is not a domain name; write it like "example.org"')


class DomainCheck(Check):
    every: Duration = 12 * HOUR
    timeout: Duration = timedelta(seconds=30)
    domain: Annotated[str, AfterValidator(_parse_domain)]
    """The registered domain, or a host name under it."""
    warn_within: Duration = 30 * DAY
    """Warn if the registration expires within this time."""
    error_within: Duration = 7 * DAY
    """Fail if the registration expires within this time."""
    server: Url | None = Field(None, repr=False)
    """The base URL of an RDAP server. Default: the one that IANA lists for the top-level domain."""
    proxy: Url | None = Field(None, repr=False)
    """The proxy URL. Proxy environment variables are ignored."""

    _validate_thresholds = require_threshold_order("warn_within", "error_within", descending=True)

    def run_probe(self, probe: ProbeContext) -> Reading:
        failures: list[CheckFailure] = []
        known_domain = PersistentState(probe, REGISTERED_DOMAINS, self.domain, self.timeout / 10)
        try:
            registration = self._fetch_registration(probe.now, known_domain.load_value())
        except _RdapUnavailableError as error:
            # Registries limit request rates and have maintenance windows, and an expiry rarely changes.
            registration = probe.saved_state.get("registration")
            if registration is None or probe.now - registration.fetched_at > REGISTRATION_MAX_AGE:
                text = f"{self.domain}: {error}"
                return CheckFailure(Status.UNKNOWN, text, "RDAP unavailable").to_reading(domain=self.domain)
            text = f"the expiry was read {format_duration(probe.now - registration.fetched_at)} ago: {error}"
            failures.append(CheckFailure(Status.WARN, text, "RDAP unavailable"))
        probe.saved_state["registration"] = registration
        if registration is None:
            text = f"{self.domain}: the registry has no such domain"
            return CheckFailure(Status.CRITICAL, text, "not registered").to_reading(domain=self.domain)

        known_domain.save_value(registration.domain)
        expiry = check_expiry(
            "registration", registration.expires, self.warn_within, self.error_within, probe
        )
        failures.insert(0, expiry)
        for status in registration.suspensions:
            failures.append(CheckFailure(Status.CRITICAL, f"the registration's status is {status}", status))
        metrics = {"days_left": round((registration.expires - probe.now) / DAY, 2)}
        data = {"domain": registration.domain, "expires": registration.expires} | metrics
        return build_reading(prefix_failures(registration.domain, failures), "", data, metrics)

    def _fetch_registration(self, now: datetime, known_domain: str | None) -> _Registration | None:
        """Return the registration of `domain` or of its nearest parent, or None if there is none.

        No parent of `known_domain` is tried: once `shop.uk.com` is deleted, `uk.com` is still registered.
        """
        deadline = time.monotonic() + self.timeout.total_seconds()
        server = self.server or self._load_bootstrap(now, deadline).find_server(self.domain)
        labels = self.domain.split(".")
        if server is None:
            raise PulseError(f"IANA lists no RDAP server for .{labels[-1]}; set `server` if it has one")
        domains = [".".join(labels[index:]) for index in range(len(labels) - 1)]
        if known_domain in domains:
            domains = domains[: domains.index(known_domain) + 1]
        for domain in domains:
            # Some registries reject the name of a subdomain as malformed.
            absent_statuses = (404,) if domain == domains[-1] else (400, 404, 422)
            url = f"{server.rstrip('/')}/domain/{domain}"
            if record := self._fetch_model(RdapDomain, url, deadline, absent_statuses):
                if expires := record.expires:
                    return _Registration(domain, expires, record.suspensions, now)
                raise PulseError(f"{self.domain}: the RDAP record of {domain} has no valid expiration date")
        return None

    def _load_bootstrap(self, now: datetime, deadline: float) -> RdapBootstrap:
        """Return the bootstrap file that all checks share. An outdated copy is used if IANA is down."""
        with _bootstrap_lock:
            fetched_at, bootstrap = _bootstrap_cache.get(BOOTSTRAP_URL, (now, None))
            if bootstrap is None or now - fetched_at > BOOTSTRAP_MAX_AGE:
                half_deadline = (time.monotonic() + deadline) / 2
                try:
                    bootstrap = self._fetch_model(RdapBootstrap, BOOTSTRAP_URL, half_deadline)
                except _RdapUnavailableError:
                    if bootstrap is None:
                        raise
                assert bootstrap is not None
                _bootstrap_cache[BOOTSTRAP_URL] = now, bootstrap
            return bootstrap

    def _fetch_model[M: BaseModel](
        self, model: type[M], url: str, deadline: float, absent_statuses: tuple[int, ...] = ()
    ) -> M | None:
        """Return the parsed response, or None if its status is in `absent_statuses`."""
        label = f"RDAP server {httpx.URL(url).netloc.decode()}"
        try:
            response = fetch_url(
                create_client(get_tls_context(), self.proxy),
                url,
                get_remaining_seconds(deadline),
                MAX_RESPONSE_BYTES,
                headers={"accept": "application/rdap+json, application/json"},
                follow_redirects=True,
            )
        except REQUEST_ERRORS as error:
            raise _RdapUnavailableError(build_connection_failure(label, error, self.timeout).text) from error
        if response.status in absent_statuses:
            return None
        if response.status != 200:
            raise _RdapUnavailableError(f"{label}: status {response.status}")
        try:
            return model.model_validate_json(response.text)
        except ValidationError:
            raise _RdapUnavailableError(f"{label}: the response is not RDAP JSON") from None


CHECK = DomainCheck
