"""Tests against real dnsmasq, Dovecot and PostgreSQL servers, and real ICMP. They must run as root."""

import json
import os
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import pytest
import trustme

from prefect_pulse.models.common.times import get_utc_now
from support.check_helpers import build_check, probe_fixture  # noqa: F401
from support.polling import find_free_port, wait_until
from support.postgres_server import PostgresServer

NOBODY_UID = 65534
DNSMASQ_OPTIONS = [
    *("--keep-in-foreground", "--conf-file=/dev/null", "--pid-file=", "--no-resolv", "--no-hosts"),
    *("--bind-interfaces", "--listen-address=127.0.0.1", "--local=/test/", "--local-ttl=60"),
    *("--host-record=nas.test,192.0.2.1,2001:db8::1", "--host-record=nas.test,192.0.2.2"),
    *("--cname=www.test,nas.test", "--mx-host=shop.test,mail.shop.test,10"),
    *("--srv-host=_ldap._tcp.test,nas.test,389", "--txt-record=shop.test,v=spf1 ,-all"),
    *(f"--txt-record=large.test,{index}{'x' * 200}" for index in range(10)),
]
DOVECOT_CONFIG = """
base_dir = {directory}/run
state_dir = {directory}/state
log_path = {directory}/log
protocols = imap pop3 submission
listen = 127.0.0.1
ssl_cert = <{directory}/tls.pem
ssl_key = <{directory}/tls.pem
passdb {{
  driver = static
}}
"""
DOVECOT_SERVICE = """
service {name}-login {{
  chroot =
  inet_listener {name} {{
    port = {port}
  }}
  inet_listener {name}s {{
    port = 0
  }}
}}
"""
# Runs in its own network namespace, so that it changes no sysctl of the machine.
ICMP_SCRIPT = f"""
import fcntl, json, os, socket, struct
from pathlib import Path
from prefect_pulse.tasks.checks import get_check_class

SIOCSIFFLAGS, IFF_UP = 0x8914, 1
fcntl.ioctl(socket.socket(), SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
check = get_check_class("icmp")(host="127.0.0.1", count=2, timeout="1s")
sysctls, readings = Path("/proc/sys/net/ipv4"), [check.run_probe(None)]
for group_range in ("1 0", "0 2147483647"):
    (sysctls / "ping_group_range").write_text(group_range)
    os.seteuid({NOBODY_UID})
    readings.append(check.run_probe(None))
    os.seteuid(0)
(sysctls / "icmp_echo_ignore_all").write_text("1")
readings.append(check.run_probe(None))
print(json.dumps([reading.model_dump() for reading in readings]))
"""


@contextmanager
def run_server(command, port):
    def is_listening():
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True

    with subprocess.Popen(command) as process:
        try:
            wait_until(is_listening)
            yield
        finally:
            process.terminate()


@pytest.fixture(scope="module")
def resolver():
    port = find_free_port()
    with run_server(["/usr/sbin/dnsmasq", f"--port={port}", *DNSMASQ_OPTIONS], port):
        yield f"127.0.0.1:{port}"


@pytest.mark.parametrize(
    ("keys", "expected_cause"),
    [
        ({"name": "NAS.test.", "values": "192.0.2.2"}, ""),
        ({"name": "www.test", "values": ["192.0.2.2", "192.0.2.1"], "exact": True, "protocol": "TCP"}, ""),
        ({"name": "nas.test", "record": "aaaa", "values": "2001:DB8:0::1"}, ""),
        ({"name": "www.test", "record": "CNAME", "values": "NAS.test."}, ""),
        ({"name": "shop.test", "record": "MX", "values": "mail.shop.test.", "exact": True}, ""),
        ({"name": "shop.test", "record": "MX", "values": "10 mail.shop.test"}, ""),
        ({"name": "_ldap._tcp.test", "record": "SRV", "values": "0 0 389 nas.test"}, ""),
        ({"name": "shop.test", "record": "TXT", "values": "v=spf1 -all"}, ""),
        ({"name": "large.test", "record": "TXT", "min_records": 10}, ""),
        ({"name": "192.0.2.1", "record": "PTR", "values": "nas.test"}, ""),
        ({"name": "absent.test", "rcode": "nxdomain"}, ""),
        ({"name": "nas.test", "conditions": ["values[*] like '192.0.2.*'", "ttl == 60"]}, ""),
        ({"name": "nas.test", "conditions": "ttl > 60"}, "ttl is N"),
        ({"name": "nas.test", "values": "192.0.2.3"}, "wrong answer"),
        ({"name": "nas.test", "values": "192.0.2.1", "exact": True}, "wrong answer"),
        ({"name": "shop.test", "record": "MX", "values": "20 mail.shop.test"}, "wrong answer"),
        ({"name": "nas.test", "record": "MX"}, "no records"),
        ({"name": "absent.test"}, "NXDOMAIN"),
        ({"name": "other.example"}, "REFUSED"),
    ],
)
def test_dns_check(probe, resolver, keys, expected_cause):
    reading = build_check("dns", resolver=resolver, **keys).run_probe(probe)
    assert (reading.status, reading.cause) == ("critical" if expected_cause else "ok", expected_cause)
    assert reading.metrics["latency_ms"] >= 0


