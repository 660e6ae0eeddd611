"""The page in the real `pulse up` and `pulse web`."""

import os
import pty
import signal
import socket
import subprocess
import sys
from contextlib import suppress

import httpx

from prefect_pulse.store import events
from prefect_pulse.store.checks import states
from prefect_pulse.web.logins import load_logins
from support.check_helpers import reserve_closed_port
from support.polling import find_free_port, wait_until
from support.pulse_process import PulseProcess
from support.web_site import Page

CHECK = '[checks.job]\ntype = "command"\ncommand = ["true"]\n'


def fetch_text(home, port, path="/"):
    """Return the page's text, or "" if nothing listens on `port`."""
    with suppress(httpx.TransportError):
        login = next(iter(load_logins(home).items()))
        return Page(httpx.get(f"http://127.0.0.1:{port}{path}", auth=login, verify=False).text).text
    return ""


def test_up_survives_used_port_and_prefect_outage_and_follows_edits(home, store):
    def query_store(function, **options):
        with store.read_transaction() as db:
            return function(db, **options)

    with socket.create_server(("127.0.0.1", 0)) as occupant, reserve_closed_port() as prefect_port:
        port, new_port = occupant.getsockname()[1], find_free_port()
        environment = {"PREFECT_API_URL": f"http://127.0.0.1:{prefect_port}/api"}
        up = PulseProcess(home, f"{CHECK}[web]\nport = {port}", environment)
        try:
            up.start(wait=False)
            up.wait_for_output(f"unavailable: cannot listen on 127.0.0.1 port {port}")
            wait_until(lambda: query_store(states.get_states))
            wait_until(lambda: query_store(events.find_events, types=["web.failed"]))
            occupant.close()
            wait_until(lambda: "All checks are passing" in fetch_text(home, port))
            wait_until(lambda: query_store(events.find_events, types=["prefect.down"]), 90)
            assert "Down Prefect" in fetch_text(home, port, "/system")
            assert len(query_store(events.find_events, types=["web.failed"])) == 1

            up.write_config(f"{CHECK}[web]\nport = {new_port}")
            wait_until(lambda: is_listening(new_port))
            assert "job" in fetch_text(home, new_port) and not is_listening(port)
            up.write_config(f"{CHECK}[web]\nport = {new_port}\nenabled = false")
            wait_until(lambda: not is_listening(new_port))
            assert up.stop() == 0
            assert "Traceback" not in up.output and load_logins(home)["admin"] not in up.output
        finally:
            up.close()


def is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


def test_web_alone_prints_first_login_on_terminal_and_follows_edits(home, configure):
    port = find_free_port()
    configure(f"[checks]\n[web]\nport = {port}")
    controller, terminal = pty.openpty()
    command = [sys.executable, "-m", "prefect_pulse", "web"]
    with subprocess.Popen(command, stdout=terminal) as process, os.fdopen(controller) as output:
        os.close(terminal)
        try:
            assert f"http://127.0.0.1:{port}" in output.readline()
            assert load_logins(home)["admin"] in output.readline()
            assert fetch_text(home, port).startswith("Pulse is stopped")
            home.config.write_text(f"{CHECK}[web]\nport = {port}")
            wait_until(lambda: "job Not probed yet" in fetch_text(home, port))
        finally:
            process.send_signal(signal.SIGINT)
    assert process.returncode == 0


def test_web_alone_reports_used_port(configure, pulse):
    with socket.create_server(("127.0.0.1", 0)) as occupant:
        configure(f"[web]\nport = {occupant.getsockname()[1]}")
        result = pulse("web", timeout=60)
    assert result.returncode == 2 and "change it under [web]" in " ".join(result.stderr.split())


def test_disabled_page_imports_no_web_stack_and_writes_no_credentials(home, configure):
    configure("[web]\nenabled = false")
    code = """
import sys
from prefect_pulse.deployments.services.web import WebService
from prefect_pulse.models.common.home import Home
from prefect_pulse.tasks.runtime.context import Runtime
service = WebService(Runtime(Home.from_environment()))
service.start()
service.stop()
print(*sys.modules)
"""
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"prefect_pulse.web.app", "uvicorn", "starlette", "prometheus_client"} & set(modules)
    assert not (home.path / "web-login").exists()
