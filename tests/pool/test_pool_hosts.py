"""Two hosts that share a database, without Prefect."""

import threading
from datetime import timedelta

import pytest

from prefect_pulse.deployments.pool.host_services import ConditionalServiceGroup
from prefect_pulse.deployments.pool.lease_renewer import LeaseRenewer
from prefect_pulse.deployments.pool.remote_requests import RemoteRequestHandler
from prefect_pulse.flows.briefing import run_briefing
from prefect_pulse.models.alerts.alert import Alert
from prefect_pulse.models.checks.readings import Reading, Status
from prefect_pulse.models.common.times import get_utc_now
from prefect_pulse.models.incidents.incident import CheckState, Transition
from prefect_pulse.models.signals.file_changes import FileVersion
from prefect_pulse.store import alerts
from prefect_pulse.store.brain import diagnosis_requests
from prefect_pulse.store.checks import states
from prefect_pulse.store.database import named_leases
from prefect_pulse.store.database.key_value import StateMap
from prefect_pulse.store.notifications import outbox
from prefect_pulse.store.signals import files
from prefect_pulse.tasks.brain.check_tools import build_all_tools
from prefect_pulse.tasks.brain.diagnosis import run_diagnosis
from prefect_pulse.tasks.briefing.run import create_context
from prefect_pulse.tasks.checks import ProbeContext
from prefect_pulse.tasks.monitor.probe import probe_all
from prefect_pulse.tasks.operations.why import explain_name
from prefect_pulse.tasks.pool import build_liveness_checks, filter_local_requests, get_local_checks
from prefect_pulse.tasks.triage import run_triage
from support.polling import wait_until

TOML = """
[hosts.attic]
[hosts.barn]
checks = "barn-*"
collectors = "notes"
[checks.flag]
type = "file"
path = "pulse.toml"
[checks.barn-memory]
type = "memory"
[collectors.notes]
type = "markdown"
path = "notes.md"
"""


@pytest.fixture
def hosts(configure):
    attic, barn = configure(TOML), configure(TOML)
    attic.host, barn.host = "attic", "barn"
    return attic, barn


def renew_host_lease(runtime, age=timedelta()):
    with runtime.store.write_transaction() as db:
        StateMap("", dict).put(
            db,
            f"lease/{named_leases.get_host_lease_name(runtime.host)}",
            {"holder": "monitor-run", "at": get_utc_now() - age},
        )


def test_single_machine_runs_checks_of_all_hosts(configure):
    assert list(get_local_checks(configure(TOML))) == ["flag", "barn-memory"]


def test_host_does_not_probe_or_inspect_remote_checks(hosts):
    attic, barn = hosts
    assert (list(get_local_checks(attic)), list(get_local_checks(barn))) == (["flag"], ["barn-memory"])
    flag, memory = (result.reading for result in probe_all(attic, attic.resolved.checks))
    assert (flag.status, memory.message) == (Status.OK, "its host barn has sent no recent reading")
    assert ["top_processes" in [tool.name for tool in build_all_tools(host)] for host in hosts] == [
        False,
        True,
    ]


def test_diagnosis_stays_on_owner_host_until_its_lease_expires(hosts):
    attic, barn = hosts
    with attic.store.write_transaction() as db:
        for name in ("flag", "barn-memory"):
            fields = {"transition": Transition.OPENED, "severity": Status.ERROR, "raised_at": get_utc_now()}
            alerts.add_alert(
                db, Alert(key=name, check=name, summary="It fails.", needs_diagnosis=True, **fields)
            )
    run_triage(attic, wait_for_batch=False)
    renew_host_lease(attic)
    renew_host_lease(barn)
    with attic.store.read_transaction() as db:
        footers = {
            notification.checks: notification.message.footer.split(" · ")[0]
            for notification in outbox.list_pending(db)
        }
        pending_ids = diagnosis_requests.list_unclaimed_ids(db, get_utc_now())
        [local_id], [remote_id] = (filter_local_requests(host, db, pending_ids) for host in hosts)
    assert footers == {("flag",): "attic", ("barn-memory",): "barn"}
    assert local_id != remote_id
    assert run_diagnosis(attic, remote_id) is None
    renew_host_lease(barn, age=named_leases.LEASE_DURATION)
    assert run_diagnosis(attic, remote_id)


