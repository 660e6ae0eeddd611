"""Checks a DNS record's values, response code and latency."""

import ipaddress
import re
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from itertools import chain
from typing import Annotated, Any, Literal, Self, cast

import dns.exception
import dns.message
import dns.name
import dns.rcode
import dns.rdata
import dns.rdatatype
import dns.reversename
from dns.rdtypes.txtbase import TXTBase
from pydantic import AfterValidator, BeforeValidator, Field, model_validator
lazy from dns.query import tcp, udp
lazy from dns.resolver import NoResolverConfiguration, Resolver

from ....models.checks.conditions import Conditions, Document
from ....models.checks.readings import Reading, Status
from ....models.common.base import PulseError, coerce_to_list, normalize_case
from ....models.relations import Resource
from ..assertions import LatencyCheck, check_conditions, prefix_failures
from ..base import InspectionTool, ProbeContext
from ..failures import MAX_LISTED_ITEMS, CheckFailure, build_reading, format_excerpt, format_list
from ..network import build_connection_failure, parse_address, resolve_host

DNS_PORT = 53
RETRANSMIT_TIMEOUT_S = 2.0
_NAME_VALUED_TYPES = ("CNAME", "DNAME", "MX", "NS", "PTR", "SOA", "SRV")
_TARGET_TYPES = ("MX", "SRV")


def _parse_record_type(value: str) -> str:
    with suppress(dns.exception.DNSException, ValueError):
        record_type = dns.rdatatype.from_text(value.strip())
        if record_type and not dns.rdatatype.is_metatype(record_type):
            return dns.rdatatype.to_text(record_type)
    raise ValueError(f'{value!r} is not a record type; write it like "A", "AAAA", "MX" or "TXT"')


def _parse_rcode(value: str) -> str:
    with suppress(dns.exception.DNSException, ValueError):
        return dns.rcode.to_text(dns.rcode.from_text(value.strip()))
    raise ValueError(f'{value!r} is not a response code; write it like "NOERROR" or "NXDOMAIN"')


def _validate_resolver(value: str) -> str:
    parse_address(value, DNS_PORT)
    return value.strip()


_Rcodes = Annotated[tuple[Annotated[str, AfterValidator(_parse_rcode)], ...], Field(min_length=1)]


