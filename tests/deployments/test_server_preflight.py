"""Behavior that needs no running Prefect server."""

import base64
import json
import os
import socket
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import date, timedelta
from uuid import uuid4
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st
from prefect.client.schemas.objects import FlowRun

from fakes.server import FakeServer, Response
from prefect_pulse.blocks.channels.base import Channel
from prefect_pulse.deployments.catalogue import build_deployments, find_deployment
from prefect_pulse.deployments.runner import connection
from prefect_pulse.deployments.runner.thread_runner import partition_due_runs
from prefect_pulse.models.brain.cost_chart import render_cost_chart
from prefect_pulse.models.common.base import PulseError
from prefect_pulse.models.common.config_errors import ConfigError
from prefect_pulse.models.common.masking import mask_secrets
from prefect_pulse.models.config.settings import Config
from prefect_pulse.store import alerts, events, pause_state
from prefect_pulse.tasks.orchestration.environment import LOGIN_FILE, Endpoint
from prefect_pulse.tasks.orchestration.event_tail import MAX_BATCH_SIZE, EventTail
from prefect_pulse.tasks.orchestration.saved_blocks import load_block
from prefect_pulse.tasks.upkeep import purge_store
from prefect_pulse.utils.pid_lock import acquire_home_lock, get_running_pid
from support.polling import find_free_port, wait_until


def test_concurrent_commands_create_one_private_login(home):
    with ThreadPoolExecutor(8) as pool:
        logins = set(pool.map(lambda _: Endpoint.from_environment(home, Config()).auth, range(8)))
    assert len(logins) == 1
    assert stat.S_IMODE((home.path / LOGIN_FILE).stat().st_mode) == 0o600
    assert mask_secrets(f"it was {logins.pop()}") == "it was pulse:***"


def test_login_file_accepts_bom_and_crlf(home):
    (home.path / LOGIN_FILE).write_bytes(b"\xef\xbb\xbfme:correct horse\r\n")
    assert Endpoint.from_environment(home, Config()).auth == "me:correct horse"


@pytest.mark.parametrize("content", ["", "nopassword", "me:", "me:a\nme:b"])
def test_invalid_login_file_is_rejected(home, content):
    (home.path / LOGIN_FILE).write_text(content)
    with pytest.raises(PulseError, match="delete it to get a new one"):
        Endpoint.from_environment(home, Config())


def test_pulse_env_exports_resolve_to_local_server(home, pulse, monkeypatch):
    script = pulse("env").stdout + 'printf "%s\\n" "$PREFECT_API_URL" "$PREFECT_API_AUTH_STRING"'
    url, auth = subprocess.check_output(["sh", "-c", script], text=True).split()
    assert json.loads(pulse("env", "--json").stdout) == {
        "PREFECT_API_URL": url,
        "PREFECT_API_AUTH_STRING": auth,
    }

    monkeypatch.setenv("PREFECT_API_URL", url)
    monkeypatch.setenv("PREFECT_API_AUTH_STRING", auth)
    assert Endpoint.from_environment(home, Config()).is_local
    monkeypatch.setenv("PREFECT_API_AUTH_STRING", "someone:else-entirely")
    assert not Endpoint.from_environment(home, Config()).is_local


def test_api_url_without_scheme_is_rejected(home, monkeypatch):
    monkeypatch.setenv("PREFECT_API_URL", "127.0.0.1:4200")
    with pytest.raises(PulseError, match="use http://HOST"):
        Endpoint.from_environment(home, Config())


def test_home_lock_is_exclusive_until_released(home):
    assert get_running_pid(home) is None
    lock = acquire_home_lock(home)
    assert get_running_pid(home) == os.getpid()
    with pytest.raises(PulseError, match=f"already running .* {os.getpid()}"):
        acquire_home_lock(home)
    lock.release_lock()
    assert get_running_pid(home) is None


def test_up_reports_port_in_use_and_its_process(home, pulse):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        home.config.write_text(f"[checks]\n[server]\nport = {port}")
        result = pulse("up")
    assert result.returncode == 2
    assert f"port {port} is in use" in result.stderr
    assert f"process {os.getpid()}" in result.stderr


