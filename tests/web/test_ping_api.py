import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from uuid import uuid4

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from starlette.exceptions import HTTPException

from prefect_pulse.deployments.pool.config_bundle import build_config_bundle
from prefect_pulse.models.checks.pings import Ping
from prefect_pulse.models.common.base import PulseError
from prefect_pulse.models.common.masking import mask_secrets
from prefect_pulse.models.common.times import get_utc_now
from prefect_pulse.store import events, incidents
from prefect_pulse.store.checks import pings
from prefect_pulse.store.database import connection
from prefect_pulse.tasks.checks import ProbeContext
from prefect_pulse.tasks.config.resolved_config import ResolvedConfig
from prefect_pulse.tasks.operations.pings import get_ping_url
from prefect_pulse.web import ping_api
from prefect_pulse.web.ping_requests import (
    parse_gatus_request,
    parse_healthchecks_request,
    parse_kuma_request,
)
from support.polling import wait_until

TOKEN, PING_KEY, SHARED_TOKEN = (
    "5f0c1e9a-7b52-4d0e-9a41-3c6f2d8b7e10",
    "kQ3vX9mTz2LwR7bN",
    "c2hh/cmVk+Z2F0dXM=",
)
CHECKS = f"""
[checks]
backup = {{ type = "ping", every = "1h", token = "{TOKEN}", slug = "DB-backup" }}
report = {{ type = "ping", every = "1h" }}
east = {{ type = "ping", every = "1h", token = "{SHARED_TOKEN}", slug = "core_east" }}
west = {{ type = "ping", every = "1h", token = "{SHARED_TOKEN}", slug = "core_west" }}
"""


@pytest.fixture
def site(start_site, monkeypatch):
    monkeypatch.setenv("PING_KEY", PING_KEY)
    monkeypatch.setattr(ping_api, "MIN_INDEX_RELOAD_INTERVAL_S", 0.01)
    web_toml = 'ping_key = { env = "PING_KEY" }\npublic_url = "https://example.org/pulse"'
    return start_site(CHECKS, web_toml)


def probe_check(site, name="backup"):
    probe = ProbeContext(name, get_utc_now(), site.runtime.home, site.runtime.store, dry_run=True)
    return site.runtime.resolved.checks[name].run_probe(probe)


def test_healthchecks_urls_record_each_action(site):
    prefixes = (f"/ping/{TOKEN}", f"/pulse/ping/{TOKEN.upper()}", f"/ping/{PING_KEY}/db-backup")
    actions = [
        ("GET", "/fail", 1),
        ("HEAD", "", 0),
        ("POST", "/255", 255),
        ("PUT", "/log", 255),
        ("GET", "/0/", 0),
    ]
    for prefix in prefixes:
        for method, action, exit_code in actions:
            response = site.anonymous_client.request(
                method, prefix + action, headers={"Origin": "https://a.example"}
            )
            assert (response.status_code, response.text) == (200, "" if method == "HEAD" else "OK")
            assert response.headers["Ping-Body-Limit"] == "10000"
            assert probe_check(site).data["exit_code"] == exit_code
    first, second = uuid4(), uuid4()
    for path in (f"/start?rid={first}", f"/start?rid={second}", f"?rid={str(first).upper()}"):
        site.anonymous_client.get(f"/ping/{TOKEN}{path}")
    reading = probe_check(site)
    assert (reading.data["running"], reading.data["ping_count"]) == (1, 18)
    assert reading.metrics["duration_seconds"] > 0


def test_invalid_requests_record_nothing(site):
    expected_statuses = {
        f"/ping/{TOKEN}/256": 400,
        f"/ping/{TOKEN}?rid=7": 400,
        f"/ping/{TOKEN}/finish": 404,
        f"/ping/{TOKEN}/db-backup": 404,
        f"/ping/{uuid4()}": 404,
        f"/ping/{PING_KEY}": 404,
        f"/ping/{PING_KEY}/report": 404,
        "/ping/wrong-key/db-backup": 404,
        "/ping/backup": 404,
        "/ping/": 404,
        "/ping/%00%ff": 404,
        "/ping/" + SHARED_TOKEN.replace("/", "%2F"): 409,
    }
    assert {
        path: site.anonymous_client.get(path).status_code for path in expected_statuses
    } == expected_statuses
    assert site.anonymous_client.options(f"/ping/{TOKEN}").status_code == 204
    assert probe_check(site).data["ping_count"] == 0
    for path in ("/", "/metrics", "/checks/backup"):
        assert (
            site.anonymous_client.get(path, headers={"Authorization": f"Bearer {TOKEN}"}).status_code == 401
        )


