import os
import subprocess
import sys
import tempfile
from datetime import UTC, datetime

import pytest
from hypothesis import settings

# Set before anything imports Prefect: no telemetry, no real keys, and none of the developer's settings.
# HOME is a temporary directory too, so that no test can read or clean the real caches and transcripts.
_PULSE_PREFIXES = ("PREFECT_", "PULSE_", "ANTHROPIC_", "OPENAI_", "SLACK_", "TELEGRAM_")
_TOOL_PREFIXES = ("XDG_", "HOMEBREW_", "NPM_CONFIG_", "PIP_CACHE_", "PLAYWRIGHT_BROWSERS_", "CLAUDE_")
for name in list(os.environ):
    if name.upper().startswith(_PULSE_PREFIXES + _TOOL_PREFIXES) or name.upper().endswith("_PROXY"):
        del os.environ[name]
_user_home = tempfile.TemporaryDirectory(prefix="pulse-tests-user-")
_pulse_home = tempfile.TemporaryDirectory(prefix="pulse-tests-")
os.environ.update(
    HOME=_user_home.name,
    PULSE_HOME=_pulse_home.name,
    PREFECT_HOME=f"{_pulse_home.name}/prefect",
    DO_NOT_TRACK="1",
    PREFECT_SERVER_ANALYTICS_ENABLED="false",
    PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY="false",
    PREFECT_TELEMETRY_ENABLE_RESOURCE_METRICS="false",
)

from prefect_pulse.deployments.server.supervisor import ServerSupervisor  # noqa: E402
from prefect_pulse.models.common.home import Home  # noqa: E402
from prefect_pulse.store import Store  # noqa: E402
from prefect_pulse.tasks.orchestration.environment import Endpoint  # noqa: E402
from prefect_pulse.tasks.runtime.context import Runtime  # noqa: E402
from support.database_templates import ensure_database, ensure_prefect_database, get_database_url  # noqa: E402
from support.polling import find_free_port, wait_until  # noqa: E402

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """Start the files that run servers first, so that no worker is left with one at the end."""
    slow_modules = {
        item.module
        for item in items
        if "prefect_api" in item.fixturenames or hasattr(item.module, "PulseProcess")
    }
    items.sort(key=lambda item: item.module not in slow_modules)


@pytest.fixture(autouse=True)
def hardware_root(tmp_path, monkeypatch):
    """Hide this machine's disks and sensors, which would add default checks. Return their empty root."""
    monkeypatch.setattr("prefect_pulse.tasks.checks.hardware.ROOT", tmp_path / "hardware")
    return tmp_path / "hardware"


@pytest.fixture
def now():
    return datetime(2027, 1, 4, 10, 0, tzinfo=UTC)


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("PULSE_HOME", str(tmp_path / "home"))
    home = Home.from_environment()
    home.create_directory()
    if url := get_database_url(home):
        monkeypatch.setenv("PULSE_DATABASE_URL", url)
    return home


@pytest.fixture
def store(home):
    ensure_database(home)
    store = Store.open_and_migrate(home, get_database_url(home))
    yield store
    store.close()


@pytest.fixture
def configure(home):
    """Return a function that writes pulse.toml and returns its `Runtime`."""
    runtimes = []

    def load_runtime(toml=""):
        ensure_database(home)
        home.config.write_text(toml)
        runtimes.append(Runtime(home).set_current())
        return runtimes[-1]

    yield load_runtime
    for runtime in runtimes:
        runtime.store.close()


@pytest.fixture
def pulse(home):
    """Return a function that runs the `pulse` command in this test's home."""

    def run_pulse(*arguments, timeout=120, **options):
        command = [sys.executable, "-m", "prefect_pulse", *map(str, arguments)]
        environment = os.environ | {"COLUMNS": "200"}
        return subprocess.run(
            command,
            capture_output=True,
            text=True,
            timeout=timeout,
            cwd=home.path,
            env=environment,
            **options,
        )

    return run_pulse


@pytest.fixture(scope="session")
def prefect_api(tmp_path_factory):
    """Start one real Prefect server for this process. Yield the list of its change notifications."""
    from prefect.settings import PREFECT_API_AUTH_STRING, PREFECT_API_URL, temporary_settings

    from prefect_pulse.tasks.orchestration.patches import flush_api_queues

    home = Home(tmp_path_factory.mktemp("prefect"))
    ensure_prefect_database(home)
    endpoint = Endpoint.from_local_port(home, find_free_port())
    change_notifications = []
    server = ServerSupervisor(home, endpoint, lambda: change_notifications.append("changed"))
    server.start()
    wait_until(server.is_healthy, 180)
    with temporary_settings({PREFECT_API_URL: endpoint.url, PREFECT_API_AUTH_STRING: endpoint.auth}):
        yield change_notifications
        flush_api_queues(5)
    server.stop()


@pytest.fixture
def simulate(configure, now):
    from support.simulation import Simulation

    return lambda toml: Simulation(configure(f'timezone = "UTC"\n{toml}'), now)