def test_up_rejects_invalid_config(home, pulse):
    home.config.write_text("[server]\nprot = 1")
    result = pulse("up")
    assert result.returncode == 2
    assert "prot" in result.stderr
    assert "Traceback" not in result.stderr


def test_pause_needs_no_server_and_imports_no_prefect(home, store, pulse):
    command = [sys.executable, "-X", "importtime", "-m", "prefect_pulse", "pause", "Respond"]
    result = subprocess.run(command, capture_output=True, text=True, cwd=home.path)
    assert result.stdout == "respond is now paused. Alerts are sent without a diagnosis.\n"
    assert "prefect" not in {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}

    repeated = json.loads(pulse("pause", "respond", "--json").stdout)
    assert repeated == {"deployment": "respond", "paused": True, "changed": False}
    with store.read_transaction() as db:
        assert pause_state.get_pending_changes(db) == {"respond": True}
        assert [event.text for event in events.find_events(db)] == [
            "respond was paused from the command line."
        ]


def test_find_deployment_suggests_similar_name(configure):
    resolved = configure().resolved
    assert find_deployment(resolved, "upkeep/upkeep").name == "upkeep"
    with pytest.raises(PulseError, match=r"no deployment 'respnd'.*respond"):
        find_deployment(resolved, "respnd")


def test_pending_pause_overrides_remote_state(store, now):
    with store.write_transaction() as db:
        pause_state.request_change(db, "pulse", True, "chat", now)
        pause_state.apply_remote_state(db, "pulse", False, now)
        assert pause_state.is_paused(db, "pulse")

        pause_state.request_change(db, "pulse", False, "chat", now)
        pause_state.confirm_change(db, "pulse", True)
        assert pause_state.get_pending_changes(db) == {"pulse": False}

        pause_state.confirm_change(db, "pulse", False)
        pause_state.apply_remote_state(db, "pulse", True, now)
        assert pause_state.list_paused(db) == ["pulse"]
        assert [event.type for event in events.find_events(db)] == [
            "switch.paused",
            "switch.resumed",
            "switch.paused",
        ]


def test_catalogue_entrypoints_load_and_use_configured_timezone(configure):
    deployments = build_deployments(configure('timezone = "Asia/Tokyo"').resolved)
    flows = {name: spec.load_flow().name for name, spec in deployments.items()}
    assert flows.items() >= {"pulse": "pulse", "upkeep": "upkeep", "evening-summary": "digest"}.items()
    assert deployments["upkeep"].schedules[0].timezone == "Asia/Tokyo"


@given(st.lists(st.booleans(), max_size=12), st.booleans())
def test_partition_due_runs_keeps_latest_scheduled_and_all_manual(by_schedule, paused):
    due = [FlowRun(flow_id=uuid4(), name="run", auto_scheduled=flag) for flag in by_schedule]
    kept, dropped = partition_due_runs(due, paused=paused)
    scheduled = [run for run in due if run.auto_scheduled]
    assert [run for run in kept if run.auto_scheduled] == ([] if paused else scheduled[-1:])
    assert all(run.auto_scheduled for run in dropped)
    assert len(kept) + len(dropped) == len(due)


@given(st.dictionaries(st.integers(0, 40), st.floats(1e-9, 1e6), max_size=40))
def test_cost_chart_has_one_bar_per_day_within_bounds(usd_by_age):
    today = date(2027, 1, 5)
    data_url = render_cost_chart({today - timedelta(age): usd for age, usd in usd_by_age.items()}, today)
    bars = ElementTree.fromstring(base64.b64decode(data_url.partition(",")[2])).findall("{*}rect")
    assert len(bars) == sum(age < 30 for age in usd_by_age)
    assert all(float(bar.get("y")) >= 20 and float(bar.get("height")) >= 1 for bar in bars)