def test_kuma_push_records_status_message_and_latency(site):
    response = site.anonymous_client.get(f"/api/push/{TOKEN}?status=up&msg=OK&ping=12.5")
    assert (response.json(), probe_check(site).metrics["latency_ms"]) == ({"ok": True}, 12.5)
    for latency in ("", "nan", "-1"):
        site.anonymous_client.post(f"/api/push/{TOKEN}?status=down&msg=no+route&ping={latency}")
        reading = probe_check(site)
        assert reading.cause == "exit 1: no route" and "latency_ms" not in reading.data
    response = site.anonymous_client.get("/api/push/unknown")
    assert (response.status_code, response.json()["ok"]) == (404, False)


def test_gatus_push_selects_the_check_by_token_and_key(site):
    def push_result(key, query, token=SHARED_TOKEN):
        url, headers = (
            f"/api/v1/endpoints/{key}/external?{query}",
            {"Authorization": f"Bearer {token}".strip()},
        )
        return site.anonymous_client.post(url, headers=headers).status_code

    assert push_result("core_east", "success=false&error=refused&duration=1m0.5s") == 200
    assert push_result("core_west", "success=true&duration=0s") == 200
    assert push_result("core_north", "success=true") == push_result("core_east", "success=true", TOKEN) == 404
    assert push_result("core_east", "") == push_result("core_east", "success=true&duration=soon") == 400
    assert push_result("core_east", "success=true", "") == 401
    east = probe_check(site, "east")
    assert (east.cause, east.metrics["duration_seconds"]) == ("exit 1: refused", 60.5)
    assert probe_check(site, "west").data["duration_seconds"] == 0


def test_generated_url_works_at_once_and_until_it_is_rotated(site):
    def get_path(**options):
        return get_ping_url(site.runtime, "report", **options).removeprefix("https://example.org")

    site.anonymous_client.get(f"/ping/{TOKEN}")
    old_path = get_path()
    assert get_path() == old_path and site.anonymous_client.get(old_path).status_code == 200
    assert site.anonymous_client.get(get_path(rotate=True)).status_code == 200
    assert site.anonymous_client.get(old_path).status_code == 404
    assert probe_check(site, "report").data["ping_count"] == 2
    with pytest.raises(PulseError, match=r"change or remove checks\.backup\.token"):
        get_ping_url(site.runtime, "backup", rotate=True)


def test_body_is_masked_and_truncated(site, caplog):
    def get_output():
        with site.runtime.store.read_transaction() as db:
            return pings.RUN_OUTPUTS.get(db, "backup")

    url = f"{site.url}/ping/{TOKEN}/2"
    site.anonymous_client.post(url, content=f"+ echo {TOKEN} {PING_KEY}\r\n\0<b>password=hunter2\r\n")
    assert get_output() == "+ echo *** ***\n<b>password=***"
    assert "<b>password=***" in site.get_page("/checks/backup").text
    site.anonymous_client.post(url, content="Fehler: Größe".encode("utf-16"))
    assert get_output() == "Fehler: Größe"
    body = "x " * 4990 + TOKEN + " y" * 1_000_000
    result = subprocess.run(
        ["curl", "-fsS", "--data-binary", "@-", url], input=body.encode(), capture_output=True
    )
    assert result.stdout == b"OK"
    assert len(get_output()) == 10_000 and TOKEN[:8] not in get_output()
    with site.runtime.store.read_transaction() as db:
        assert TOKEN not in str(events.find_events(db)) + caplog.text
    assert mask_secrets(f"GET /ping/{uuid4()} HTTP/1.1") == "GET /ping/*** HTTP/1.1"


