import gzip
import socket
import ssl
import threading
import time
import tracemalloc
from base64 import b64encode
from compression import zstd
from dataclasses import replace

import brotli
import h2.config
import h2.connection
import h2.events
import pytest
import trustme
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization

from fakes.server import FakeServer, Response
from prefect_pulse.models.common.times import DAY, get_utc_now
from prefect_pulse.tasks.monitor.probe import probe_all
from support.check_helpers import build_check, get_config_error, probe_fixture, reserve_closed_port, serve_tcp  # noqa: F401


def probe_response(probe, response, **keys):
    with FakeServer(lambda _: response) as site:
        return build_check("http", url=site.url, **keys).run_probe(probe)


def test_http_reports_latency(probe):
    reading = probe_response(probe, Response("fine"))
    assert (reading.status, reading.data["status_code"]) == ("ok", 200)
    assert reading.metrics["latency_ms"] > 0


def test_http_status_mismatch_reports_expected_status_and_body(probe):
    reading = probe_response(probe, Response("upstream down, password=hunter2", 502))
    assert (reading.status, reading.cause) == ("critical", "status 502")
    assert reading.headline.endswith("status 502, expected 200-399")
    assert "upstream down" in reading.message and "hunter2" not in reading.message


@pytest.mark.parametrize("status", [401, "401", "4XX", [200, 401], "200, 400-403"])
def test_http_status_accepts_supported_formats(probe, status):
    assert probe_response(probe, Response("", 401), status=status).status == "ok"


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"contains": ["Grüße", "aus"], "lacks": "Fehler", "matches": "(?i)^grü"}, ""),
        ({"contains": "Welcome"}, "the body lacks 'Welcome'"),
        ({"lacks": "Köln"}, "the body contains 'Köln'"),
        ({"matches": "[0-9]"}, "the body does not match '[0-9]'"),
        ({"json": {"a": 1}}, "not JSON"),
    ],
)
def test_http_body_is_decoded_with_declared_charset(probe, keys, cause):
    headers = {"Content-Type": "text/html; charset=latin-1", "Content-Encoding": "gzip"}
    page = Response(gzip.compress("Grüße aus Köln".encode("latin-1")), headers=headers)
    assert probe_response(probe, page, **keys).cause == cause


@pytest.mark.parametrize(
    ("expected", "failure_text"),
    [
        ({"db.status": "down", "$.nodes[0].up": True, "nodes.0.id": 1, "a.b": 2}, ""),
        ({"db": {"status": "up"}}, 'db.status is "down", expected "up"'),
        ({"nodes[3].up": True}, "nodes[3].up is missing, expected true"),
        ({"nodes[0].id": True}, "nodes[0].id is 1, expected true"),
    ],
)
def test_http_json_assertions(probe, expected, failure_text):
    document = {"db": {"status": "down"}, "nodes": [{"up": True, "id": 1}], "a.b": 2}
    reading = probe_response(probe, Response(document), json=expected)
    assert reading.status == ("critical" if failure_text else "ok")
    assert reading.headline.endswith(failure_text)


def test_http_latency_warns_or_fails(probe):
    with FakeServer(lambda _: time.sleep(0.05) or Response()) as site:
        assert build_check("http", url=site.url, warn_latency="10ms").run_probe(probe).status == "warn"
        assert build_check("http", url=site.url, max_latency="10ms").run_probe(probe).cause == "slow"


def test_refused_or_dropped_connection_fails(probe):
    with reserve_closed_port() as port:
        assert (
            build_check("http", url=f"http://127.0.0.1:{port}").run_probe(probe).cause == "connection refused"
        )
        assert build_check("tcp", host=f"127.0.0.1:{port}").run_probe(probe).cause == "connection refused"
        assert build_check("tls", host=f"127.0.0.1:{port}").run_probe(probe).status == "error"
    assert probe_response(probe, None).status == "critical"


