"""Tests against a real Dovecot server, which must be installed. They must run as root."""

import imaplib
import socket
import ssl
import subprocess
import tempfile
from contextlib import suppress
from datetime import UTC, datetime
from email.message import EmailMessage
from itertools import count
from pathlib import Path

import pytest
import trustme

from prefect_pulse.blocks.collectors import imap
from prefect_pulse.blocks.collectors.errors import (
    CollectorError,
    CollectorTimeoutError,
    SignInExpiredError,
    TransientError,
)
from support.collector_helpers import list_titles, run_collector
from support.polling import find_free_port, wait_until

PASSWORD = 'co"rrect\\horse'
MORNING = datetime(2027, 1, 4, 6, tzinfo=UTC)
CONFIG = """
base_dir = {directory}/run
state_dir = {directory}/state
log_path = {directory}/log
protocols = imap
listen = 127.0.0.1
ssl = required
ssl_cert = <{directory}/tls.pem
ssl_key = <{directory}/tls.pem
auth_failure_delay = 0
mail_location = maildir:~/mail
mail_fsync = never
passdb {{
  driver = passwd-file
  args = {directory}/users
}}
userdb {{
  driver = static
  args = uid=nobody gid=nogroup home={directory}/homes/%u
}}
service anvil {{
  unix_listener anvil-auth-penalty {{
    mode = 0
  }}
}}
service imap-login {{
  chroot =
  inet_listener imap {{
    port = {starttls}
  }}
  inet_listener imaps {{
    port = {tls}
  }}
}}
"""
_accounts = count()


@pytest.fixture(scope="module")
def dovecot():
    # Not under pytest's temporary directory, which Dovecot's unprivileged users cannot access.
    with tempfile.TemporaryDirectory(prefix="dovecot-", ignore_cleanup_errors=True) as name:
        directory, ca = Path(name), trustme.CA()
        server = {"directory": directory, "tls": find_free_port(), "starttls": find_free_port()}
        directory.chmod(0o755)
        (directory / "homes").mkdir()
        (directory / "homes").chmod(0o777)
        ca.cert_pem.write_to_path(directory / "ca.pem")
        ca.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(directory / "tls.pem")
        users = [f"user{number}:{{PLAIN}}{PASSWORD}::::::" for number in range(100)]
        (directory / "users").write_text("\n".join([*users, "jo:{PLAIN}pässwörd::::::", ""]))
        (directory / "users").chmod(0o644)
        (directory / "dovecot.conf").write_text(CONFIG.format(**server))

        def is_listening():
            with suppress(OSError), socket.create_connection(("127.0.0.1", server["starttls"])):
                return True

        with subprocess.Popen(["/usr/sbin/dovecot", "-F", "-c", directory / "dovecot.conf"]) as process:
            try:
                wait_until(is_listening)
                yield server
            finally:
                process.terminate()


class ImapAccount:
    def __init__(self, dovecot, home):
        self.home, ca_file = home, str(dovecot["directory"] / "ca.pem")
        self.settings = {
            "host": "127.0.0.1",
            "port": dovecot["tls"],
            "ca_file": ca_file,
            "username": f"user{next(_accounts)}",
            "password": PASSWORD,
        }
        ssl_context = ssl.create_default_context(cafile=ca_file)
        self.client = imaplib.IMAP4_SSL("127.0.0.1", dovecot["tls"], ssl_context=ssl_context)
        self.client.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.client.login(self.settings["username"], PASSWORD)

    def deliver_mail(self, subject, *headers, body="Hello", flags=None, received_at=MORNING, folder="INBOX"):
        self.append_message(
            "\r\n".join([f"Subject: {subject}", *headers, "", body]).encode(), flags, received_at, folder
        )

    def append_message(self, message, flags=None, received_at=MORNING, folder="INBOX"):
        assert self.client.append(folder, flags, received_at, message)[0] == "OK"

    def collect_items(self, **settings):
        return run_collector(self.home, "imap", **self.settings | settings)


@pytest.fixture
def account(dovecot, home):
    account = ImapAccount(dovecot, home)
    yield account
    account.client.logout()


def test_imap_lists_recent_unread_and_flagged_mail_newest_first(account):
    account.deliver_mail("Too old", received_at=datetime(2026, 12, 31, 22, 59, tzinfo=UTC))
    account.deliver_mail("Just in", received_at=datetime(2026, 12, 31, 23, 1, tzinfo=UTC))
    account.deliver_mail("Read", flags=r"\Seen")
    account.deliver_mail("Deleted", flags=r"\Deleted")
    account.deliver_mail("Flagged", flags=r"\Seen \Flagged")
    account.deliver_mail("News", "List-Id: <news.example.com>")
    assert [
        (item.title, item.priority, item.bulk, item.detail) for item in account.collect_items().items
    ] == [
        ("News", "normal", True, ""),
        ("Flagged", "high", False, ""),
        ("Just in", "normal", False, ""),
    ]
    assert list_titles(account.collect_items(unread_only=False, mail_days=0)) == ["News", "Flagged", "Read"]


