"""What `pulse deploy` stores, and what it rejects."""

from uuid import uuid4

import pytest
from prefect.client.schemas.objects import FlowRun

from prefect_pulse.deployments.local.daemon import PulseDaemon
from prefect_pulse.deployments.pool import placement
from prefect_pulse.deployments.pool.bootstrap import WorkerRunContext, load_worker_runtime
from prefect_pulse.deployments.pool.config_bundle import build_config_bundle
from prefect_pulse.deployments.pool.deploying import deploy_to_pool
from prefect_pulse.deployments.pool.secrets import save_secrets
from prefect_pulse.models.common.base import PulseError
from prefect_pulse.models.common.home import Home
from prefect_pulse.store import deployed_config
from prefect_pulse.tasks.config.resolved_config import ResolvedConfig
from prefect_pulse.tasks.orchestration.client import open_client
from prefect_pulse.tasks.runtime.context import Runtime

WITH_SECRETS = """
timezone = "Europe/Berlin"
watchdog_url = "https://watchdog.example/hidden-1"
quiet_hours = { start = 23:00:00, end = "7:00" }
[heartbeat]
[channels.ops]
type = "Slack"
channel = "C0123456"
[channels.push]
type = "apprise"
urls = ["json://127.0.0.1/hidden-2", { env = "PUSH_URL" }]
[checks.site]
type = "http"
url = "https://me:hidden-3@example.org/"
headers = { X-Door = "hidden-4" }
[checks.job]
type = "command"
command = ["job", "--token=hidden-5"]
environment = { PIN = "hidden-6" }
[checks.backup]
type = "ping"
every = "1d"
[collectors.mail]
type = "imap"
host = "mail.example.org"
username = "me"
password = "hidden-7"
[briefing]
channel = "ops"
"""
VARIABLES = {
    "PUSH_URL": "json://127.0.0.1/hidden-8",
    "SLACK_BOT_TOKEN": "xoxb-hidden-9",
    "ANTHROPIC_API_KEY": "hidden-10",
    "TELEGRAM_BOT_TOKEN": "unused-token",
}


@pytest.fixture
def bundle(configure, home, monkeypatch):
    (home.path / "heartbeat.md").write_text("Look at the pump.")
    with monkeypatch.context() as shell:
        for name, value in VARIABLES.items():
            shell.setenv(name, value)
        runtime = configure(WITH_SECRETS)
        runtime.resolved.validate_all()
        return runtime, *build_config_bundle(runtime.resolved, "pool")


def test_deployed_config_has_no_secrets_and_round_trips_with_them(bundle, tmp_path):
    runtime, deployed, secrets = bundle
    assert "hidden" not in deployed.model_dump_json()
    assert "TELEGRAM_BOT_TOKEN" not in secrets
    assert deployed.heartbeat_prompt == "Look at the pump."
    worker = ResolvedConfig(Home(tmp_path / "worker"), deployed.build_config(secrets))
    assert worker.checks == runtime.resolved.checks
    for key in ("timezone", "watchdog_url", "quiet_hours", "heartbeat"):
        assert getattr(worker.config, key) == getattr(runtime.config, key)
    assert worker.brain.api_key.get_secret_value() == "hidden-10"
    assert worker.get_channel("ops").token.get_secret_value() == "xoxb-hidden-9"
    assert worker.get_channel("push").urls == runtime.resolved.get_channel("push").urls
    assert worker.build_collector("mail").password.get_secret_value() == "hidden-7"


def test_commands_work_on_host_without_config_file_or_secrets(bundle, home, monkeypatch, pulse):
    runtime, deployed, _ = bundle
    with runtime.store.write_transaction() as db:
        deployed_config.save_deployed_config(db, deployed)
    monkeypatch.setenv("PULSE_DATABASE_URL", runtime.database_url or f"sqlite:///{home.database}")
    home.config.unlink()
    assert pulse("ping", "backup").returncode == 0
    assert "deployed to the work pool pool: main is waiting for its worker" in pulse("status").stdout
    assert "only workers can read the secret checks.site.url; run this on" in pulse("check").stderr
    with pytest.raises(PulseError, match="first `pulse deploy --withdraw`"):
        PulseDaemon(Runtime(home)).start()


