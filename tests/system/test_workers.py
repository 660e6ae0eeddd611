"""A real Prefect server, a real PostgreSQL and two real process workers, each with a home of its own."""

import re
from datetime import datetime
from itertools import permutations
from pathlib import Path

import pytest

from fakes.anthropic import FakeAnthropic, build_tool_reply
from fakes.slack import FakeSlack
from prefect_pulse.models.common.times import MINUTE, get_utc_now
from prefect_pulse.store import deployed_config, pause_state
from prefect_pulse.store.checks import states
from prefect_pulse.store.database import named_leases
from prefect_pulse.store.signals import queue
from support.polling import wait_until
from support.postgres_server import PostgresServer
from support.worker_pool import WorkerPool

HOSTS = """
timezone = "UTC"
[hosts.attic]
[hosts.barn]
checks = "barn-*"
modules = "papers"
collectors = "notes"

[checks.attic-flag]
type = "file"
path = "flag"
every = "1s"
[checks.barn-log]
type = "log"
path = "app.log"
every = "1s"

[modules.papers]
watch_directories = ["inbox"]
default_threshold = 1
[collectors.notes]
type = "markdown"
path = "notes.md"
"""
TASK = '[tasks.yearly]\ncron = "0 0 1 1 *"\nprompt = "How was the year?"\n'


@pytest.fixture
def pool(tmp_path):
    with PostgresServer(durable=False) as postgres, WorkerPool(tmp_path, postgres.create_database()) as pool:
        yield pool
        print(pool.output)


@pytest.fixture
def fakes():
    with FakeSlack(burst=20) as slack, FakeAnthropic() as llm:
        yield slack, llm