@pytest.mark.parametrize("prefix", [b"", b"HTTP/1.1 200 OK\r\nX: ", b"HTTP/1.1 200 OK\r\n\r\n"])
def test_http_times_out_and_disconnects_from_slow_sender(probe, prefix):
    disconnected = threading.Event()

    def send_slowly(connection):
        try:
            connection.sendall(prefix)
            while True:
                connection.sendall(b"H")
                time.sleep(0.05)
        finally:
            disconnected.set()

    with serve_tcp(send_slowly) as port:
        reading = build_check("http", url=f"http://127.0.0.1:{port}", timeout="500ms").run_probe(probe)
        assert (reading.status, reading.cause) == ("critical", "timeout")
        assert disconnected.wait(20)


def test_http_body_read_is_bounded(probe):
    def send_forever(connection):
        connection.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
        while True:
            connection.sendall(b"x" * 65536)

    with serve_tcp(send_forever) as port:
        assert build_check("http", url=f"http://127.0.0.1:{port}").run_probe(probe).status == "ok"
        reading = build_check("http", url=f"http://127.0.0.1:{port}", contains="y").run_probe(probe)
    assert (reading.status, reading.cause) == ("unknown", "the body exceeds 5.0 MB")


def test_http_keeps_no_cookies_and_ignores_proxy_variable(probe, monkeypatch):
    with FakeServer(lambda _: Response(headers={"Set-Cookie": "a=b"})) as site, FakeServer() as proxy:
        monkeypatch.setenv("HTTP_PROXY", proxy.url)
        for _ in range(2):
            build_check("http", url=site.url).run_probe(probe)
        assert [request.headers["Cookie"] for request in site.requests] == [None, None]
        assert not proxy.requests
        build_check("http", url=site.url, proxy=proxy.url).run_probe(probe)
        assert proxy.requests[0].path == f"{site.url}/"


def test_http_credentials_are_sent_but_masked(probe):
    with FakeServer(lambda request: Response(str(request.headers), 500)) as site:
        url = site.url.replace("//", "//me:open%40sesame@") + "/?k=in-the-query"
        keys = {"headers": {"X-Mine": "abracadabra", "Host": "app.lan"}, "method": "POST", "body": "{}"}
        check = build_check("http", url=url, **keys)
        output = check.run_probe(probe).model_dump_json() + repr(check)
    credentials, request = b64encode(b"me:open@sesame").decode(), site.requests[0]
    assert (request.method, request.body, request.headers.get_all("Host")) == ("POST", b"{}", ["app.lan"])
    assert (request.headers["Authorization"], request.headers["X-Mine"]) == (
        f"Basic {credentials}",
        "abracadabra",
    )
    assert not [
        secret for secret in ("sesame", "abracadabra", credentials, "in-the-query") if secret in output
    ]


def test_http_follows_redirects_without_leaking_headers(probe):
    def send_redirect(request):
        return Response("", 302, {"Location": "/next" if request.path == "/" else other.url})

    with FakeServer(lambda _: Response("", 503)) as other, FakeServer(send_redirect) as site:
        assert (
            build_check("http", url=site.url, headers={"X-Key": "k"}).run_probe(probe).cause == "status 503"
        )
        assert [request.headers["X-Key"] for request in site.requests + other.requests] == ["k", "k", None]
        assert build_check("http", url=site.url, status=302).run_probe(probe).status == "ok"
    assert "more than 10 redirects" in probe_response(probe, Response("", 302, {"Location": "/"})).message


@pytest.mark.parametrize(
    ("check_type", "keys", "problem"),
    [
        ("http", {"url": "localhost:8000"}, "url: a URL starts with http://"),
        ("http", {"url": "http://"}, "no valid host"),
        ("http", {"url": "http://a b/"}, "no valid host"),
        ("http", {"url": "http://a:99999/"}, "no valid host and port"),
        ("http", {"url": "http://a", "status": "fine"}, "is not an HTTP status"),
        ("http", {"url": "http://a", "headers": {"X": "a\r\nY: b"}}, "is not a valid header"),
        ("http", {"url": "http://a", "method": "HEAD", "contains": "x"}, "no body"),
        ("http", {"url": "http://a", "contain": "x"}, "did you mean 'contains'?"),
        ("tcp", {"host": "nas"}, "port: this key is required"),
        ("tcp", {"host": "nas:ssh"}, "is invalid"),
        ("tcp", {"host": "nas:22", "port": 23}, "but port is 23"),
        ("tls", {"host": "https://nas/"}, "is not a name or address"),
        ("tls", {"host": "nas", "warn_within": "1d"}, "which defaults to 7 d"),
    ],
)
def test_invalid_keys_are_rejected(check_type, keys, problem):
    assert problem in get_config_error(check_type, **keys)


