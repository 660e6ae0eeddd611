import ssl
from dataclasses import replace

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from prefect_pulse.models.common.times import DAY, get_utc_now
from support.check_helpers import build_check, probe_fixture, serve_tcp  # noqa: F401

PEM = serialization.Encoding.PEM
CA_KEY, SERVER_KEY = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))


def build_certificate(name, key, extension):
    """Return a certificate with only `extension`, lacking the key usage and identifiers of RFC 5280."""
    issuer, subject = (x509.Name.from_rfc4514_string(f"CN={common_name}") for common_name in ("home", name))
    builder = x509.CertificateBuilder(
        issuer, subject, key.public_key(), 1, get_utc_now() - DAY, get_utc_now() + 90 * DAY
    )
    return builder.add_extension(extension, True).sign(CA_KEY, hashes.SHA256()).public_bytes(PEM)


def test_tls_accepts_private_ca_without_extensions(probe):
    ca_file, server = probe.home.path / "ca.pem", probe.home.path / "server.pem"
    ca_file.write_bytes(build_certificate("home", CA_KEY, x509.BasicConstraints(True, None)))
    key = SERVER_KEY.private_bytes(PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    names = x509.SubjectAlternativeName([x509.DNSName("nas.lan")])
    server.write_bytes(key + build_certificate("nas", SERVER_KEY, names))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(server)
    with serve_tcp(lambda connection: context.wrap_socket(connection, server_side=True).close()) as port:
        check = build_check("tls", host="127.0.0.1", port=port, server_name="nas.lan", ca_file="ca.pem")
        reading = check.run_probe(replace(probe, now=get_utc_now()))
    assert reading.status == "ok", reading.message
