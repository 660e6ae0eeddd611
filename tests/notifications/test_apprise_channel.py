import socketserver
import threading
from urllib.parse import parse_qs

import pytest
from apprise.plugins import jira, opsgenie
from apprise.plugins.clicksend import NotifyClickSend
from apprise.plugins.pushover import NotifyPushover

from fakes.server import FakeServer, Response
from prefect_pulse.blocks.channels.apprise import AppriseChannel
from prefect_pulse.blocks.channels.base import DeliveryError
from prefect_pulse.models.common.base import PulseError
from prefect_pulse.models.notifications.notification import Message, MessageSection
from prefect_pulse.tasks.doctor import run_diagnostics

URL = "https://pulse.example.org/incidents/7?tab=a_b&range=1h"
ALERT = Message(title="site is down", severity="critical", sections=[MessageSection(text="got <nil>")])
RECOVERY = Message(title="site recovered", severity="ok")


@pytest.fixture(autouse=True)
def create_home(home):
    home.create_directory()


@pytest.fixture(params=["opsgenie", "jira"])
def alert_service(request, monkeypatch):
    with FakeServer(lambda _: Response({"requestId": f"r{len(server.requests)}"}, 202)) as server:
        for urls_by_region in (opsgenie.OPSGENIE_API_LOOKUP, jira.JIRA_API_LOOKUP):
            for region in urls_by_region:
                monkeypatch.setitem(urls_by_region, region, f"{server.url}/alerts")
        server.apprise_url = f"{request.param}://fake-api-key"
        yield server


def test_recovery_closes_its_own_alert_after_a_restart(alert_service, home):
    first_id = AppriseChannel(url=alert_service.apprise_url).post_message(ALERT)
    AppriseChannel(url=alert_service.apprise_url).post_message(ALERT)
    AppriseChannel(url=alert_service.apprise_url).post_message(RECOVERY, first_id)
    paths = [request.path.partition("?")[0] for request in alert_service.requests]
    assert paths == ["/alerts", "/alerts", "/alerts/r1/close"]
    assert (home.path / "apprise").stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize("message", [RECOVERY, Message(title="Digest")])
def test_message_without_open_alert_creates_lowest_priority_alert(alert_service, message):
    AppriseChannel(url=alert_service.apprise_url).post_message(message, "sent")
    (request,) = alert_service.requests
    assert (request.json()["message"], request.json()["priority"]) == (message.headline, "P5")


def test_matrix_logs_in_once():
    reply = {"access_token": "t0ken", "user_id": "@pulse:local", "home_server": "local", "device_id": "D"}
    with FakeServer(lambda _: Response(reply | {"room_id": "!room:local"})) as server:
        for _ in range(3):
            url = f"matrix://pulse:hunter22@127.0.0.1:{server.port}/!room:local?discovery=no&e2ee=no"
            AppriseChannel(url=url).post_message(ALERT)
    paths = [request.path for request in server.requests]
    assert sum(path.endswith("/login") for path in paths) == 1
    assert len({path for path in paths if "/send/" in path}) == 3  # a repeated transaction id is ignored


@pytest.mark.parametrize(("status", "permanent"), [(400, True), (413, True), (408, False), (429, False)])
def test_http_client_error_is_permanent(status, permanent, monkeypatch):
    with FakeServer(lambda _: Response({"status": 0}, status)) as server:
        monkeypatch.setattr(NotifyPushover, "notify_url", server.url)
        with pytest.raises(DeliveryError) as raised:
            AppriseChannel(url=f"pover://{'u' * 30}@{'a' * 30}").post_message(ALERT)
    assert server.requests and raised.value.permanent is permanent


