"""Each imported Gatus condition gives the result that Gatus's documentation defines."""

import socket
import ssl
import threading
import time
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import dns.message
import dns.rcode
import dns.rrset
import pytest
import trustme
from import_harness import import_export_fixture  # noqa: F401

from fakes.server import FakeServer, Response
from support.check_helpers import reserve_closed_port, serve_tcp


@pytest.fixture(scope="module")
def server():
    def handle_request(request):
        if request.path == "/redirect":
            return Response(status=302, headers={"Location": "/"})
        time.sleep(0.15 if request.path == "/slow" else 0)
        return fake.response

    with FakeServer(handle_request) as fake:
        fake.response = Response()
        yield fake


@pytest.fixture(scope="module")
def resolver():
    """Yield the address of a DNS server that answers queries for `example.test`."""
    records = {
        "A": ["192.0.2.1"],
        "CNAME": ["target.example.test."],
        "MX": ["10 mail.example.test."],
        "SRV": ["0 5 5060 sip.example.test."],
        "TXT": ['"other"', '"v=spf1 -all"'],
    }

    def answer_queries():
        with suppress(OSError):
            while True:
                packet, address = listener.recvfrom(4096)
                response = dns.message.make_response(dns.message.from_wire(packet))
                question = response.question[0]
                if str(question.name) != "example.test.":
                    response.set_rcode(dns.rcode.NXDOMAIN)
                elif values := records.get(question.rdtype.name):
                    response.answer.append(
                        dns.rrset.from_text(question.name, 60, "IN", question.rdtype, *values)
                    )
                listener.sendto(response.to_wire(), address)

    with socket.socket(type=socket.SOCK_DGRAM) as listener:
        listener.bind(("127.0.0.1", 0))
        threading.Thread(target=answer_queries, daemon=True).start()
        yield f"127.0.0.1:{listener.getsockname()[1]}"


@pytest.fixture
def import_endpoint(import_export):
    def import_endpoint(url, *conditions, **keys):
        endpoint = {"name": "it", "url": url, "conditions": list(conditions), **keys}
        config = import_export("gatus", {"endpoints": [endpoint]})
        assert "NOTE" not in config.result.toml.partition("\n\n")[2]
        return config

    return import_endpoint


def is_passing(config):
    statuses = [config.probe_check(name, datetime.now(UTC)).status for name in config.checks]
    assert statuses and "unknown" not in statuses
    return not any(status.is_failing for status in statuses)


@pytest.mark.parametrize(
    ("condition", "passing", "failing"),
    [
        ("[STATUS] == 200", [200], [201, 404]),
        ("[STATUS] < 300", [200, 299], [300, 301]),
        ("[STATUS] <= 299", [299], [300]),
        ("[STATUS] > 400", [401, 404], [400, 200]),
        ("[STATUS] >= 400", [400], [399]),
        ("[STATUS] != 500", [200, 501], [500]),
        ("[STATUS] == any(200, 429)", [200, 429], [201, 400]),
        ("[STATUS] != any(500, 503)", [502], [500, 503]),
        ("[STATUS] == pat(2*)", [200, 250], [400]),
        ("300 > [status]", [200], [300]),
        ("[CONNECTED] == true", [200, 404, 503], []),
    ],
)
def test_status_condition(condition, passing, failing, server, import_endpoint):
    config = import_endpoint(server.url, condition)
    for status in passing + failing:
        server.response = Response(status=status)
        assert is_passing(config) == (status in passing), status