def test_ipv6_host_accepts_optional_brackets():
    assert (
        build_check("tcp", host="[::1]:22").address
        == build_check("tcp", host="::1", port=22).address
        == "[::1]:22"
    )


def test_tcp_checks_response(probe):
    with serve_tcp(lambda connection: connection.sendall(connection.recv(99).upper())) as port:
        keys = {"host": "127.0.0.1", "port": port}
        assert build_check("tcp", **keys).run_probe(probe).status == "ok"
        assert build_check("tcp", **keys, send="ping", contains="PING").run_probe(probe).status == "ok"
        mismatch = build_check("tcp", **keys, send="ping", contains="PONG").run_probe(probe)
        assert mismatch.message.endswith("received 'PING', expected 'PONG'")
        assert (
            build_check("tcp", **keys, contains="SSH", timeout="500ms").run_probe(probe).cause == "no answer"
        )


def serve_tls(probe, days, name="127.0.0.1"):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.cert_pem.write_to_path(probe.home.path / "ca.pem")
    authority.issue_cert(name, not_after=get_utc_now() + days * DAY).configure_cert(context)

    return serve_context(context)


@pytest.mark.parametrize(("days", "status"), [(60, "ok"), (10, "warn"), (3, "error"), (-2, "critical")])
@pytest.mark.parametrize("trust", [{"ca_file": "ca.pem"}, {"verify": False}])
def test_tls_status_depends_on_days_to_expiry(probe, days, status, trust):
    with serve_tls(probe, days) as port:
        reading = build_check("tls", host="127.0.0.1", port=port, **trust).run_probe(
            replace(probe, now=get_utc_now())
        )
    assert (reading.status, round(reading.data["days_left"])) == (status, days)


def test_tls_rejects_unknown_ca_and_name_mismatch(probe):
    probe = replace(probe, now=get_utc_now())
    with serve_tls(probe, 60, "app.lan") as port:
        keys = {"host": "127.0.0.1", "port": port}
        assert "certificate refused: unable to get" in build_check("tls", **keys).run_probe(probe).message
        assert "mismatch" in build_check("tls", **keys, ca_file="ca.pem").run_probe(probe).message
        assert (
            build_check("tls", **keys, ca_file="ca.pem", server_name="app.lan").run_probe(probe).status
            == "ok"
        )


@pytest.mark.parametrize(
    "keys", ['type = "tls"\nhost = "127.0.0.1:{}"', 'type = "http"\nurl = "https://127.0.0.1:{}"']
)
def test_missing_ca_file_is_unknown(configure, keys):
    with reserve_closed_port() as port:
        runtime = configure(f'[checks.it]\nca_file = "absent.pem"\n{keys.format(port)}')
        [result] = probe_all(runtime, runtime.resolved.checks)
    assert result.reading.status == "unknown" and result.reading.message.startswith("failed to load ca_file")


def test_https_verifies_certificate_by_default(probe):
    with serve_tls(probe, 60) as port:
        url = f"https://127.0.0.1:{port}"
        assert build_check("http", url=url).run_probe(probe).cause.startswith("certificate refused")
        assert build_check("http", url=url, ca_file="ca.pem").run_probe(probe).status == "ok"
        assert build_check("http", url=url, verify=False).run_probe(probe).status == "ok"


def test_tls_fails_on_unresponsive_or_non_tls_port(probe):
    with serve_tcp(lambda _: time.sleep(5)) as port:
        assert (
            build_check("tls", host="127.0.0.1", port=port, timeout="300ms").run_probe(probe).cause
            == "timeout"
        )
    with serve_tcp(
        lambda connection: connection.recv(9999) and connection.sendall(b"SSH-2.0-OpenSSH\r\n")
    ) as port:
        assert build_check("tls", host="127.0.0.1", port=port).run_probe(probe).cause.startswith("TLS failed")


