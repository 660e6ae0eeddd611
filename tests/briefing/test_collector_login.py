"""End-to-end tests of `pulse login`."""

import io
import subprocess
import sys

import pytest

from fakes.accounts import install_ca
from fakes.clickup import FakeClickUp
from fakes.graph import FakeGraph
from prefect_pulse.blocks.collectors.tokens import TokenStore
from prefect_pulse.cli.login import login
from prefect_pulse.models.briefing.circuit_breaker import CircuitBreaker
from prefect_pulse.models.common.base import PulseError
from prefect_pulse.store.briefing import circuit_breakers


def build_config(collector_type, settings):
    keys = "".join(f'{key} = "{value}"\n' for key, value in settings.items())
    private = '[channels.me]\ntype = "terminal"\n[briefing]\nchannel = "me"\n'
    return f'{private}[collectors.work]\ntype = "{collector_type}"\n{keys}'


def test_login_without_browser_signs_in_and_closes_breaker(configure, tmp_path, monkeypatch, now):
    install_ca(tmp_path, monkeypatch)
    with FakeGraph() as graph:
        graph.add_event("Sabbatical", "2000-01-01", "2200-01-01")
        runtime = configure(build_config("m365", graph.settings))
        with runtime.store.write_transaction() as db:
            circuit_breakers.save_breaker(
                db, CircuitBreaker(collector="work", failures=3, cause="expired", failed_at=now)
            )
        command = [sys.executable, "-m", "prefect_pulse", "login", "work", "--no-browser"]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
            auth_url = next(line for line in process.stdout if line.startswith("https://"))
            stdout, _ = process.communicate(f"{graph.build_redirect_url(auth_url.strip())}\n")
    assert (process.returncode, stdout.splitlines()[-1]) == (0, "Signed in. Today work finds 1 event.")
    with runtime.store.write_transaction() as db:
        assert circuit_breakers.get_breaker(db, "work").failures == 0


def test_login_keeps_credentials_after_read_failure_until_forget(configure, home, monkeypatch, capsys):
    monkeypatch.delenv("CLICKUP_API_TOKEN", raising=False)
    with FakeClickUp() as clickup:
        configure(build_config("clickup", {"base_url": clickup.settings["base_url"], "workspaces": "Acme"}))
        monkeypatch.setattr(sys, "stdin", io.StringIO(clickup.token))
        assert login("work") == 1
        assert "Signed in, but reading failed: there is no workspace 'Acme'" in capsys.readouterr().out
        with pytest.raises(PulseError, match="the input ended"):
            login("work")
    assert TokenStore(home, "work").load_credentials().secret == clickup.token
    assert login("work", forget=True) == 0
    assert TokenStore(home, "work").load_credentials() is None


def test_login_rejects_unknown_name_and_wrong_type(configure):
    configure(build_config("markdown", {"path": "notes"}))
    with pytest.raises(PulseError, match="did you mean 'work'"):
        login("wrok")
    with pytest.raises(PulseError, match="work needs no sign-in"):
        login("work")