def test_purge_store_deletes_expired_rows_and_shrinks_file(configure, home, now):
    runtime = configure('keep = "10d"')
    with runtime.store.write_transaction() as db:
        for _ in range(300):
            events.add_event(db, "old", "site", "x " * 2000, now - timedelta(days=11))
        events.add_event(db, "new", "site", "It stays.", now - timedelta(days=9))
    runtime.store.close()
    before = home.database.stat().st_size

    assert purge_store(runtime, now)["events"] == 300

    with runtime.store.read_transaction() as db:
        assert [event.type for event in events.find_events(db)] == ["new"]
    runtime.store.close()
    assert home.database.stat().st_size < before - 1_000_000


def test_event_tail_returns_newest_notable_events_once(store, now):
    event_tail = EventTail(store)
    with store.write_transaction() as db:
        for number in range(MAX_BATCH_SIZE + 5):
            events.add_event(db, "alert.opened", "site", str(number), now)
        events.add_event(db, "check.unconfirmed", "site", "It is not notable.", now)
    assert [event.text for event in event_tail.read_new_events()] == list(
        map(str, range(5, MAX_BATCH_SIZE + 5))
    )
    assert event_tail.read_new_events() == []


@pytest.mark.parametrize(
    ("table", "expected_error"),
    [
        ({"block": "slack-channel/ops", "channel": "C1"}, "channels.ops.channel: not allowed with"),
        ({"block": "ops"}, "expected TYPE/NAME"),
        ({"block": 7}, "expected TYPE/NAME"),
        ({"block": "slack-channel/../../admin"}, "expected TYPE/NAME"),
        ({"block": "slack-chanel/ops"}, "invalid Block type 'slack-chanel'.*slack-channel"),
        ({"block": "pulse-brain/main"}, "invalid Block type 'pulse-brain'"),
    ],
)
def test_invalid_block_reference_raises_config_error(home, table, expected_error):
    with pytest.raises(ConfigError, match=expected_error):
        load_block(home, Config(), Channel, table, "channels.ops")


def test_unavailable_block_is_not_config_error(home):
    config = Config.parse_toml(f"[server]\nport = {find_free_port()}".encode())
    with pytest.raises(PulseError, match=r"failed to load .* from Prefect") as raised:
        load_block(home, config, Channel, {"block": "slack-channel/ops"}, "channels.ops")
    assert not isinstance(raised.value, ConfigError)


@pytest.mark.parametrize(
    ("arguments", "expected_error"),
    [
        (["respond", "--param", "wake_id"], "NAME=VALUE"),
        (["respond", "--param", "wake=1"], "no parameter 'wake'"),
        (["respond", "--param", "wake_id=soon"], "wake_id"),
    ],
)
def test_run_rejects_invalid_parameters_before_creating_database(home, pulse, arguments, expected_error):
    home.config.write_text("[checks]")
    result = pulse("run", *arguments)
    assert result.returncode == 2
    assert expected_error in result.stderr
    assert not (home.prefect / "prefect.db").exists()


def test_long_outage_alerts_once_with_cause(configure, monkeypatch):
    monkeypatch.setattr(connection, "OUTAGE_ALERT_DELAY", timedelta(milliseconds=1))
    runtime = configure("[checks]")
    with FakeServer(lambda _: Response({"exception_message": "Unauthorized"}, 401)) as api:
        prefect_connection = connection.PrefectConnection(runtime, Endpoint(f"{api.url}/api"))
        prefect_connection.start()
        wait_until(lambda: len(api.requests) > 3)
        prefect_connection.stop()
    with runtime.store.read_transaction() as db:
        [alert] = alerts.list_pending(db)
        assert [event.type for event in events.find_events(db, types=["prefect"])] == ["prefect.down"]
    assert "authentication failed" in alert.summary


def test_run_sends_alert_while_prefect_is_unavailable(home, pulse, monkeypatch):
    monkeypatch.setenv("PREFECT_API_URL", f"http://127.0.0.1:{find_free_port()}/api")
    home.config.write_text('[checks.backup]\ntype = "file"\npath = "missing"\nevery = "1s"')
    result = pulse("run", "pulse", "--json")
    assert result.returncode == 0
    assert json.loads(result.stdout)["run_id"] is None
    assert "is unavailable" in result.stderr
    assert "backup" in result.stderr
