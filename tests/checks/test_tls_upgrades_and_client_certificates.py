import ssl
import time
from dataclasses import replace

import pytest
import trustme
from cryptography.hazmat.primitives import serialization

from prefect_pulse.models.common.base import PulseError
from prefect_pulse.models.common.times import get_utc_now
from support.check_helpers import build_check, get_config_error, probe_fixture, serve_tcp  # noqa: F401

AUTHORITY = trustme.CA()
LDAP_REPLY = b"\x30\x0c\x02\x01\x01\x78\x07\x0a\x01%c\x04\x00\x04\x00"
# Pairs of a substring of the client's request, if there is one, and the server's reply.
DIALOGUES = {
    "smtp": [
        (None, b"220-mail\r\n220 ready\r\n"),
        (b"EHLO [127.0.0.1]\r\n", b"250-mail\r\n250 STARTTLS\r\n"),
        (b"STARTTLS\r\n", b"220 go\r\n"),
    ],
    "imap": [(None, b"* OK ready\r\n"), (b"a STARTTLS\r\n", b"* OK note\r\na OK go\r\n")],
    "pop3": [(None, b"+OK ready\r\n"), (b"STLS\r\n", b"+OK\r\n")],
    "ftp": [(None, b"220-Welcome\r\n to the server\r\n220 \r\n"), (b"AUTH TLS\r\n", b"234 go\r\n")],
    "postgres": [(b"\x04\xd2\x16\x2f", b"S")],
    "ldap": [(b"1.3.6.1.4.1.1466.20037", LDAP_REPLY % 0)],
    "xmpp": [
        (b"to='127.0.0.1'", b"<stream:stream><stream:features><starttls/></stream:features>"),
        (b"<starttls", b"<proceed xmlns='urn:ietf:params:xml:ns:xmpp-tls'/>"),
    ],
}
ERROR_REPLIES = {"smtp": b"454 no\r\n", "imap": b"a BAD no\r\n", "pop3": b"-ERR no\r\n", "ftp": b"502 no\r\n"}
ERROR_REPLIES |= {"postgres": b"N", "ldap": LDAP_REPLY % 2, "xmpp": b"<failure/>"}


@pytest.fixture
def server_context(probe):
    AUTHORITY.cert_pem.write_to_path(probe.home.path / "ca.pem")
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    AUTHORITY.issue_cert("127.0.0.1").configure_cert(context)
    return context


def probe_dialogue(probe, context, protocol, dialogue, **keys):
    def handle_connection(connection):
        for request, reply in dialogue:
            if request and request not in connection.recv(4096):
                return
            connection.sendall(reply[:3])  # a reply may arrive in several segments
            time.sleep(0.005)
            connection.sendall(reply[3:])
        context.wrap_socket(connection, server_side=True).close()

    with serve_tcp(handle_connection) as port:
        check = build_check("tls", host="127.0.0.1", port=port, starttls=protocol, ca_file="ca.pem", **keys)
        return check.run_probe(replace(probe, now=get_utc_now()))


@pytest.mark.parametrize("protocol", DIALOGUES)
def test_starttls_reads_certificate_or_reports_refusal(probe, server_context, protocol):
    dialogue = DIALOGUES[protocol]
    assert probe_dialogue(probe, server_context, protocol.upper(), dialogue).status == "ok"
    error_reply = [*dialogue[:-1], (dialogue[-1][0], ERROR_REPLIES[protocol])]
    reading = probe_dialogue(probe, server_context, protocol, error_reply)
    assert (reading.status, reading.cause) == ("error", "STARTTLS failed")


@pytest.mark.parametrize(
    ("greeting", "expected_cause"),
    [(b"SSH-2.0\r\n", "STARTTLS failed"), (b"220-more\r\n" * 5000, "STARTTLS failed"), (b"", "timeout")],
    ids=["other protocol", "endless", "silent"],
)
def test_starttls_with_wrong_greeting_fails(probe, server_context, greeting, expected_cause):
    reading = probe_dialogue(probe, server_context, "smtp", [(None, greeting)], timeout="500ms")
    assert reading.cause == expected_cause


def test_starttls_sets_default_port():
    hosts = ("127.0.0.1", "127.0.0.1:587", "[::1]")
    assert [build_check("tls", host=host, starttls="smtp").port for host in hosts] == [25, 587, 25]


def test_http_sends_client_certificate_and_reloads_renewed_one(probe, server_context):
    def handle_connection(connection):
        with server_context.wrap_socket(connection, server_side=True) as tls_socket:
            tls_socket.recv(4096)
            name = tls_socket.getpeercert()["subjectAltName"][0][1].encode()
            tls_socket.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(name), name))

    server_context.verify_mode = ssl.CERT_REQUIRED
    AUTHORITY.configure_trust(server_context)
    with serve_tcp(handle_connection) as port:
        keys = {"url": f"https://127.0.0.1:{port}", "ca_file": "ca.pem"}
        for name in ("first.test", "renewed.test"):
            AUTHORITY.issue_cert(name).private_key_and_cert_chain_pem.write_to_path(probe.home.path / "a.pem")
            assert (
                build_check("http", **keys, client_cert="a.pem", contains=name).run_probe(probe).cause == ""
            )
        assert build_check("http", **keys).run_probe(probe).status == "critical"


def test_encrypted_client_key_and_load_errors(probe, server_context):
    certificate, directory = AUTHORITY.issue_cert("client.test"), probe.home.path
    certificate.cert_chain_pems[0].write_to_path(directory / "client.pem")
    AUTHORITY.private_key_pem.write_to_path(directory / "other.key")
    key = serialization.load_pem_private_key(certificate.private_key_pem.bytes(), None)
    encryption = serialization.BestAvailableEncryption(b"key-password")
    pem = key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, encryption)
    (directory / "client.key").write_bytes(pem)
    server_context.verify_mode, server_context.maximum_version = ssl.CERT_REQUIRED, ssl.TLSVersion.TLSv1_2
    AUTHORITY.configure_trust(server_context)

    def probe_with_keys(**keys):
        return probe_dialogue(probe, server_context, None, [], **keys)

    assert probe_with_keys().status == "error"
    keys = {"client_cert": "client.pem", "client_key": "client.key"}
    assert probe_with_keys(**keys, client_key_password="key-password").status == "ok"
    errors = {
        "client.key": "client_key_password",
        "other.key": "another certificate",
        "a.key": "a.key: No such",
    }
    for key_file, expected_text in errors.items():
        with pytest.raises(PulseError, match=expected_text):
            probe_with_keys(client_cert="client.pem", client_key=key_file)
    assert "require client_cert" in get_config_error("tls", host="127.0.0.1", client_key="client.key")