def test_secret_url_shows_only_host_and_probed_check_stays_equal(probe, configure, monkeypatch):
    with FakeServer() as site:
        monkeypatch.setenv("SITE", f"{site.url}/in-the-path?x=1")
        toml = '[checks.it]\ntype = "http"\nurl = { env = "SITE" }'
        check = configure(toml).resolved.checks["it"]
        assert check.run_probe(probe).message.startswith(f"127.0.0.1:{site.port}: status 200")
    assert check == configure(toml).resolved.checks["it"]


@pytest.mark.parametrize(("headers", "cookie"), [({}, "session=1"), ({"Cookie": "a=b"}, "session=1; a=b")])
def test_http_cookies_last_for_one_probe(probe, headers, cookie):
    def handle_request(request):
        if request.path == "/":
            return Response("", 302, {"Location": "/app", "Set-Cookie": "session=1"})
        return Response("", 200 if request.headers["Cookie"] == cookie else 403)

    with FakeServer(handle_request) as site:
        check = build_check("http", url=site.url, headers=headers)
        assert [check.run_probe(probe).status for _ in range(2)] == ["ok", "ok"]
    assert site.requests[2].headers["Cookie"] == headers.get("Cookie")


@pytest.mark.parametrize(
    ("body", "headers"),
    [
        ('<meta charset="windows-1251">Ошибка'.encode("cp1251"), {"Content-Type": "text/html"}),
        ("Ошибка".encode("utf-16"), {}),
        (brotli.compress("Ошибка".encode()), {"Content-Encoding": "br"}),
        (zstd.compress("Ошибка".encode()), {"Content-Encoding": "zstd"}),
        ("\"<meta charset='latin1'>Ошибка\"".encode(), {"Content-Type": "application/json"}),
        (("!" + "Ошибка" * 500_000).encode(), {}),  # truncated inside a character
    ],
    ids=["meta", "bom", "brotli", "zstd", "json", "truncated"],
)
def test_http_searches_decoded_body(probe, body, headers):
    assert probe_response(probe, Response(body, headers=headers), contains="Ошибка").status == "ok"
    assert probe_response(probe, Response(body, headers=headers), lacks="Ошибка").status == "critical"


@pytest.mark.parametrize(
    "keys", [{"contains": "end"}, {"lacks": "end"}, {"matches": "end"}, {"json": {"a": 1}}]
)
@pytest.mark.parametrize(
    ("response", "cause"),
    [
        (Response(" " * 5_000_000 + "end"), "exceeds 5.0 MB"),
        (Response(b"\x1f\x9d", headers={"Content-Encoding": "compress"}), "encoding 'compress'"),
        (Response("end".encode("cp500"), headers={"Content-Type": "text/plain; charset=ibm500"}), "'ibm500'"),
    ],
)
def test_http_search_of_unread_body_is_unknown(probe, response, cause, keys):
    reading = probe_response(probe, response, **keys)
    assert reading.status == "unknown" and reading.cause.endswith(cause)


def test_http_decompression_is_bounded(probe):
    response = Response(brotli.compress(bytes(100_000_000), quality=2), headers={"Content-Encoding": "br"})
    probe_response(probe, Response(gzip.compress(b""), headers={"Content-Encoding": "gzip"}))  # imports
    tracemalloc.start()
    try:
        assert probe_response(probe, response).status == "ok"
        assert tracemalloc.get_traced_memory()[1] < 20_000_000
    finally:
        tracemalloc.stop()