@pytest.mark.parametrize(
    ("command", "code", "permanent"), [("AUTH", 535, True), ("RCPT", 550, True), ("AUTH", 454, False)]
)
def test_smtp_5xx_reply_is_permanent(command, code, permanent):
    replies = {"EHLO": "250-local\r\n250 AUTH PLAIN", "AUTH": "235 ok", command: f"{code} rejected"}

    class SmtpHandler(socketserver.StreamRequestHandler):
        def handle(self):
            self.wfile.write(b"220 local\r\n")
            for line in self.rfile:
                self.wfile.write(f"{replies.get(line[:4].decode().upper(), '250 ok')}\r\n".encode())

    with socketserver.TCPServer(("127.0.0.1", 0), SmtpHandler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        address = f"127.0.0.1:{server.server_address[1]}"
        url = f"mailto://pulse:hunter22@{address}?from=pulse@example.org&to=me@example.org"
        with pytest.raises(DeliveryError, match=str(code)) as raised:
            AppriseChannel(url=url).post_message(ALERT)
    assert raised.value.permanent is permanent and "hunter22" not in str(raised.value)


def test_long_sms_is_truncated_to_one_message_and_keeps_url(monkeypatch):
    message = Message(title="site is down", sections=[MessageSection(text="word " * 500)], url=URL)
    with FakeServer(lambda _: Response({"data": {"messages": [{"status": "SUCCESS"}]}})) as server:
        monkeypatch.setattr(NotifyClickSend, "notify_url", server.url)
        AppriseChannel(url="clicksend://pulse:hunter22@15555550100").post_message(message)
    (request,) = server.requests
    body = request.json()["messages"][0]["body"]
    assert len(body) <= 160 and body.startswith("site is down") and body.endswith(URL)


@pytest.mark.parametrize(
    ("body_format", "expected_text", "expected_link"),
    [
        ("text", "got <nil>", URL),
        ("markdown", r"got \<nil\>", f"[Details](<{URL}>)"),
        ("html", "&lt;nil&gt;", '<a href="{0}">{0}</a>'.format(URL.replace("&", "&amp;"))),
    ],
)
def test_url_is_a_link_in_the_service_format(body_format, expected_text, expected_link):
    with FakeServer() as server:
        channel = AppriseChannel(url=f"json://127.0.0.1:{server.port}?format={body_format}")
        channel.post_message(ALERT.model_copy(update={"url": URL}))
    body = server.requests[0].json()["message"]
    assert expected_text in body and body.endswith(expected_link)


@pytest.mark.parametrize(
    ("url", "expected_priorities"),
    [
        ("ntfy://127.0.0.1:{port}/topic", ["max", "high", None, "low", None, None]),
        ("gotify://127.0.0.1:{port}/token", [10, 8, 5, 3, 5, 5]),
        (f"pover://{'u' * 30}@{'a' * 30}", ["1", "0", "0", "-1", "0", "0"]),
        ("ntfy://127.0.0.1:{port}/topic?priority=default", [None] * 6),
        ("gotify://127.0.0.1:{port}/token?Priority=low", [0] * 6),
        (f"pover://{'u' * 30}@{'a' * 30}?priority=0", ["0"] * 6),
    ],
)
def test_severity_sets_priority_unless_url_has_one(url, expected_priorities, monkeypatch):
    def get_priority(request):
        if url.startswith("pover"):
            return parse_qs(request.body.decode())["priority"][0]
        return request.json()["priority"] if url.startswith("gotify") else request.headers["X-Priority"]

    with FakeServer(lambda _: Response({"status": 1})) as server:
        monkeypatch.setattr(NotifyPushover, "notify_url", server.url)
        channel = AppriseChannel(url=url.format(port=server.port))
        for severity in ("critical", "error", "unknown", "warn", "ok", None):
            channel.post_message(Message(title="site", severity=severity))
    assert [get_priority(request) for request in server.requests] == expected_priorities


def test_doctor_sends_to_each_destination_only_on_request(configure, home):
    with FakeServer(lambda request: Response({}, 403 if "denied" in request.path else 200)) as server:
        url = f"json://127.0.0.1:{server.port}"
        configure(
            f'checks = {{}}\n[channels.ops]\ntype = "apprise"\nurls = ["{url}/denied", "{url}/ops"]\n'
            f'[channels.phone]\ntype = "apprise"\nurl = "{url}/phone"\nescalate_after = "5m"\n'
        )
        run_diagnostics(home)
        assert server.requests == []
        statuses = {result.subject: result.status for result in run_diagnostics(home, send=True)}
        assert [statuses[f"send {name}"] for name in ("ops", "ops#2", "phone")] == ["error", "ok", "ok"]
        assert server.requests[0].json()["title"] == "Test notification from Pulse"
        run_diagnostics(home, send=True, channels=["phone"])
        assert [request.path for request in server.requests[3:]] == ["/phone"]
        with pytest.raises(PulseError, match="phon"):
            run_diagnostics(home, send=True, channels=["phon"])