@pytest.mark.parametrize(
    ("condition", "passing", "failing"),
    [
        ("[BODY] == 1", ["1", "1\n"], ["{}", "2"]),
        ("[BODY] == OK", ["OK", " OK\n"], ["NOT OK", '"OK"', ""]),
        ("[BODY] != down", ["up"], ["down"]),
        ('[BODY] == {"a": 1}', ['{"a": 1}'], ['{"a": 2}']),
        ("[BODY] == pat(*<h1>Hi</h1>*)", ["a\n<h1>Hi</h1>\nb"], ["<h1>Ho</h1>"]),
        ("[BODY] != pat(*error*)", ["fine"], ["an error"]),
        ("[BODY] == pat(v?.[0-9]*)", ["v1.2 beta"], ["xv1.2", "v1.x"]),
        ("[BODY] == any(up, ok)", ["ok"], ["okay"]),
        ("[BODY].user.name == john", [{"user": {"name": "john"}}], [{"user": {"name": "jo"}}, {}, "text"]),
        ("[BODY].data[0].id == 1", [{"data": [{"id": 1}]}, {"data": [{"id": "1"}]}], [{"data": []}]),
        ("[BODY][0].id == 1", [[{"id": 1.0}]], [[{"id": 2}]]),
        ('[BODY]["a.b"] == ok', [{"a.b": "ok"}], [{"a": {"b": "ok"}}]),
        ('[BODY].first name == it\'s "x" or y', [{"first name": 'it\'s "x" or y'}], [{"first name": "y"}]),
        ("[BODY].age == [BODY].id", [{"age": 1, "id": 1}], [{"age": 1, "id": 2}, {}]),
        ("[BODY].up == true", [{"up": True}, {"up": "true"}], [{"up": False}, {"up": 1}]),
        ("[BODY].version == 1.10", [{"version": "1.10"}], [{"version": "1.1"}]),
        ("[BODY].state != down", [{"state": "up"}, {}], [{"state": "down"}]),
        ("[BODY].depth < 10", [{"depth": 9}, {"depth": "9"}, {}], [{"depth": 10}]),
        ("[BODY].depth > 0", [{"depth": 1}], [{"depth": 0}, {}]),
        ("[BODY].age_ms < 1m", [{"age_ms": 59_999}], [{"age_ms": 60_000}]),
        ("[BODY].items == []", [{"items": []}], [{"items": [1]}]),
        ("len([BODY].data) < 5", [{"data": [{"id": 1}]}], [{"data": [1, 2, 3, 4, 5]}]),
        ("len([BODY].name) == 8", [{"name": "john.doe"}], [{"name": "bob"}]),
        ("len([BODY].user) == 7", [{"user": {"a": 1}}], [{"user": {}}]),
        ("len([BODY]) == 2", [[10, 20], "ab"], [[1], ""]),
        ("has([BODY].errors) == false", [{"name": "john.doe"}], [{"errors": []}]),
        ("has([BODY].users) == true", [{"users": []}], [{}, {"users": None}]),
        ("has([BODY]) == true", ["text"], [""]),
        ("[BODY].name == pat(john*)", [{"name": "john.doe"}], [{"name": "bob"}]),
        ("[BODY].name != pat(john*)", [{"name": "bob"}], [{"name": "john"}]),
        (r"[BODY].name == pat([^a]\*)", [{"name": "b*"}], [{"name": "a*"}, {"name": "bb"}]),
        ("[BODY].id == any(1, 2)", [{"id": 1}, {"id": 2}], [{"id": 3}]),
        ("[BODY].ip != any(127.0.0.1, ::1)", [{"ip": "::2"}], [{"ip": "::1"}]),
        ("[BODY].token == hunter2hunter2", [{"token": "hunter2hunter2"}], [{"token": "other"}]),
    ],
)
def test_body_condition(condition, passing, failing, server, import_endpoint):
    config = import_endpoint(server.url, condition)
    for bodies, expected in ((passing, True), (failing, False)):
        for body in bodies:
            server.response = Response(body, 500)  # without a [STATUS] condition, any status passes
            assert is_passing(config) == expected, body


def test_response_time_condition(server, import_endpoint):
    assert is_passing(import_endpoint(f"{server.url}/slow", "[RESPONSE_TIME] < 9s"))
    assert not is_passing(import_endpoint(f"{server.url}/slow", "[RESPONSE_TIME] < 100"))


def test_redirect_is_followed_unless_ignored(server, import_endpoint):
    server.response, url = Response(), f"{server.url}/redirect"
    assert is_passing(import_endpoint(url, "[STATUS] == 200"))
    assert not is_passing(import_endpoint(url, "[STATUS] == 302"))
    assert is_passing(import_endpoint(url, "[STATUS] == 302", client={"ignore-redirect": True}))
    assert not is_passing(import_endpoint(url, "[STATUS] == 200", client={"ignore-redirect": True}))


def test_graphql_request(server, import_endpoint):
    keys = {
        "method": "POST",
        "graphql": True,
        "body": '{ app(name: "[ENDPOINT_NAME]") }',
        "headers": {"X-Id": 7},
    }
    assert is_passing(import_endpoint(server.url, "[CONNECTED] == true", **keys))
    request = server.requests[-1]
    assert (request.method, request.json()) == ("POST", {"query": '{ app(name: "it") }'})
    assert (request.headers["Content-Type"], request.headers["X-Id"]) == ("application/json", "7")


def test_connected_condition(import_endpoint):
    with serve_tcp(lambda connection: None) as open_port, reserve_closed_port() as closed_port:
        for port, is_open in ((open_port, True), (closed_port, False)):
            assert is_passing(import_endpoint(f"tcp://127.0.0.1:{port}", "[CONNECTED] == true")) == is_open
            assert is_passing(import_endpoint(f"tcp://127.0.0.1:{port}", "[CONNECTED] == false")) != is_open
        assert not is_passing(import_endpoint(f"http://127.0.0.1:{closed_port}", "[CONNECTED] == true"))


