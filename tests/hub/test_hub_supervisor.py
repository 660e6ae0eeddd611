import json
import socket
import subprocess
import sys

import psutil
import pytest
from peer_harness import FakeAgent, get_hub_status, list_events, run_hub, write_registry

from fakes.anthropic import FakeAnthropic
from fakes.server import FakeServer, Response
from prefect_pulse.deployments.services import hub
from prefect_pulse.utils.pid_lock import get_hub_pid
from support.polling import wait_until
from support.pulse_process import PulseProcess

IMPORT_CHECK_SCRIPT = """
import sys
from prefect_pulse.deployments.services.hub import HubSupervisor
from prefect_pulse.tasks.runtime.context import Runtime
HubSupervisor(Runtime.get_current())._run_iteration()
modules = [name for name in sys.modules if name.startswith("prefect_pulse")]
print([name for name in modules if "hub" in name and name != HubSupervisor.__module__])
"""


@pytest.fixture
def start_supervisor(configure, monkeypatch):
    monkeypatch.setattr(hub, "POLL_INTERVAL_S", 0.1)
    runtime = configure("[checks]")
    supervisor = hub.HubSupervisor(runtime)
    yield lambda: supervisor.start() or runtime
    supervisor.stop()


def test_pulse_up_starts_hub_for_new_registry_and_hub_exits_with_parent(home):
    with FakeAnthropic() as llm, FakeServer(lambda request: Response("", 503)) as unavailable_prefect:
        toml = f'[brain]\nbase_url = "{llm.url}"\napi_key = "{llm.key}"\n[checks]'
        up = PulseProcess(home, toml, {"PREFECT_API_URL": f"{unavailable_prefect.url}/api"})
        try:
            up.start(wait=False)
            assert get_hub_pid(home) is None
            write_registry(home, attic={"mayAsk": True})
            wait_until(lambda: get_hub_status(home))
            with FakeAgent(home, "attic") as attic:
                attic.send_message("how are things?")
                wait_until(lambda: attic.received)
                assert "1 of 5 consecutive" in up.run_command("why", "attic").stdout
            up.kill_process()
            wait_until(lambda: not up.list_orphans() and get_hub_pid(home) is None)
        finally:
            up.close()


def test_supervisor_imports_only_hub_settings_without_registry(configure):
    settings_modules = ["prefect_pulse.models.hub", "prefect_pulse.models.hub.peer_access"]
    configure("[checks]")
    assert subprocess.check_output([sys.executable, "-c", IMPORT_CHECK_SCRIPT], text=True).strip() == str(
        settings_modules
    )


def test_supervisor_defers_to_external_hub_restarts_own_hub_and_reloads_registry(home, start_supervisor):
    write_registry(home, attic={})
    with run_hub(home):
        runtime = start_supervisor()
        wait_until(lambda: list_events(runtime, "hub.found"))
        assert not list_events(runtime, "hub.started")
    first_pid = wait_until(lambda: get_hub_status(home) and get_hub_pid(home))
    assert psutil.Process(first_pid).ppid() == psutil.Process().pid
    psutil.Process(first_pid).kill()
    [restart] = wait_until(lambda: list_events(runtime, "hub.restarted"))
    assert "signal 9" in restart.text

    write_registry(home, attic={}, barn={})
    wait_until(lambda: (status := get_hub_status(home)) and "barn" in status.peers)
    last_pid = get_hub_pid(home)
    home.registry.write_text("{")
    wait_until(
        lambda: any(
            "keeps its previous registry" in event.text for event in list_events(runtime, "alert.trouble")
        )
    )
    assert get_hub_pid(home) == last_pid
    home.registry.unlink()
    wait_until(lambda: get_hub_pid(home) is None)


def test_supervisor_restarts_hung_hub(home, start_supervisor, monkeypatch):
    write_registry(home)
    runtime = start_supervisor()
    suspended = psutil.Process(wait_until(lambda: get_hub_status(home) and get_hub_pid(home)))
    suspended.suspend()
    monkeypatch.setattr(hub, "HEALTH_CHECK_INTERVAL_S", 0)
    monkeypatch.setattr(hub, "HANG_TIMEOUT_S", 0)
    assert "hung" in wait_until(lambda: list_events(runtime, "hub.restarted"))[0].text
    assert not suspended.is_running()


def test_supervisor_alerts_with_cause_when_hub_fails_to_start(home, start_supervisor, monkeypatch):
    monkeypatch.setattr(hub, "ALERT_AFTER_FAILURES", 1)
    write_registry(home)
    port = json.loads(home.registry.read_text())["port"]
    with socket.create_server(("127.0.0.1", port)):
        runtime = start_supervisor()
        [alert] = wait_until(lambda: list_events(runtime, "alert.trouble"))
    assert str(port) in alert.text
