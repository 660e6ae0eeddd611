"""Converts one Gatus endpoint to checks."""

import json
import re
from collections.abc import Iterator, Mapping

from ..common.addresses import format_address, is_ip_address
from .check_settings import (
    HTTP_STATUSES,
    build_expiry_settings,
    build_status_settings,
    format_statuses,
    split_address,
)
from .gatus_conditions import DNS_RCODES, Expectations
from .gatus_records import GatusEndpoint
from .gatus_syntax import GatusCondition, parse_condition
from .plan import Settings, SourceItem, format_seconds
from .secret_values import (
    VARIABLE_REFERENCE,
    Secret,
    UnsupportedError,
    expand_variables,
    has_variables,
    protect_headers,
    protect_url,
    redact_text,
)

_PROTOCOLS = {
    "http": "http",
    "https": "http",
    "tcp": "tcp",
    "icmp": "icmp",
    "ssh": "ssh",
    "tls": "tls",
    "starttls": "tls",
}
_REQUIRED_CLIENT_KEYS = ("oauth2", "identity-aware-proxy", "tunnel")
"""Without these, a request cannot succeed."""
_RUNTIME_PLACEHOLDER = re.compile(r"\[(?:CONTEXT|RANDOM_STRING_\d+|LOCAL_ADDRESS)\]")
_PATH_AND_QUERY = re.compile(r"(?<=[^:/])[/?].*")
_EXPIRY_PLACEHOLDERS = ("CERTIFICATE_EXPIRATION", "DOMAIN_EXPIRATION")