def test_dns_inspection_shows_alias(probe, resolver):
    report = build_check("dns", name="www.test", resolver=resolver).inspect_target(probe, "")
    assert "www.test. 60 IN CNAME nas.test." in report


def test_icmp_as_root_and_as_unprivileged_user():
    output = subprocess.check_output(["unshare", "--net", sys.executable, "-c", ICMP_SCRIPT])
    as_root, denied, unprivileged, unanswered = json.loads(output)
    assert as_root["status"] == unprivileged["status"] == "ok"
    assert unprivileged["metrics"]["loss_percent"] == 0 and "latency_ms" in unprivileged["metrics"]
    assert denied["status"] == "unknown" and "ping_group_range" in denied["message"]
    assert (unanswered["status"], unanswered["cause"]) == ("critical", "no reply")


def test_icmp_to_host_that_must_be_unreachable(probe):
    assert build_check("icmp", host="127.0.0.1", unreachable=True).run_probe(probe).cause == "reachable"


def write_certificate(probe, file):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(probe.home.path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(file)
    file.chmod(0o600)


def probe_starttls(probe, protocol, port, **keys):
    check = build_check("tls", host="127.0.0.1", port=port, starttls=protocol, **keys)
    return check.run_probe(replace(probe, now=get_utc_now()))


def test_starttls_with_dovecot(probe):
    ports = {name: find_free_port() for name in ("imap", "pop3", "submission")}
    with tempfile.TemporaryDirectory(prefix="dovecot-", ignore_cleanup_errors=True) as name:
        directory = Path(name)
        directory.chmod(0o755)
        write_certificate(probe, directory / "tls.pem")
        services = (DOVECOT_SERVICE.format(name=name, port=port) for name, port in ports.items())
        (directory / "dovecot.conf").write_text(
            DOVECOT_CONFIG.format(directory=directory) + "".join(services)
        )
        with run_server(["/usr/sbin/dovecot", "-F", "-c", directory / "dovecot.conf"], ports["imap"]):
            for protocol, port in zip(("imap", "pop3", "smtp"), ports.values(), strict=True):
                assert probe_starttls(probe, protocol, port, ca_file="ca.pem").cause == ""
            untrusted = probe_starttls(probe, "imap", ports["imap"])
            assert untrusted.cause.startswith("certificate refused") and untrusted.data["days_left"] > 0
            assert probe_starttls(probe, "smtp", ports["imap"]).cause == "STARTTLS failed"


def test_starttls_with_postgres(probe):
    with PostgresServer(durable=False) as server:
        assert probe_starttls(probe, "postgres", server.port).cause == "STARTTLS failed"
        file = server.directory / "tls.pem"
        write_certificate(probe, file)
        os.chown(file, server.directory.stat().st_uid, -1)
        for setting in (f"ssl_cert_file = '{file}'", f"ssl_key_file = '{file}'", "ssl = on"):
            server.execute_sql(f"ALTER SYSTEM SET {setting}")
        server.execute_sql("SELECT pg_reload_conf()")
        wait_until(lambda: probe_starttls(probe, "postgres", server.port, ca_file="ca.pem").status == "ok")
