"""Faults that a real server does not produce on demand. tests/system has the tests against real ones."""

import socketserver
import threading
from contextlib import contextmanager

import dns.message
import dns.rcode
import dns.rrset
import icmplib
import pytest

from prefect_pulse.tasks.checks.types import dns as dns_check
from support.check_helpers import build_check, get_config_error, probe_fixture  # noqa: F401


@contextmanager
def serve_dns(*behaviors):
    """Yield a resolver that handles each query by the next behavior: a response code, bytes or None."""
    remaining = iter(behaviors)

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            packet, server_socket = self.request
            if isinstance(reply := next(remaining, None), str):
                response = dns.message.make_response(dns.message.from_wire(packet))
                response.set_rcode(dns.rcode.from_text(reply))
                response.answer.append(dns.rrset.from_text("nas.test.", 60, "IN", "A", "192.0.2.1"))
                response.answer.append(dns.rrset.from_text("nas.test.", 60, "IN", "TXT", '"v=spf1 " "-all"'))
                reply = response.to_wire()
            if reply:
                server_socket.sendto(reply, self.client_address)

    with socketserver.UDPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"127.0.0.1:{server.server_address[1]}"
        server.shutdown()


@pytest.mark.parametrize(
    ("behaviors", "keys", "expected_cause"),
    [
        ([None, "NOERROR"], {}, ""),
        ([None, "NOERROR"], {"max_latency": "100ms"}, "slow"),
        (["NOERROR"], {"record": "TXT", "values": ["v=spf1 -all", '"v=spf1 " "-all"']}, ""),
        (["SERVFAIL"], {}, "SERVFAIL"),
        ([b"garbage"], {}, "invalid response"),
        ([], {"timeout": "300ms"}, "timeout"),
    ],
)
def test_dns_resolver_faults(probe, monkeypatch, behaviors, keys, expected_cause):
    monkeypatch.setattr(dns_check, "RETRANSMIT_TIMEOUT_S", 0.2)
    with serve_dns(*behaviors) as resolver:
        reading = build_check("dns", name="nas.test", resolver=resolver, **keys).run_probe(probe)
    assert reading.cause == expected_cause


@pytest.mark.parametrize(
    ("check_type", "keys", "expected_text"),
    [
        ("dns", {"name": "https://nas.test"}, "not a DNS name"),
        ("dns", {"name": "a..test"}, "not a DNS name"),
        ("dns", {"name": " "}, "not a DNS name"),
        ("dns", {"name": "nas.test", "record": "AXFR"}, "not a record type"),
        ("dns", {"name": "nas.test", "rcode": "fine"}, "not a response code"),
        ("dns", {"name": "nas.test", "values": "::1"}, "not a valid A record"),
        ("dns", {"name": "nas.test", "resolver": "127.0.0.1:99999"}, "not an address"),
        ("dns", {"name": "nas.test", "exact": True}, "exact requires values"),
        ("icmp", {"host": "127.0.0.1:22"}, "without a port"),
        ("icmp", {"host": "127.0.0.1", "count": 100}, "timeout of at least 20s"),
        ("icmp", {"host": "127.0.0.1", "warn_loss": 90}, "must not be above max_loss"),
    ],
)
def test_invalid_settings_are_rejected(check_type, keys, expected_text):
    assert expected_text in get_config_error(check_type, **keys)


@pytest.mark.parametrize(
    ("round_trips", "keys", "expected"),
    [
        ([1] * 4, {}, ("ok", "")),
        ([1] * 3, {}, ("warn", "packet loss")),
        ([1], {}, ("critical", "packet loss")),
        ([], {"max_loss": 100}, ("critical", "no reply")),
        ([], {"unreachable": True}, ("ok", "")),
        ([80] * 5, {"max_latency": "50ms"}, ("critical", "slow")),
    ],
)
def test_icmp_loss_and_latency_limits(probe, monkeypatch, round_trips, keys, expected):
    monkeypatch.setattr(
        icmplib, "ping", lambda address, count, *_, **__: icmplib.Host(address, count, round_trips)
    )
    reading = build_check("icmp", host="127.0.0.1", **keys).run_probe(probe)
    assert (reading.status, reading.cause) == expected
    assert reading.metrics["loss_percent"] == 100 - 20 * len(round_trips)


@pytest.mark.parametrize(("unreachable", "expected_status"), [(False, "critical"), (True, "unknown")])
def test_icmp_without_route_is_not_healthy(probe, monkeypatch, unreachable, expected_status):
    monkeypatch.setattr(icmplib, "ping", lambda address, *_, **__: icmplib.Host(address, 0, []))
    reading = build_check("icmp", host="127.0.0.1", unreachable=unreachable).run_probe(probe)
    assert reading.status == expected_status and "no packet could be sent" in reading.message