class DnsCheck(LatencyCheck):
    inspection_tool = InspectionTool(
        "dns_response", "The complete response to a dns check's query: flags, TTLs, aliases and authority."
    )

    name: str
    """The name to query. For a PTR record it may be an IP address."""
    record: Annotated[str, AfterValidator(_parse_record_type)] = "A"
    """The record type, such as `AAAA`, `MX` or `TXT`."""
    resolver: Annotated[str, AfterValidator(_validate_resolver)] | None = None
    """The server to query, optionally with its port. Default: those in `/etc/resolv.conf`."""
    protocol: Annotated[Literal["udp", "tcp"], BeforeValidator(normalize_case)] = "udp"
    """The transport. A truncated UDP response is retried over TCP."""
    rcode: Annotated[_Rcodes, BeforeValidator(coerce_to_list)] = ("NOERROR",)
    """The accepted response codes."""
    values: Annotated[tuple[str, ...], BeforeValidator(coerce_to_list)] = ()
    """Values that the answer must contain."""
    exact: bool = False
    """Whether a value that is not in `values` fails the check."""
    min_records: Annotated[int, Field(ge=0)] = 1
    """The minimum number of records in a `NOERROR` response."""
    conditions: Conditions = ()
    """Conditions on `values`, `ttl` and `rcode`, such as `values[*] like "10.*"`."""

    @model_validator(mode="after")
    def _validate_query(self) -> Self:
        try:
            if not re.fullmatch(r"\s*[^\s/@]+\s*", self.name):
                raise dns.exception.SyntaxError("expected a name such as example.org")
            self._build_query()
        except (dns.exception.DNSException, UnicodeError) as error:
            raise ValueError(f"name: {self.name!r} is not a DNS name: {error}") from None
        if self.exact and not self.values:
            raise ValueError("exact requires values")
        _ = self._expected_values
        return self

    def list_resources(self) -> list[Resource]:
        return [Resource.from_address(*parse_address(self.resolver, DNS_PORT))] if self.resolver else []

    def run_probe(self, probe: ProbeContext) -> Reading:
        data: dict[str, Any] = {"name": self.name, "record": self.record}
        try:
            response, latency_ms = self._send_query()
        except (OSError, EOFError, dns.exception.DNSException) as error:
            return self._build_query_failure(error).to_reading(**data)
        rrsets = [rrset for rrset in response.answer if dns.rdatatype.to_text(rrset.rdtype) == self.record]
        records = chain.from_iterable(cast(list[Iterable[dns.rdata.Rdata]], rrsets))
        values = sorted(set(map(self._format_record, records)))
        rcode = dns.rcode.to_text(response.rcode())
        ttl = min((rrset.ttl for rrset in rrsets), default=None)
        failures = [*self._check_answer(rcode, values, ttl), *self.check_latency(latency_ms)]

        metrics = {"latency_ms": latency_ms, "record_count": len(values)}
        excerpts = [format_excerpt(value) for value in values[:MAX_LISTED_ITEMS]]
        data |= {"rcode": rcode, "values": excerpts} | metrics
        ok_message = f"{self._label}: {_format_values(values) if values else rcode} in {latency_ms:.0f} ms"
        return build_reading(prefix_failures(self._label, failures), ok_message, data, metrics)

    def inspect_target(self, probe: ProbeContext, part: str) -> str:
        try:
            return self._send_query()[0].to_text()
        except (OSError, EOFError, dns.exception.DNSException) as error:
            return self._build_query_failure(error).text

    @property
    def _label(self) -> str:
        return f"{self.name} {self.record}" + (f" at {self.resolver}" if self.resolver else "")

    @cached_property
    def _expected_values(self) -> list[str]:
        return [self._normalize_value(value) for value in self.values]

    def _normalize_value(self, value: str) -> str:
        """Return a configured `value` in the form of `_format_record`."""
        if self.record in ("TXT", "SPF") and not re.fullmatch(r'".*"', value):  # dig prints the quotes
            return value
        try:
            if self.record in _TARGET_TYPES and len(value.split()) == 1:
                return dns.name.from_text(value.strip()).to_text(omit_final_dot=True).lower()
            record = dns.rdata.from_text("IN", self.record, value, origin=dns.name.root, relativize=False)
        except dns.exception.DNSException:
            raise ValueError(f"values: {value!r} is not a valid {self.record} record") from None
        return self._format_record(record)

    def _format_record(self, record: dns.rdata.Rdata) -> str:
        if isinstance(record, TXTBase):
            return b"".join(record.strings).decode(errors="replace")
        text = record.to_text()
        if self.record in _NAME_VALUED_TYPES:
            return " ".join(word.removesuffix(".") or word for word in text.lower().split())
        return text

    def _build_query(self) -> dns.message.Message:
        name = self.name.strip()
        if self.record == "PTR":
            with suppress(ValueError):
                name = dns.reversename.from_address(str(ipaddress.ip_address(name)))
        return dns.message.make_query(name, self.record, use_edns=0, payload=1232)

    def _list_servers(self, deadline: float) -> list[tuple[str, int]]:
        if self.resolver:
            host, port = parse_address(self.resolver, DNS_PORT)
            return [(address, port) for address in resolve_host(host, deadline)]
        try:
            return [(str(server), DNS_PORT) for server in Resolver().nameservers]
        except NoResolverConfiguration, ValueError:
            raise PulseError("/etc/resolv.conf names no usable server; set `resolver`") from None

    def _send_query(self) -> tuple[dns.message.Message, float]:
        """Return the first response and its latency in ms. Servers are tried in turn until the timeout."""
        deadline = time.monotonic() + self.timeout.total_seconds()
        servers, query = self._list_servers(deadline), self._build_query()
        start_time, attempt_count = time.monotonic(), 0
        while (remaining_s := deadline - time.monotonic()) > 0:
            server = servers.pop(0)
            # The timeout doubles, so that a slow resolver's response is still received.
            timeout_s = min(RETRANSMIT_TIMEOUT_S * 2 ** (attempt_count // (len(servers) + 1)), remaining_s)
            attempt_count += 1
            try:
                response = self._query_server(query, *server, timeout_s)
            except dns.exception.Timeout:
                servers.append(server)
            except OSError:
                if not servers:
                    raise
            else:
                return response, round((time.monotonic() - start_time) * 1000, 1)
        raise TimeoutError

    def _query_server(
        self, query: dns.message.Message, address: str, port: int, timeout_s: float
    ) -> dns.message.Message:
        if self.protocol == "udp":
            with suppress(dns.message.Truncated):
                return udp(query, address, timeout_s, port, ignore_unexpected=True, raise_on_truncation=True)
        return tcp(query, address, timeout_s, port)

    def _build_query_failure(self, error: Exception) -> CheckFailure:
        if isinstance(error, OSError):
            return build_connection_failure(self._label, error, self.timeout)
        text = f"{self._label}: invalid response: {format_excerpt(str(error))}"
        return CheckFailure(Status.CRITICAL, text, "invalid response")

    def _check_answer(self, rcode: str, values: list[str], ttl: int | None) -> Iterator[CheckFailure]:
        if rcode not in self.rcode:
            yield CheckFailure(Status.CRITICAL, f"{rcode}, expected {' or '.join(self.rcode)}", rcode)
            return
        if rcode == "NOERROR" and len(values) < self.min_records:
            text = f"the record count is {len(values)}, expected at least {self.min_records}"
            yield CheckFailure(Status.CRITICAL, text, "too few records" if values else "no records")
            return
        expected = set(self._expected_values)
        spellings = [
            {value, value.split()[-1]} if self.record in _TARGET_TYPES else {value} for value in values
        ]
        has_extra_value = any(expected.isdisjoint(spelling) for spelling in spellings)
        if expected.difference(*spellings) or (self.exact and has_extra_value):
            expectation = ("exactly " if self.exact else "") + _format_values(self._expected_values)
            text = f"the answer is {_format_values(values) or 'empty'}, expected {expectation}"
            yield CheckFailure(Status.CRITICAL, text, "wrong answer")
        document = Document({"values": values, "ttl": ttl, "rcode": rcode})
        yield from check_conditions(self.conditions, document).failures


def _format_values(values: list[str]) -> str:
    return format_excerpt(format_list(values), 300)


CHECK = DnsCheck