class EndpointConverter:
    def __init__(self, item: SourceItem, endpoint: GatusEndpoint, environment: Mapping[str, str]) -> None:
        self._item, self._endpoint, self._environment = item, endpoint, environment
        self._url = endpoint.url.strip()
        self._every = format_seconds(endpoint.interval or 60)
        self._scheme = "dns" if endpoint.dns else self._get_scheme()
        if not endpoint.dns and self._scheme not in _PROTOCOLS:
            raise UnsupportedError(f"Pulse has no check for {self._scheme}:// URLs")
        record_type = endpoint.dns.query_type.upper() if endpoint.dns else ""
        self._has_omitted_condition = False
        self._expectations = Expectations(_PROTOCOLS.get(self._scheme, "dns"), record_type)

    def build_checks(self) -> Iterator[tuple[str, Settings]]:
        """Yield the name suffix and the settings of each check."""
        address_checks: list[Settings] = []
        needs_request = self._expectations.protocol == "tls"
        for text in self._endpoint.conditions:
            try:
                condition = parse_condition(expand_variables(text, self._environment))
                if condition.subject.name == "IP":
                    address_checks += self._build_address_checks(condition)
                    continue
                needs_request |= condition.subject.name not in _EXPIRY_PLACEHOLDERS
                if condition.subject.name in _EXPIRY_PLACEHOLDERS:
                    self._validate_expiry_target(condition.subject.name)
                self._expectations.add_condition(condition, has_variables(text) or redact_text(text) != text)
            except UnsupportedError as error:
                self._has_omitted_condition = True
                self._item.notes.append(f"the condition `{redact_text(text)}` is omitted: {error}")

        limits_s = self._expectations.expiry_limits_s
        if needs_request or not (limits_s or address_checks):
            yield "", self._build_request_check()
        if "CERTIFICATE_EXPIRATION" in limits_s and self._expectations.protocol == "http":
            host, port = self._split_address()
            yield "certificate", self._build_tls_check(format_address(host, port))
        if "DOMAIN_EXPIRATION" in limits_s:
            expiry = build_expiry_settings(limits_s["DOMAIN_EXPIRATION"])
            yield (
                "domain",
                {"type": "domain", "domain": self._protect_host(self._split_address()[0]), **expiry},
            )
        yield from (("address", settings) for settings in address_checks)

    def find_blocking_setting(self) -> str | None:
        """Return a setting without which the request would not test what it does in Gatus."""
        endpoint = self._endpoint
        request = " ".join([self._url, endpoint.body, *filter(None, endpoint.headers.values())])
        if placeholder := _RUNTIME_PLACEHOLDER.search(request):
            return placeholder[0]
        if any(endpoint.ssh.values()):
            return "an SSH login"
        keys = endpoint.client.list_extra_keys()
        return next((f"client.{key}" for key in _REQUIRED_CLIENT_KEYS if key in keys), None)

    def _get_scheme(self) -> str:
        url = self._url
        if reference := VARIABLE_REFERENCE.match(url):
            if reference[1] not in self._environment:
                self._item.notes.append(f"${reference[1]} is not set, so the URL is assumed to be HTTP")
                return "https"
            url = self._environment[reference[1]] + url[reference.end() :]
        if not (match := re.match(r"([a-z]{1,10})://", url)):
            raise UnsupportedError("the URL has no scheme, and there is no dns section")
        return match[1]

    def _split_address(self) -> tuple[str, int | None]:
        """Return the host and port. Only the variables before the path are required."""
        url = self._url if "://" in self._url or not self._endpoint.dns else f"//{self._url}"
        url = expand_variables(_PATH_AND_QUERY.sub("", url), self._environment)
        return split_address(url)

    def _protect_host(self, host: str) -> str | Secret:
        authority = _PATH_AND_QUERY.sub("", self._url).rpartition("@")[2]
        return Secret(host) if has_variables(authority) else host

    def _get_address(self) -> str | Secret:
        """Return the URL without its scheme. Its variables stay references, if the scheme is literal."""
        if "://" in self._url:
            address = self._url.partition("://")[2]
            return Secret(address) if has_variables(address) or "@" in address else address
        return Secret(expand_variables(self._url, self._environment).partition("://")[2])

    def _validate_expiry_target(self, placeholder: str) -> None:
        if placeholder == "CERTIFICATE_EXPIRATION" and self._expectations.protocol == "http":
            if self._scheme != "https" or self._endpoint.client.proxy_url:
                raise UnsupportedError("a tls check needs an https:// URL and no proxy")
        elif placeholder == "CERTIFICATE_EXPIRATION":
            return
        self._split_address()

    def _build_request_check(self) -> Settings:
        endpoint, expected = self._endpoint, self._expectations
        if not expected.is_connected and expected.protocol not in ("tcp", "icmp"):
            raise UnsupportedError("only tcp and icmp checks can expect a connection to fail")
        latency = expected.build_latency_settings()
        match expected.protocol:
            case "http":
                settings = self._build_http_check() | latency
            case "dns":
                settings = self._build_dns_check() | latency
            case "tls":
                settings = self._build_tls_check(self._get_address())
                self._item.note_unconverted(["body"] if endpoint.body else [])
            case "icmp":
                settings = {"type": "icmp", "host": self._get_address(), "count": 1}
                settings |= latency if expected.is_connected else {"unreachable": True}
            case "tcp" if not expected.is_connected:
                settings = {"type": "tcp", "host": self._get_address(), "closed": True}
            case "tcp":
                contains = expected.body_settings.get("contains", [None])[0]
                settings = {
                    "type": "tcp",
                    "host": self._get_address(),
                    "send": self._get_body(),
                    "contains": contains,
                }
                settings |= latency
            case _:
                host, port = self._split_address()
                address = self._protect_host(format_address(host, port or 22))
                settings = {"type": "tcp", "host": address, "contains": "SSH-", **latency}
        timeout = endpoint.client.timeout and format_seconds(endpoint.client.timeout)
        return settings | {"every": self._every, "timeout": timeout or None}

    def _get_body(self) -> Secret | None:
        endpoint, body = self._endpoint, self._endpoint.body
        for name, value in (("NAME", endpoint.name), ("GROUP", endpoint.group), ("URL", endpoint.url)):
            body = body.replace(f"[ENDPOINT_{name}]", value)
        body = json.dumps({"query": body}, ensure_ascii=False) if endpoint.graphql else body
        return Secret(body) if body else None

    def _build_http_check(self) -> Settings:
        endpoint, client = self._endpoint, self._endpoint.client
        headers = {name: value or "" for name, value in endpoint.headers.items()}
        if endpoint.graphql and "content-type" not in map(str.lower, headers):
            headers["Content-Type"] = "application/json"
        statuses = self._expectations.statuses
        if self._has_omitted_condition and statuses == HTTP_STATUSES:
            statuses = range(200, 400)  # the omitted condition may be the only one that rejects an error page
            self._item.notes.append("it expects a status of 200 to 399 instead")
        return {
            "type": "http",
            "url": protect_url(self._url),
            "method": None if endpoint.method.upper() in ("", "GET") else endpoint.method.upper(),
            "headers": protect_headers(headers),
            "body": self._get_body(),
            **build_status_settings(format_statuses(statuses), not client.ignore_redirect),
            **self._expectations.body_settings,
            "proxy": client.proxy_url and protect_url(client.proxy_url),
            **self._build_tls_settings(),
        }

    def _build_tls_settings(self) -> Settings:
        client = self._endpoint.client
        return {
            "verify": False if client.insecure else None,
            "client_cert": client.tls.certificate_file,
            "client_key": client.tls.private_key_file,
        }

    def _build_tls_check(self, address: str | Secret) -> Settings:
        return {
            "type": "tls",
            "host": self._protect_host(address) if isinstance(address, str) else address,
            "starttls": "smtp" if self._scheme == "starttls" else None,
            **build_expiry_settings(self._expectations.expiry_limits_s.get("CERTIFICATE_EXPIRATION", 0)),
            **self._build_tls_settings(),
        }

    def _build_dns_check(self) -> Settings:
        expected, query = self._expectations, self._endpoint.dns
        rcodes = expected.rcodes
        if not query or not rcodes:
            raise UnsupportedError("it accepts no known DNS response code")
        has_values = "values" in expected.body_settings
        is_default = rcodes == ("NOERROR",) or (has_values and rcodes == DNS_RCODES)
        return {
            "type": "dns",
            "name": query.query_name.removesuffix(".") or ".",
            "record": expected.record_type,
            "resolver": protect_url(self._url),
            "rcode": None if is_default else list(rcodes),
            "min_records": None if has_values else 0,
            **expected.body_settings,
        }

    def _build_address_checks(self, condition: GatusCondition) -> list[Settings]:
        """Test `[IP]` with a query to the system's resolver."""
        host = self._split_address()[0]
        if is_ip_address(host):
            if not condition.accepts_value(host):
                raise UnsupportedError("it is always false")
            return []
        expectations = Expectations("dns", "AAAA" if ":" in condition.expected else "A")
        expectations.add_condition(condition)
        settings = {"type": "dns", "name": self._protect_host(host), "record": expectations.record_type}
        return [settings | expectations.body_settings | {"every": self._every}]