def test_concurrent_pings_share_commits_and_are_all_counted(site):
    commits = []
    site.runtime.store.add_listener(commits.append)
    paths = [f"/ping/{TOKEN}/fail"] * 60
    with ThreadPoolExecutor(20) as executor:
        assert {response.text for response in executor.map(site.anonymous_client.get, paths)} == {"OK"}
    assert probe_check(site).data["ping_count"] == 60 > len(commits)


def test_limit_on_one_check_and_unknown_tokens_do_not_block_another_check(site, monkeypatch):
    monkeypatch.setattr(ping_api, "MAX_PENDING_PINGS_PER_CHECK", 2)
    site.anonymous_client.get(f"/ping/{TOKEN}")

    def is_limited_after_stalled_ping():
        client = stack.enter_context(socket.create_connection(("127.0.0.1", site.runtime.config.web.port)))
        client.sendall(f"POST /ping/{TOKEN} HTTP/1.1\r\nHost: a\r\nContent-Length: 9\r\n\r\n".encode())
        return site.anonymous_client.get(f"/ping/{TOKEN}").status_code == 429

    with ExitStack() as stack:
        wait_until(is_limited_after_stalled_ping)
        assert {site.anonymous_client.get(f"/ping/{uuid4()}").status_code for _ in range(20)} == {404}
        assert site.anonymous_client.get(f"/ping/{PING_KEY}/core_east").status_code == 200
    wait_until(lambda: site.anonymous_client.get(f"/ping/{TOKEN}").status_code == 200)


def test_ping_is_refused_while_it_cannot_be_committed(site, monkeypatch):
    with monkeypatch.context() as patch, site.runtime.store.write_transaction():
        patch.setattr(connection, "WRITE_LOCK_TIMEOUT_S", 0.05)
        response = site.anonymous_client.get(f"/ping/{TOKEN}")
    assert (response.status_code, response.headers["Retry-After"]) == (503, "5")
    assert "pulse.db" not in response.text
    assert site.anonymous_client.get(f"/ping/{TOKEN}").status_code == 200
    assert probe_check(site).data["ping_count"] == 1


def test_web_listener_receives_webhooks(site):
    token = (site.runtime.home.path / "intake-token").read_text().strip()
    assert site.client.post("/alerts", json={"name": "nas"}).status_code == 401
    for path in ("/alerts", "/pulse/alerts/office"):
        assert site.anonymous_client.post(path, json={"name": "nas"}, auth=("", token)).status_code == 200
    with site.runtime.store.read_transaction() as db:
        assert len(incidents.list_open(db)) == 2


@pytest.mark.parametrize(
    ("toml", "expected"),
    [
        (
            f'copy = {{ type = "ping", every = "1h", token = "{TOKEN.upper()}" }}',
            "token: this should differ from that of 'backup'",
        ),
        ('copy = { type = "ping", every = "1h", slug = "db-backup" }', "also the slug of 'backup'"),
        ('[web]\nping_key = { env = "UNSET_PING_KEY" }', "variable UNSET_PING_KEY is not set"),
        ('[web]\nping_key = "abc"', "web.ping_key: this should be 6 to 200"),
    ],
)
def test_ambiguous_or_invalid_credentials_are_rejected(configure, toml, expected):
    with pytest.raises(PulseError, match=expected):
        configure(CHECKS + toml).resolved.validate_all(blocks=False)


def test_deployed_config_has_no_ping_credentials(configure):
    runtime = configure(f'{CHECKS}[web]\nping_key = "{PING_KEY}"')
    deployed, secrets = build_config_bundle(runtime.resolved, "pool")
    assert not any(secret in deployed.model_dump_json() for secret in (TOKEN, PING_KEY, SHARED_TOKEN))
    assert ResolvedConfig(runtime.home, deployed.build_config(secrets)).ping_key == PING_KEY


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.text() | st.text("0123456789.e+-mshµ"))
def test_any_parameter_gives_a_valid_ping_or_an_http_error(text):
    query = dict.fromkeys(("status", "msg", "ping", "error", "duration"), text) | {"success": "false"}
    targets = [*parse_healthchecks_request(["token", text], {}), parse_kuma_request("token", query)]
    with suppress(HTTPException):
        targets.append(parse_gatus_request("key", "Bearer token", query))
    for target in targets:
        ping = Ping(at=get_utc_now(), **target.fields)
        assert Ping.model_validate_json(ping.model_dump_json()) == ping