def test_tcp_body_and_ssh_banner(import_endpoint):
    with serve_tcp(lambda connection: connection.sendall(connection.recv(100).upper())) as port:
        assert is_passing(import_endpoint(f"tcp://127.0.0.1:{port}", "[BODY] == pat(*PING*)", body="ping"))
        assert not is_passing(
            import_endpoint(f"tcp://127.0.0.1:{port}", "[BODY] == pat(*PONG*)", body="ping")
        )
    with serve_tcp(lambda connection: connection.sendall(b"SSH-2.0-OpenSSH\r\n")) as port:
        assert is_passing(import_endpoint(f"ssh://127.0.0.1:{port}", "[CONNECTED] == true", "[STATUS] == 0"))


@pytest.mark.parametrize("scheme", ["https", "tls"])
@pytest.mark.parametrize(("hour_count", "expected"), [(49, True), (24, False)])
def test_certificate_expiration_condition(scheme, hour_count, expected, import_endpoint):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    not_after = datetime.now(UTC) + timedelta(hours=hour_count)
    trustme.CA().issue_cert("127.0.0.1", not_after=not_after).configure_cert(context)
    with serve_tcp(lambda connection: context.wrap_socket(connection, server_side=True).close()) as port:
        url = f"{scheme}://127.0.0.1:{port}"
        config = import_endpoint(url, "[CERTIFICATE_EXPIRATION] > 48h", client={"insecure": True})
        assert is_passing(config) == expected


@pytest.mark.parametrize(("hour_count", "expected"), [(4000, True), (24, False)])
def test_domain_expiration_condition(hour_count, expected, server, import_endpoint):
    config = import_endpoint("https://example.test", "[DOMAIN_EXPIRATION] > 720h")
    config.resolved.config.checks["it"]["server"] = server.url  # instead of the registry
    expiry = datetime.now(UTC) + timedelta(hours=hour_count)
    server.response = Response({"events": [{"eventAction": "expiration", "eventDate": expiry.isoformat()}]})
    assert [check["type"] for check in config.checks.values()] == ["domain"]
    assert is_passing(config) == expected


@pytest.mark.parametrize(
    ("pattern", "expected"), [("192.0.2.1", True), ("pat(192.0.*)", True), ("0.0.0.0", False)]
)
def test_ip_condition(pattern, expected, resolver, import_endpoint):
    config = import_endpoint("https://example.test", f"[IP] == {pattern}")
    config.resolved.config.checks["it"]["resolver"] = resolver  # instead of the system's
    assert [check["type"] for check in config.checks.values()] == ["dns"]
    assert is_passing(config) == expected


@pytest.mark.parametrize(
    ("query", "condition", "expected"),
    [
        ("example.test A", "[DNS_RCODE] == NOERROR", True),
        ("example.test AAAA", "[DNS_RCODE] == NOERROR", True),
        ("missing.test A", "[DNS_RCODE] == NOERROR", False),
        ("missing.test A", "[DNS_RCODE] == NXDOMAIN", True),
        ("missing.test A", "[DNS_RCODE] != SERVFAIL", True),
        ("missing.test A", "[CONNECTED] == true", True),
        ("example.test A", "[BODY] == 192.0.2.1", True),
        ("example.test A", "[BODY] == 192.0.2.10", False),
        ("example.test A", "[BODY] != 192.0.2.1", False),
        ("example.test A", "[BODY] == any(192.0.2.9, 192.0.2.1)", True),
        ("example.test A", "[BODY] == pat(10.*)", False),
        ("example.test A", "[BODY] != pat(192.*)", False),
        ("missing.test A", "[BODY] != pat(192.*)", True),
        ("example.test CNAME", "[BODY] == target.example.test.", True),
        ("example.test MX", "[BODY] == mail.example.test.", True),
        ("example.test MX", "[BODY] == pat(mail.*.test.)", True),
        ("example.test SRV", "[BODY] == sip.example.test.:5060", True),
        ("example.test SRV", "[BODY] == sip.example.test.:5061", False),
        ("example.test TXT", "[BODY] == pat(*spf1*)", True),
        ("example.test TXT", "[BODY] != pat(*spf1*)", False),
    ],
)
def test_dns_condition(query, condition, expected, resolver, import_endpoint):
    section = dict(zip(("query-name", "query-type"), query.split(), strict=True))
    assert is_passing(import_endpoint(resolver, condition, dns=section)) == expected