@pytest.mark.parametrize(("minutes", "status"), [(0, Status.OK), (2, Status.OK), (4, Status.ERROR)])
def test_liveness_check_fails_only_after_failover_delay(hosts, minutes, status):
    attic, barn = hosts
    renew_host_lease(barn, age=timedelta(minutes=minutes))
    check = build_liveness_checks(attic.config)["host-barn"]
    assert check.run_probe(ProbeContext("host-barn", get_utc_now(), attic.home, attic.store)).status is status


def test_why_resolves_host_name_to_liveness_check(hosts):
    attic, _ = hosts
    with attic.store.write_transaction() as db:
        reading = Reading(status=Status.ERROR, message="barn has not reported")
        times = {"every": timedelta(minutes=1), "checked_at": get_utc_now(), "since": get_utc_now()}
        states.save_states(db, [CheckState(name="host-barn", type="host", reading=reading, **times)])
    assert "barn has not reported" in str(
        explain_name(attic, "barn", get_utc_now(), deployments=[], last=5).reasons
    )


def test_lease_is_exclusive_until_released_or_expired(store):
    first, second = (LeaseRenewer(store, "leader", name) for name in ("first", "second"))
    assert (first.try_acquire(), second.try_acquire(), first.try_acquire()) == (True, False, True)
    assert (first.is_held, second.is_held) == (True, False)
    second.stop()
    assert not second.try_acquire()
    first.stop()
    assert second.try_acquire()
    with store.write_transaction() as db:
        StateMap("", dict).put(
            db, "lease/leader", {"holder": "second", "at": get_utc_now() - named_leases.LEASE_DURATION}
        )
    assert (first.try_acquire(), second.try_acquire(), second.is_held_by_other) == (True, False, True)


def test_conditional_group_restarts_when_condition_changes():
    calls = []

    class FakeService:
        def start(self):
            calls.append("start")

        def stop(self):
            calls.append("stop")

    group = ConditionalServiceGroup(lambda: [FakeService()])
    for condition in (False, "one", "one", "two", False, None):
        group.set_condition(condition)
    assert calls == ["start", "stop", "start", "stop"]


def test_file_versions_are_stored_per_host(store):
    versions = {"attic": FileVersion(1, 1, 7), "barn": FileVersion(2, 2, 7)}
    with store.write_transaction() as db:
        for host, version in versions.items():
            files.save_versions(db, {"/inbox/a": version}, host)
        assert files.find_by_inodes(db, [7], 10, "barn") == {"/inbox/a": versions["barn"]}
        files.save_versions(db, {"/inbox/a": None}, "barn")
        assert [files.list_paths_below(db, "/inbox", "", 10, host) for host in versions] == [["/inbox/a"], []]
        assert files.get_versions(db, ["/inbox/a"], "attic") == {"/inbox/a": versions["attic"]}


def test_briefing_runs_remote_collector_or_reports_offline_host(hosts):
    attic, barn = hosts
    (barn.home.path / "notes.md").write_text("- [ ] Fix the fence, due 2020-01-01\n")
    assert "its host barn did not respond" in run_briefing(create_context(attic)).markdown

    renew_host_lease(barn)
    requests, results = RemoteRequestHandler(barn, "barn", threading.Event()), []
    briefing = threading.Thread(target=lambda: results.append(run_briefing(create_context(attic))))
    briefing.start()
    wait_until(lambda: requests.run_iteration() and not briefing.is_alive())
    assert [line.split(",")[0] for line in results[0].markdown.splitlines() if line[:2] == "- "] == [
        "- Fix the fence"
    ]
