"""Verifies the units of `pulse service` with `systemd-analyze`. None is installed."""

import os
import subprocess
import sys

import pytest

from prefect_pulse.cli.service import service


@pytest.mark.parametrize("hub", [False, True], ids=["up", "hub"])
@pytest.mark.parametrize("system", [False, True], ids=["user", "system"])
def test_systemd_parses_unit_with_special_characters(system, hub, tmp_path, monkeypatch):
    home, python = tmp_path / 'Zoë\'s "100%" $HOME', tmp_path / "50% of $PATH"
    python.symlink_to(sys.executable)
    monkeypatch.setattr(sys, "executable", str(python))
    for name, value in {"HOME": tmp_path, "XDG_RUNTIME_DIR": tmp_path, "PULSE_HOME": home}.items():
        monkeypatch.setenv(name, str(value))
    service(hub=hub, system=system, manager="systemd")
    [unit] = tmp_path.rglob("*.service")

    verify = ["systemd-analyze", "verify", "--system" if system else "--user", unit]
    result = subprocess.run(verify, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")

    debug_env = os.environ | {"SYSTEMD_LOG_LEVEL": "debug"}
    parsed_unit = subprocess.run(verify, capture_output=True, text=True, env=debug_env).stdout
    assert f"Environment: PULSE_HOME={home}\n" in parsed_unit
    assert f"WorkingDirectory: {home}\n" in parsed_unit
    assert f"EnvironmentFile: {home / unit.stem}.env\n" in parsed_unit