def test_imap_preview_changes_no_flags(account):
    account.deliver_mail("Hello")
    assert account.collect_items(preview=True).items[0].detail == "Hello"
    account.client.select("INBOX", readonly=True)
    assert account.client.fetch("1", "(FLAGS)")[1] == [rb"1 (FLAGS (\Recent))"]


def test_imap_decodes_headers_and_tolerates_malformed_ones(account):
    account.deliver_mail(
        "=?UTF-8?B?R3LDvMOfZQ==?=\r\n =?iso-8859-1?Q?_aus_K=F6ln?=", "From: =?utf-8?Q?Jos=C3=A9?= <j@x.y>"
    )
    account.deliver_mail("Grüße", 'From: "Doe, Jo" <jo@x.y>')
    account.deliver_mail("=?nonsense?Q?Hi?=", "From: <@", "Date: never", "Message-ID: <")
    account.append_message(b"\r\nNo headers at all")
    assert [(item.title, item.who, item.start) for item in account.collect_items().items] == [
        ("(no subject)", "", MORNING),
        ("Hi", "<@", MORNING),
        ("Grüße", "Doe, Jo <jo@x.y>", MORNING),
        ("Grüße aus Köln", "José <j@x.y>", MORNING),
    ]


def test_imap_preview_is_start_of_visible_text(account):
    large, page = EmailMessage(), EmailMessage()
    large.set_content("> Quoted\nGrüße " + "word " * 20_000, cte="base64")
    large.add_attachment(bytes(1_000_000), "application", "pdf", filename="a.pdf")
    page.set_content("<style>p {}</style><p>Tom &amp; <b>Jo</b></p><p>password: hunter22</p>", subtype="html")
    account.append_message(bytes(large))
    account.append_message(bytes(page))
    account.deliver_mail("Odd", "Content-Type: text/plain; charset=nonsense")
    undecodable, html, text = (item.detail for item in account.collect_items(preview=True).items)
    assert (undecodable, html) == ("", "Tom & Jo password: ***")
    assert text.startswith("Grüße word word") and len(text) == 500


def test_imap_reads_batches_up_to_max_items(account, monkeypatch):
    monkeypatch.setattr(imap, "BATCH_SIZE", 7)
    for number in range(30):
        account.deliver_mail(number)
    assert list_titles(account.collect_items()) == [str(number) for number in reversed(range(30))]
    limited = account.collect_items(max_items=2)
    assert list_titles(limited) == ["29", "28"]
    assert "max_items" in limited.warnings[0]


def test_mail_id_survives_move_and_missing_folder_warns(account):
    account.deliver_mail("Contract", "Message-ID: <1@x.y>")
    [before] = account.collect_items().items
    account.client.create('"B&APw-ro 2"')
    account.client.select("INBOX")
    account.client.xatom("MOVE", "1", '"B&APw-ro 2"')
    output = account.collect_items(folders=["INBOX", "Lost", "Büro 2"])
    assert [(item.id, item.where) for item in output.items] == [(before.id, "Büro 2")]
    assert output.warnings[0].startswith("The folder Lost was skipped")
    with pytest.raises(CollectorError, match="failed to open the folder Lost"):
        account.collect_items(folders="Lost")


def test_starttls_works_and_is_suggested(account, dovecot):
    account.deliver_mail("Hello")
    assert list_titles(account.collect_items(port=dovecot["starttls"], security="STARTTLS")) == ["Hello"]
    with pytest.raises(CollectorError, match='try security = "starttls"'):
        account.collect_items(port=dovecot["starttls"])


@pytest.mark.parametrize("security", ["tls", "starttls"])
@pytest.mark.parametrize("invalid_settings", [{"ca_file": None}, {"host": "localhost"}])
def test_untrusted_or_mismatched_certificate_is_rejected(account, dovecot, security, invalid_settings):
    with pytest.raises(CollectorError, match="is not trusted") as failure:
        account.collect_items(security=security, port=dovecot[security], **invalid_settings)
    assert not isinstance(failure.value, TransientError)


def test_imap_accepts_unicode_password_and_reports_wrong_one(account):
    assert account.collect_items(username="jo", password="pässwörd").items == ()
    with pytest.raises(SignInExpiredError, match=r"AUTHENTICATIONFAILED.*app password"):
        account.collect_items(password="not-the-one")


def test_refused_connection_is_transient_and_unresponsive_server_times_out(account):
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        with pytest.raises(TransientError, match="is unreachable"):
            account.collect_items(port=server.getsockname()[1])
        server.listen()
        with pytest.raises(CollectorTimeoutError):
            account.collect_items(port=server.getsockname()[1], timeout="200ms")


def test_imap_warns_about_undecodable_preview(account):
    account.deliver_mail("Unknown charset", "Content-Type: text/plain; charset=x-unknown")
    output = account.collect_items(preview=True)
    assert list_titles(output) == ["Unknown charset"]
    assert output.warnings == ("1 message in INBOX could be read only in part.",)


def test_imap_warns_about_message_missing_from_fetch_response(account, monkeypatch):
    account.deliver_mail("Unparsed")
    monkeypatch.setattr(imap, "group_by_uid", lambda lines: {})
    assert account.collect_items().warnings == ("1 message in INBOX could not be read.",)
