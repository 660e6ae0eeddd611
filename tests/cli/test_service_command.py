"""`pulse service`. Units are written to a temporary directory, and none is enabled."""

import getpass
import json
import os
import plistlib
import subprocess
import sys
from dataclasses import replace

import pytest

from prefect_pulse.cli.service import service
from prefect_pulse.models.common.base import PulseError
from prefect_pulse.models.common.home import Home
from prefect_pulse.models.service_units import LaunchdUnit
from prefect_pulse.tasks.orchestration.environment import Endpoint

SECRET = 'a "secret" with $HOME, `ticks`, \\n, a \\ and\ntwo lines, für 100%'
TOML_WITH_VARIABLE = '[channels.phone]\ntype = "apprise"\nurls = [{ env = "PHONE_URL" }]\n'


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("PULSE_HOME", str(tmp_path / 'Zoë\'s "100%" $HOME [1]'))
    home = Home.from_environment()
    home.create_directory()
    return home


@pytest.fixture
def unit_directory(tmp_path):
    return tmp_path / ".config/systemd/user"


def test_service_writes_unit_without_secrets(pulse, home, unit_directory, monkeypatch):
    home.config.write_text(TOML_WITH_VARIABLE)
    for name in ("ANTHROPIC_API_KEY", "PHONE_URL", "UNRELATED"):
        monkeypatch.setenv(name, f"value-of-{name}")
    result = pulse("service")
    unit, environment = (
        (unit_directory / "prefect-pulse.service").read_text(),
        home.path / "prefect-pulse.env",
    )
    assert f'ExecStart=:"{sys.executable}" "-P" "-m" "prefect_pulse" "up"\n' in unit
    assert "systemctl --user enable --now prefect-pulse.service" in result.stdout
    assert "value-of" not in unit + result.stdout + result.stderr
    assert environment.stat().st_mode & 0o777 == 0o600
    assert [line for line in environment.read_text().splitlines() if "value-of" in line] == [
        'ANTHROPIC_API_KEY="value-of-ANTHROPIC_API_KEY"',
        'PHONE_URL="value-of-PHONE_URL"',
    ]
    assert os.listdir(unit_directory) == ["prefect-pulse.service"], "it enables nothing"  # noqa: PTH208


def test_hub_environment_omits_unneeded_keys(home, unit_directory, monkeypatch, tmp_path):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "not-for-the-hub")
    monkeypatch.setenv("PULSE_REGISTRY", "peers.json")
    monkeypatch.chdir(tmp_path)
    service(hub=True, manager="systemd")
    assert '"prefect_pulse" "hub"\n' in (unit_directory / "prefect-pulse-hub.service").read_text()
    environment = (home.path / "prefect-pulse-hub.env").read_text()
    assert f'PULSE_REGISTRY="{tmp_path}/peers.json"' in environment
    assert "not-for-the-hub" not in environment


def test_system_unit_runs_as_user_and_prints_install_command(home, capsys):
    service(system=True, manager="systemd")
    assert f"\nUser={getpass.getuser()}\n" in (home.path / "prefect-pulse.service").read_text()
    assert "sudo systemctl enable --now prefect-pulse.service" in capsys.readouterr().out


def test_service_preserves_user_edits(home, unit_directory, monkeypatch, capsys):
    environment = home.path / "prefect-pulse.env"
    environment.write_text("SLACK_BOT_TOKEN=edited")
    monkeypatch.setenv("SLACK_BOT_TOKEN", "stale")
    service(manager="systemd")
    initial_text = environment.read_text()
    service(manager="systemd")
    assert environment.read_text() == initial_text
    assert initial_text.startswith("SLACK_BOT_TOKEN=edited\n") and "stale" not in initial_text
    assert "other values: SLACK_BOT_TOKEN\n" in capsys.readouterr().out

    (unit_directory / "prefect-pulse.service").write_text("edited")
    with pytest.raises(PulseError, match="--force"):
        service(manager="systemd")
    service(manager="systemd", force=True)
    assert "ExecStart" in (unit_directory / "prefect-pulse.service").read_text()


def test_service_reports_missing_variable(home, capsys):
    home.config.write_text(TOML_WITH_VARIABLE)
    service()
    assert "pulse.toml needs them: PHONE_URL\n" in capsys.readouterr().out


def test_environment_names_only_external_server(home, monkeypatch):
    for name, value in Endpoint.from_local_port(home, 4200).environment.items():
        monkeypatch.setenv(name, value)
    service()
    assert "PREFECT_API" not in (home.path / "prefect-pulse.env").read_text()
    monkeypatch.setenv("PREFECT_API_AUTH_STRING", "admin:elsewhere")
    service()
    assert 'PREFECT_API_AUTH_STRING="admin:elsewhere"' in (home.path / "prefect-pulse.env").read_text()


def test_launchd_command_passes_secrets_unchanged(home, tmp_path, monkeypatch):
    monkeypatch.setenv("SLACK_BOT_TOKEN", SECRET)
    service(manager="launchd")
    written = (tmp_path / "Library/LaunchAgents/prefect-pulse.plist").read_bytes()
    assert b"secret" not in written.replace(bytes(tmp_path), b"")
    job = plistlib.loads(written)
    assert job["KeepAlive"] and job["ProgramArguments"][-1] == "up"

    print_env = (sys.executable, "-c", "import json, os; print(json.dumps(dict(os.environ)))")
    command = [*job["ProgramArguments"][:4], *print_env]
    child_env = json.loads(subprocess.check_output(command, env=job["EnvironmentVariables"]))
    assert (child_env["SLACK_BOT_TOKEN"], child_env["PULSE_HOME"]) == (SECRET, str(home.path))


def test_service_rejects_invalid_name_and_paths(home):
    unit = LaunchdUnit("pulse", "Pulse", ("pulse", "up"), home, None)
    with pytest.raises(PulseError, match="invalid service name"):
        replace(unit, name="my/pulse")
    with pytest.raises(PulseError, match="control character"):
        replace(unit, home=Home(home.path / "two\nlines"))
    home.config.write_text(TOML_WITH_VARIABLE)
    (home.path / "prefect-pulse.env").mkdir()
    with pytest.raises(PulseError, match=r"cannot write .*: Is a directory"):
        service()