def test_http_does_not_wait_for_unsearched_event_stream(probe):
    def send_event(connection):
        connection.sendall(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\ndata: 1\n\n")
        while connection.recv(9999):
            pass

    with serve_tcp(send_event) as port:
        assert build_check("http", url=f"http://127.0.0.1:{port}").run_probe(probe).status == "ok"


def test_http_supports_http2_only_server(probe):
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    trustme.CA().issue_cert("127.0.0.1").configure_cert(context)
    context.set_alpn_protocols(["h2"])

    def handle_connection(connection):
        with context.wrap_socket(connection, server_side=True) as tls_socket:
            server = h2.connection.H2Connection(h2.config.H2Configuration(client_side=False))
            server.initiate_connection()
            while data := tls_socket.recv(9999):
                for event in server.receive_data(data):
                    if isinstance(event, h2.events.RequestReceived):
                        server.send_headers(event.stream_id, [(":status", "200")])
                        server.send_data(event.stream_id, b"fine", end_stream=True)
                tls_socket.sendall(server.data_to_send())

    with serve_tcp(handle_connection) as port:
        check = build_check("http", url=f"https://127.0.0.1:{port}", verify=False, contains="fine")
        assert check.run_probe(probe).status == "ok"


def serve_context(context):
    def handle_connection(connection):
        with context.wrap_socket(connection, server_side=True) as tls_socket:
            tls_socket.recv(9999)
            tls_socket.sendall(b"HTTP/1.1 204 No Content\r\n\r\n")

    return serve_tcp(handle_connection)


def test_rsa_key_exchange_is_supported(probe):
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    trustme.CA().issue_cert("127.0.0.1", key_type=trustme.KeyType.RSA).configure_cert(context)
    context.maximum_version = ssl.TLSVersion.TLSv1_2
    context.set_ciphers("AES128-GCM-SHA256")
    with serve_context(context) as port:
        assert (
            build_check("http", url=f"https://127.0.0.1:{port}", verify=False).run_probe(probe).status == "ok"
        )
        assert build_check("tls", host=f"127.0.0.1:{port}", verify=False).run_probe(probe).status == "ok"


def sign_authority(authority, issuer, days):
    """Return the PEM certificate of `authority`, signed by `issuer` and valid for `days`."""
    subject, parent = (x509.load_pem_x509_certificate(ca.cert_pem.bytes()) for ca in (authority, issuer))
    start, end = get_utc_now() - 99 * DAY, get_utc_now() + days * DAY
    builder = x509.CertificateBuilder(parent.subject, subject.subject, subject.public_key(), 1, start, end)
    builder = builder.add_extension(x509.BasicConstraints(ca=True, path_length=None), critical=True)
    key = serialization.load_pem_private_key(issuer.private_key_pem.bytes(), None)
    return builder.sign(key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)


@pytest.mark.parametrize(("days", "status"), [(200, "ok"), (3, "error"), (-1, "critical")])
def test_tls_uses_earliest_expiry_of_verified_chain(probe, days, status):
    root, intermediate = trustme.CA(), trustme.CA()
    root.cert_pem.write_to_path(probe.home.path / "ca.pem")
    leaf = intermediate.issue_cert("127.0.0.1", not_after=get_utc_now() + 80 * DAY)
    expired_cross_signature = sign_authority(root, trustme.CA(), -1)
    chain = [leaf.private_key_and_cert_chain_pem.bytes(), sign_authority(intermediate, root, days)]
    (probe.home.path / "chain.pem").write_bytes(b"".join([*chain, expired_cross_signature]))
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(probe.home.path / "chain.pem")
    with serve_context(context) as port:
        check = build_check("tls", host=f"127.0.0.1:{port}", ca_file="ca.pem")
        reading = check.run_probe(replace(probe, now=get_utc_now()))
    assert (reading.status, round(reading.data["days_left"])) == (status, min(days, 80))
    assert ("CA certificate" in reading.message) == (status != "ok")


def test_tcp_expected_closed_port(probe):
    with reserve_closed_port() as port:
        assert build_check("tcp", host=f"127.0.0.1:{port}", closed=True).run_probe(probe).status == "ok"
    with serve_tcp(lambda _: None) as port:
        assert build_check("tcp", host=f"127.0.0.1:{port}", closed=True).run_probe(probe).cause == "port open"
    assert "closed excludes" in get_config_error("tcp", host="127.0.0.1:1", closed=True, contains="SSH")


def test_tcp_latency_limit(probe, monkeypatch):
    connect = socket.create_connection
    monkeypatch.setattr(socket, "create_connection", lambda *args: time.sleep(0.03) or connect(*args))
    with serve_tcp(lambda _: None) as port:
        check = build_check("tcp", host=f"127.0.0.1:{port}", max_latency="10ms")
        assert check.run_probe(probe).cause == "slow"