@pytest.mark.timeout(420)
def test_two_workers_share_monitoring_and_notify_once(pool, fakes):
    slack, llm = fakes
    attic, barn, file = (
        pool.ensure_home("attic"),
        pool.ensure_home("barn"),
        pool.ensure_home("laptop") / "pulse.toml",
    )
    toml = f'{HOSTS}[brain]\nbase_url = "{llm.url}"\n{slack.to_toml(allowed_users=[slack.user])}'
    file.write_text(toml + TASK)
    (attic / "flag").touch()
    (barn / "app.log").touch()
    (barn / "inbox").mkdir()
    (barn / "notes.md").write_text(f"- [ ] Fix the fence due:{get_utc_now():%F}\n")

    def find_messages(substring):
        return [text for text in slack.get_texts() if substring in text]

    def get_statuses():
        return {name: state.reading.status for name, state in pool.read_store(states.get_states).items()}

    # Only the laptop has the file and the keys.
    deploy_output = pool.run_module(
        "laptop", "prefect_pulse", "deploy", "--pool", "pulse", ANTHROPIC_API_KEY=llm.key
    )
    assert "PULSE_HOST=barn prefect worker start --pool pulse -q barn -q default" in deploy_output
    queues = {name: deployment["work_queue_name"] for name, deployment in pool.list_deployments().items()}
    assert (queues["pulse-on-barn"], queues["briefing"], queues["yearly"]) == ("barn", "attic", "default")
    stored = pool.read_store(deployed_config.get_deployed_config).model_dump_json()
    assert not any(secret in stored for secret in (slack.token, slack.app_token, llm.key))
    for host in ("attic", "barn"):
        pool.start_worker(host, PREFECT_WORKER_QUERY_SECONDS="1")
    wait_until(
        lambda: get_statuses().get("barn-log") == get_statuses().get("attic-flag") == "ok", 120, "both hosts"
    )

    # An alert on barn is diagnosed there, with a tool that only that host offers.
    llm.queue_replies(build_tool_reply(("log_context", {"check": "barn-log"})), "The pump has stopped.")
    with (barn / "app.log").open("a") as log:
        print("2027-01-04 10:00:01 ERROR no water", file=log)
    [alert] = wait_until(lambda: find_messages("The pump has stopped."), 60, "the diagnosis")
    assert "no water" in alert and "barn · " in alert
    assert len(llm.calls) == 2
    assert "Recent log patterns" in llm.calls[1]["messages"][-1]["content"][0]["content"]

    # Its directory is watched there too.
    (barn / "inbox" / "invoice.txt").write_text("Please pay.")
    [queued] = wait_until(lambda: pool.read_store(queue.list_latest, 5), 60, "the signal")
    assert queued.signal.location == str(barn / "inbox" / "invoice.txt")

    # The chat has one owner, and a pause from there reaches Prefect.
    wait_until(lambda: slack.connected)
    assert len(slack.socket.connections) == 1
    slack.send_message("@pulse pause upkeep")
    wait_until(lambda: pool.list_deployments()["upkeep"]["paused"], 60, "the pause")

    # The briefing runs on attic, which has the vault, and its collector runs on barn.
    run_output = pool.run_module("laptop", "prefect_pulse", "run", "briefing")
    assert "briefing: Sent" in run_output
    assert "Fix the fence" in next((attic / "vault/Agents/notes/windows").iterdir()).read_text()
    assert not (barn / "vault").exists()

    # A second deploy, with Prefect's own command, keeps the pause, and the monitor runs apply it.
    toml = re.sub(r"\[hosts\.\w+]\n", r'\g<0>silent_after = "30s"\n', toml)
    file.write_text(f'{toml}[checks.barn-new]\ntype = "file"\npath = "notes.md"\nevery = "1s"\n')
    before, root = pool.list_deployments()["pulse"], Path(__file__).parents[2]
    pool.run_module(
        "laptop", "prefect", "--no-prompt", "deploy", "--all", cwd=root, ANTHROPIC_API_KEY=llm.key
    )
    after = pool.list_deployments()
    assert after["upkeep"]["paused"] and pool.read_store(pause_state.list_paused) == ["upkeep"]
    assert "yearly" not in after
    assert [after["pulse"][key] for key in ("version", "tags")] == [
        before[key] for key in ("version", "tags")
    ]
    assert after["pulse"]["schedules"][0]["schedule"] == before["schedules"][0]["schedule"]
    wait_until(lambda: get_statuses().get("barn-new") == "ok", 60, "the new check")

    # The leader dies. Its failover run is scheduled, and the other host becomes the leader and alerts.
    leader = pool.read_store(named_leases.get_lease, named_leases.LEADER_LEASE).holder
    [[dead, survivor]] = [
        pair
        for pair in permutations(pool.workers)
        if [run["id"] for run in pool.list_runs(f"pulse-on-{pair[0]}", "RUNNING")] == [leader]
    ]
    pool.kill_worker(dead)
    [failover_run] = pool.list_runs(f"pulse-on-{dead}", "SCHEDULED")
    assert datetime.fromisoformat(failover_run["next_scheduled_start_time"]) < get_utc_now() + 1.5 * MINUTE
    assert f"{survivor} is monitoring" in pool.run_module(survivor, "prefect_pulse", "status")
    wait_until(lambda: find_messages(f"{dead} has not reported"), 90, "the liveness alert")
    wait_until(lambda: len(slack.socket.connections) == 1, description="the chat's new owner")
    substrings = (alert.partition("\n")[0], "Fix the fence", "upkeep is now paused", "has not reported")
    assert [len(find_messages(substring)) for substring in substrings] == [1, 1, 1, 1]


@pytest.mark.timeout(300)
def test_single_host_needs_no_variable_publishes_incident_and_replaces_deleted_run(pool):
    def list_incident_states():
        runs = pool.post_json("/flow_runs/filter", {"flow_runs": {"tags": {"all_": ["pulse-incident"]}}})
        return [run["state_name"] for run in runs]

    toml = '[checks.flag]\ntype = "file"\npath = "flag"\nevery = "1s"'
    (pool.ensure_home("laptop") / "pulse.toml").write_text(toml)
    pool.run_module("laptop", "prefect_pulse", "deploy", "--pool", "pulse")
    pool.start_worker("main", PULSE_HOST="", PREFECT_WORKER_QUERY_SECONDS="1")
    wait_until(lambda: list_incident_states() == ["Incident"], 120, "the incident's run")

    [deleted] = pool.list_runs("pulse-on-main", "RUNNING")
    wait_until(lambda: pool.http.delete(f"/flow_runs/{deleted['id']}").is_success)
    wait_until(lambda: pool.list_runs("pulse-on-main", "RUNNING"), 60, "the next monitor run")
    (pool.ensure_home("main") / "flag").touch()
    wait_until(lambda: list_incident_states() == ["Resolved"], 120, "the recovery")