def test_deploy_rejects_sqlite(home, monkeypatch):
    monkeypatch.delenv("PULSE_DATABASE_URL", raising=False)
    home.config.write_text("[checks]")
    with pytest.raises(PulseError, match=r"can't share SQLite: .* locks .* `pulse db copy URL`"):
        deploy_to_pool(Runtime(home), "pool")


@pytest.mark.parametrize(
    ("toml", "expected_error"),
    [
        ('[hosts.a]\nchecks = "dsik"', "hosts.a.checks: 'dsik' matches nothing.*disk"),
        ('[hosts.a]\nchecks = "d*"\n[hosts.b]\nchecks = "disk"', "the hosts a and b both list it"),
        ('[hosts.a]\ncollectors = "mail"', "'mail' matches nothing"),
        ("[hosts.Default]", "the queue that all hosts share"),
        ('[hosts."a/b"]', "a host's name has"),
        ('[hosts.a]\nsilent_after = "1s"', "at least 15s"),
        ('[checks.host-main]\ntype = "memory"', "this name is reserved"),
        ("[peers.friend]", "needs the hub"),
    ],
)
def test_validate_placement_rejects_invalid_config(configure, toml, expected_error):
    with pytest.raises(PulseError, match=expected_error):
        placement.validate_placement(configure(f'{toml}\n[checks.disk]\ntype = "disk"').resolved)


@pytest.fixture
def load_on_worker(prefect_api, configure, home, monkeypatch):
    """Return a function that deploys `toml`, and loads it as a worker does for a run in `queue`."""

    def load_runtime(toml, queue):
        runtime = configure(toml)
        deployed, secret_values = build_config_bundle(runtime.resolved, "pool")
        save_secrets(secret_values)
        with runtime.store.write_transaction() as db:
            deployed_config.save_deployed_config(db, deployed)
        monkeypatch.setenv("PULSE_DATABASE_URL", runtime.database_url or f"sqlite:///{home.database}")
        run = FlowRun(flow_id=uuid4(), work_queue_name=queue)
        with open_client() as client:
            return load_worker_runtime(WorkerRunContext(run, uuid4(), client))

    return load_runtime


@pytest.mark.parametrize("host", ["attic", ""])
def test_worker_rejects_run_of_another_host(load_on_worker, monkeypatch, host):
    monkeypatch.setenv("PULSE_HOST", host)
    with pytest.raises(PulseError, match=f"work queue 'barn' does not match PULSE_HOST='{host}'"):
        load_on_worker("[checks]\n[hosts.attic]\n[hosts.barn]", "barn")


@pytest.mark.parametrize(("hosts", "queue"), [("", "main"), ("[hosts.barn]", "barn")])
def test_worker_of_single_host_needs_no_host_variable(load_on_worker, hosts, queue):
    runtime = load_on_worker(f"[checks]\n{hosts}", queue)
    assert runtime.host == queue and runtime.has_vault


def test_pool_deployments_have_queues_and_loadable_flows(configure):
    toml = '[hosts.a]\n[hosts.b]\n[heartbeat]\n[curate]\n[modules.m]\n[tools.up]\ncommand = ["uptime"]'
    placed = placement.build_pool_deployments(configure(toml).resolved, "pool")
    queues = {name: placed[name].queue for name in ("pulse", "pulse-on-b", "heartbeat", "curate", "upkeep")}
    assert list(queues.values()) == ["default", "b", "a", "a", "default"]
    flows = {name: spec.load_flow().name for name, spec in placed.items()}
    assert [flows[name] for name in ("pulse", "pulse-on-a", "respond")] == ["pulse", "shift", "respond"]
