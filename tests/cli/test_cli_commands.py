import json
import os
import subprocess
import sys
from datetime import timedelta

import pytest

from fakes.anthropic import FakeAnthropic
from fakes.slack import FakeSlack
from prefect_pulse.models.common.times import get_utc_now
from prefect_pulse.store import events
from support.simulation import Simulation, build_http_checks


def parse_json_lines(result):
    assert result.stderr == ""
    return [json.loads(line) for line in result.stdout.splitlines()]


def build_command_check(name, code):
    return f'[checks.{name}]\ntype = "command"\ncommand = ["sh", "-c", "echo exit {code}; exit {code}"]\n'


@pytest.fixture
def outage(configure):
    simulation = Simulation(configure(build_http_checks("web", "db")), get_utc_now() - timedelta(minutes=5))
    simulation.probe_until_confirmed(web="critical", db="ok")
    return simulation


def test_non_ascii_output_under_ascii_locale(pulse, home, monkeypatch):
    home.config.write_text('[checks.a]\ntype = "command"\ncommand = ["cat", "input"]')
    (home.path / "input").write_text("Küche")
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    assert "Küche" in pulse("check", "--json").stdout


@pytest.mark.parametrize(("worst", "code"), [(0, 0), (1, 1), (2, 2), (3, 2)])
def test_check_exits_with_worst_status_and_stores_nothing(pulse, home, worst, code):
    home.config.write_text(build_command_check("a", 0) + build_command_check("b", worst))
    result = pulse("check", "--json")
    assert result.returncode == code
    assert [item["name"] for item in parse_json_lines(result)] == ["a", "b"]
    assert pulse("events", "--json").stdout == ""


def test_config_error_is_one_line_without_traceback(pulse, home):
    home.config.write_text(build_http_checks("web", extra="evry = 5"))
    result = pulse("check")
    assert (result.returncode, result.stderr) == (
        2,
        "pulse.toml: checks.web.evry: unknown key; did you mean 'every'?\n",
    )


def test_status_shows_checks_and_incidents(pulse, outage):
    records = {
        (item["kind"], item.get("name") or item.get("check")): item
        for item in parse_json_lines(pulse("status", "--json"))
    }
    assert (records["check", "web"]["status"], records["check", "db"]["status"]) == ("critical", "ok")
    assert "next reminder" in records["incident", "web"]["state"]
    output = pulse("status").stdout
    assert "not running" in output
    assert "LLM: not configured" in output


def test_status_falls_back_to_last_good_config(pulse, home, outage):
    home.last_good_config.write_bytes(home.config.read_bytes())
    home.config.write_text("[checks")
    result = pulse("status")
    assert "invalid TOML" in result.stderr
    assert "critical" in result.stdout


def test_ack_stores_note_and_why_shows_it(pulse, outage):
    assert "acknowledged" in pulse("ack", "--note", "on it [bold]").stdout
    output = pulse("why", "web").stdout
    assert "acknowledged; note: on it [bold]" in output
    assert "alert.opened" in output
    assert "is healthy" in pulse("why", "db").stdout


@pytest.mark.parametrize("arguments", [[], ["#1"]])
def test_why_defaults_to_open_incidents_and_accepts_incident_id(pulse, outage, arguments):
    assert parse_json_lines(pulse("why", *arguments, "--json"))[0]["name"] == "web"


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["ack", "wbe"], "did you mean 'web'?"),
        (["ack", "db"], "db has no open incident"),
        (["snooze", "web", "soon"], "not a duration"),
        (["why", "wbe"], "did you mean 'web'?"),
        (["events", "--since", "lately"], "--since takes"),
    ],
)
def test_invalid_argument_error_names_the_cause(pulse, outage, arguments, expected):
    result = pulse(*arguments)
    assert result.returncode == 2
    assert expected in result.stderr


def test_events_are_paged_filtered_and_followed(pulse, home, store):
    def add_events(type, about, count):
        with store.write_transaction() as db:
            for _ in range(count):
                events.add_event(db, type, about, "It happened.", get_utc_now(), size=1)

    add_events("one.done", "a", 2100)
    add_events("two.done", "b", 2)
    assert [item["id"] for item in parse_json_lines(pulse("events", "--json"))] == list(range(1, 2103))
    assert len(parse_json_lines(pulse("events", "--json", "--type", "two", "--since", "1h"))) == 2
    assert len(pulse("events", "--about", "a").stdout.splitlines()) == 50

    command = [sys.executable, "-m", "prefect_pulse", "events", "--json", "--follow", "--last", "1"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=home.path) as follower:
        try:
            assert json.loads(follower.stdout.readline())["id"] == 2102
            add_events("three.done", "c", 1)
            assert json.loads(follower.stdout.readline())["data"] == {"size": 1}
        finally:
            follower.terminate()


def test_doctor_verifies_llm_and_channels_without_calls_or_posts(pulse, home):
    with FakeSlack() as slack, FakeAnthropic() as model:
        brain = f'[brain]\nbase_url = "{model.url}"\napi_key = "{model.key}"\n'
        broken = slack.to_toml("old").replace(slack.token, "xoxb-revoked")
        home.config.write_text(brain + slack.to_toml() + broken + build_command_check("a", 0))
        result = pulse("doctor", "--json")
    records = {item["subject"]: item for item in parse_json_lines(result)}
    assert [records[name]["status"] for name in ("brain", "channel ops", "channel old")] == [
        "ok",
        "ok",
        "error",
    ]
    assert any("disk" in item["text"] for item in parse_json_lines(result) if item["subject"] == "note")
    assert (result.returncode, slack.messages, model.calls) == (2, [], [])


@pytest.mark.parametrize(
    "arguments", [["--help"], ["status"], ["why", "web"], ["ack"], ["events"], ["check"], ["cost"]]
)
def test_quick_commands_do_not_import_prefect(home, outage, arguments):
    command = [sys.executable, "-m", "prefect_pulse", *arguments]
    result = subprocess.run(
        command,
        capture_output=True,
        text=True,
        cwd=home.path,
        env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"},
    )
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "cyclopts" in imported
    assert imported.isdisjoint({"prefect", "alembic", "anthropic", "slack_sdk"})


def test_events_rejects_unknown_type_but_not_one_without_events(pulse):
    result = pulse("events", "--type", "alrt")
    assert result.returncode and "unknown event type 'alrt'; did you mean 'alert'?" in result.stderr
    assert pulse("events", "--type", "alert.opened").returncode == 0
