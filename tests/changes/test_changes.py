import os
import subprocess
import sys
import uuid
from datetime import UTC, datetime, timedelta

import pytest
from starlette.testclient import TestClient

from fakes.docker import FakeDocker
from fakes.systemd import FakeSystemd
from prefect_pulse.deployments.pause_state import StoreDeploymentControl
from prefect_pulse.models.checks.instances import Instance
from prefect_pulse.models.checks.readings import Reading, Status
from prefect_pulse.models.common.times import DAY, HOUR, get_utc_now
from prefect_pulse.models.common.token_files import ensure_token
from prefect_pulse.models.snapshots import packages
from prefect_pulse.models.snapshots.pulse_config import format_settings, summarize_edit
from prefect_pulse.store import changes
from prefect_pulse.tasks.changes import config_files, host
from prefect_pulse.tasks.changes.monitor import ChangeMonitor
from prefect_pulse.tasks.changes.scan import scan_changes
from prefect_pulse.tasks.checks import ProbeContext
from prefect_pulse.tasks.monitor.service import CheckService
from prefect_pulse.tasks.operations.changes import record_change
from prefect_pulse.tasks.operations.history import get_metric_history
from prefect_pulse.tasks.reloader import ConfigReloader
from prefect_pulse.web.app import WebApplication
from prefect_pulse.web.charts import build_timeline
from support.polling import wait_until


@pytest.fixture(autouse=True)
def host_directory(tmp_path, monkeypatch):
    """Replace the host's boot id and package logs with files in `tmp_path`."""
    (tmp_path / "boot_id").write_text("first-boot")
    monkeypatch.setattr(host, "BOOT_ID_FILE", tmp_path / "boot_id")
    for name, log in packages.PACKAGE_LOGS.items():
        monkeypatch.setitem(packages.PACKAGE_LOGS, name, log._replace(path=tmp_path / f"{name}.log"))
    return tmp_path


@pytest.fixture
def config_directory(home):
    (directory := home.path / "etc").mkdir()
    return directory


def build_check_table(name, *patterns):
    return f'[checks.{name}]\ntype = "file"\npath = "pulse.toml"\nconfig_files = {list(patterns)}\n'


def list_changes(runtime, checks=None):
    with runtime.store.read_transaction() as db:
        return changes.list_changes(db, datetime(2000, 1, 1, tzinfo=UTC), get_utc_now() + DAY, checks)


def scan_summaries(runtime):
    """Scan, and return the summaries of the new changes with relative paths."""
    known = list_changes(runtime)
    scan_changes(runtime, runtime.resolved.checks)
    added = (change for change in list_changes(runtime) if change not in known)
    return sorted(change.summary.replace(f"{runtime.home.path}/etc/", "") for change in added)


def dump_stored_text(runtime):
    with runtime.store.read_transaction() as db:
        return repr([changes.FILE_TEXTS.get_all(db), changes.PULSE_SETTINGS.get(db), list_changes(runtime)])


def test_edit_is_recorded_once_for_all_its_checks_across_restarts(configure, config_directory, caplog):
    toml = build_check_table("web", "etc/**") + build_check_table("api", "etc") + build_check_table("db")
    file = config_directory / "nginx.conf"
    file.write_text("server {\n  proxy_pass http://127.0.0.1:8000;\n}\n")
    assert scan_summaries(configure(toml)) == []
    file.write_text(file.read_text())
    assert scan_summaries(configure(toml)) == []
    file.write_text(file.read_text().replace("8000", "8001"))
    runtime = configure(toml)
    assert scan_summaries(runtime) == ["nginx.conf was edited: + proxy_pass http://127.0.0.1:8001;"]
    assert scan_summaries(runtime) == []
    (change,) = list_changes(runtime)
    assert change.checks == ("api", "web")
    assert "-  proxy_pass http://127.0.0.1:8000;" in change.detail
    assert list_changes(runtime, ["db"]) == []
    assert not caplog.records


def test_creation_deletion_and_permissions_are_changes(configure, config_directory):
    runtime, file = configure(build_check_table("web", "etc/*")), config_directory / "site.conf"
    os.mkfifo(config_directory / "pipe")
    (config_directory / "dangling").symlink_to("missing")
    scan_summaries(runtime)
    file.write_text("listen 80;\n")
    assert scan_summaries(runtime) == ["site.conf was created"]
    file.chmod(0o400)
    assert "has new permissions" in scan_summaries(runtime)[0]
    file.unlink()
    assert scan_summaries(runtime) == ["site.conf was deleted"]
    assert "listen 80" not in dump_stored_text(runtime).partition("Change(")[0]


@pytest.mark.parametrize(
    ("name", "template", "expected"),
    [
        ("app.ini", "port = 1\npassword = {}\n", "was edited: only masked values or whitespace differ"),
        ("redis.conf", "port 1\nrequirepass {}\n", "was edited: only masked values or whitespace differ"),
        ("msmtprc", "port 1\npassword {}\n", "was edited: only masked values or whitespace differ"),
        ("htpasswd", "ann:{}\nbob:x\n", "changed"),
        ("tls.key", "a\n{}\n", "changed"),
        ("bundle.conf", "-----BEGIN PRIVATE KEY-----\n{}\n-----END PRIVATE KEY-----\n", "changed"),
        ("database", "{}\n", "changed"),
        ("large.conf", "a b\n" * 40_000 + "{}", "changed"),
    ],
    ids=lambda value: value[:12],
)
def test_secrets_are_never_stored(configure, config_directory, name, template, expected):
    runtime = configure(build_check_table("web", "etc/*"))
    (config_directory / name).write_text(template.format("hunterfirst"))
    scan_summaries(runtime)
    (config_directory / name).write_text(template.format("huntersecond"))
    assert scan_summaries(runtime) == [f"{name} {expected}"]
    assert "hunter" not in dump_stored_text(runtime)


def test_diffs_and_file_counts_are_bounded(configure, config_directory, monkeypatch):
    monkeypatch.setattr(config_files, "MAX_FILES", 25)
    runtime = configure(build_check_table("web", "etc/*"))
    for line_count in (2, 500):
        for index in range(30):
            (config_directory / f"{index:02}.conf").write_text("worker on\n" * line_count)
        summaries = scan_summaries(runtime)
    assert len(summaries) == 21
    assert "5 more configuration files changed" in summaries
    assert max(change.detail.count("\n") for change in list_changes(runtime)) <= 40


def test_unchanged_files_are_not_read_and_unused_snapshots_are_deleted(
    configure, config_directory, monkeypatch
):
    (config_directory / "site.conf").write_text("listen 80;\n")
    runtime = configure(build_check_table("web", "etc/*"))
    scan_summaries(runtime)
    with monkeypatch.context() as patch:
        patch.delattr(config_files, "_read_version")
        config_files.scan_config_files(runtime, ["web"], get_utc_now())
    config_files.prune_snapshots(runtime := configure(build_check_table("web")))
    assert "listen" not in dump_stored_text(runtime)


def test_pulse_toml_edit_lists_settings_without_secrets(configure):
    def reload_config(toml):
        reloader = ConfigReloader(runtime := configure(toml))
        reloader.poll_config()
        return runtime

    toml = build_check_table("web")
    reload_config(toml)
    assert list_changes(reload_config(f"# A comment\n{toml}")) == []
    runtime = reload_config(f'watchdog_url = "http://127.0.0.1:1/hunter"\n{toml}every = "5s"')
    assert [change.summary for change in list_changes(runtime)] == [
        'pulse.toml was edited: + checks.web.every = "5s"'
    ]
    assert "hunter" not in dump_stored_text(runtime)


def test_pulse_toml_edit_names_added_and_removed_tables():
    check = {"type": "file", "path": "a", "every": "5s"}
    old = format_settings({"checks": {"kept": check, "old": check}})
    added = {"nas.lan": check, "web": check}
    assert summarize_edit(old, format_settings({"checks": {"kept": check, "old": check} | added})) == (
        "added [checks.nas.lan] and 1 more"
    )
    assert summarize_edit(old, format_settings({"checks": {"kept": check | {"path": "b"}}})) == (
        '+ checks.kept.path = "b"; removed [checks.old]'
    )


def test_reboot_is_recorded_once(configure, host_directory):
    runtime = configure("[checks]")
    assert scan_summaries(runtime) == []
    (host_directory / "boot_id").write_text("second-boot")
    assert scan_summaries(runtime) == ["Rebooted"]
    assert scan_summaries(runtime) == []


def test_reboot_of_worker_concerns_only_its_checks(configure, host_directory):
    hosts = '[hosts.nas]\nchecks = ["web"]\n[hosts.attic]\nchecks = ["db"]\n'
    runtime = configure(build_check_table("web") + build_check_table("db") + hosts)
    for runtime.host, boot_id in [("nas", "a"), ("attic", "b"), ("nas", "c"), ("attic", "b")]:
        (host_directory / "boot_id").write_text(boot_id)
        scan_summaries(runtime)
    assert [(change.summary, change.checks) for change in list_changes(runtime)] == [
        ("nas: Rebooted", ("web",))
    ]


@pytest.mark.parametrize(
    ("manager", "line", "expected"),
    [
        ("dpkg", "2027-01-08 09:00:00 upgrade nginx:amd64 1.2-1 1.3-1", "upgrade nginx 1.2-1 → 1.3-1"),
        ("dpkg", "2027-01-08 09:00:00 install nginx:amd64 <none> 1.3-1", "install nginx 1.3-1"),
        (
            "dnf",
            "2027-01-08T09:00:00Z SUBDEBUG Upgrade: nginx-1:1.3-1.x86_64",
            "upgrade nginx 1:1.3-1.x86_64",
        ),
        ("yum", "Jan 08 09:00:00 Updated: 1:nginx-1.3-1.x86_64", "updated nginx 1.3-1.x86_64"),
        (
            "pacman",
            "[2027-01-08T09:00:00+0000] [ALPM] upgraded nginx (1.2 -> 1.3)",
            "upgraded nginx 1.2 → 1.3",
        ),
        ("apk", "(1/2) Upgrading nginx (1.2-r0 -> 1.3-r0)", "upgrading nginx 1.2-r0 → 1.3-r0"),
    ],
)
def test_package_operations_are_read_across_a_rotation(configure, host_directory, manager, line, expected):
    runtime, log = configure("[checks]"), host_directory / f"{manager}.log"
    log.write_text(line.replace("nginx", "curl") + "\n")
    assert scan_summaries(runtime) == []
    log.write_text(f"{log.read_text()}{line}\n")
    log.rename(f"{log}.1")
    log.write_text("2027-01-08 09:00:01 status installed man-db:amd64 2.13\n")
    assert scan_summaries(runtime) == ["1 package changed: nginx"]
    assert list_changes(runtime)[0].detail == expected
    assert scan_summaries(runtime) == []


def probe_instances(runtime):
    """Probe with a new monitor, as after a restart of Pulse. Return the summaries of all changes."""
    monitor, probe = ChangeMonitor(runtime), ProbeContext("it", get_utc_now(), runtime.home, runtime.store)
    monitor.add_reading("it", runtime.resolved.checks["it"].run_probe(probe))
    monitor.record_restarts()
    return [change.summary for change in list_changes(runtime)]


def test_check_service_records_process_restart(configure):
    marker = uuid.uuid4().hex[:8]
    runtime = configure(f'[checks.it]\ntype = "process"\nmatches = "{marker}"')
    for _ in range(2):
        command = [sys.executable, "-IS", "-c", "input()", marker]
        with subprocess.Popen(command, stdin=subprocess.PIPE) as process:
            CheckService(runtime).run_once()
            CheckService(runtime).run_once()
            process.communicate(b"\n")
    wait_until(lambda: list_changes(runtime))
    assert [change.summary for change in list_changes(runtime)] == [f"Process /{marker}/ was restarted"]


def test_replaced_worker_is_no_restart(configure, now):
    monitor = ChangeMonitor(runtime := configure("[checks]"))
    for oldest, newest in [(0, 1), (0, 5), (3, 6), (5, 7)]:
        instance = Instance(
            id=str(oldest), started_at=now + oldest * HOUR, last_started_at=now + newest * HOUR
        )
        monitor.add_reading("it", Reading(status=Status.OK, message="", instances={"pool": instance}))
    monitor.record_restarts()
    assert list_changes(runtime) == []


def test_container_restart_and_new_image(configure):
    with FakeDocker() as docker:
        runtime = configure(f'[checks.it]\ntype = "docker"\nhost = "{docker.url}"')
        container = docker.add_container("shop", restart="always")
        container["Image"] = "sha256:aaa"
        assert probe_instances(runtime) == probe_instances(runtime) == []
        docker.crash_container(container)
        assert probe_instances(runtime) == ["Container shop was restarted"]
        docker.now += HOUR
        docker.crash_container(container)
        container["Image"] = "sha256:bbb"
        assert probe_instances(runtime)[1:] == [
            "Container shop runs a new image: shop:latest (aaa) → shop:latest (bbb)"
        ]


def test_unit_restart(configure, tmp_path, monkeypatch):
    runtime, systemd = (
        configure('[checks.it]\ntype = "systemd"\nunits = "shop"'),
        FakeSystemd(tmp_path / "bin"),
    )
    monkeypatch.setenv("PATH", str(systemd.directory))
    systemd.add_unit("shop.service")
    assert probe_instances(runtime) == probe_instances(runtime) == []
    systemd.crash_unit("shop.service")
    assert probe_instances(runtime) == ["Unit shop.service was restarted"]


def test_change_command(configure, pulse):
    runtime = configure(build_check_table("web"))
    result = pulse("change", "deploy v2\nFix the cart", "--check", "web")
    assert (result.returncode, result.stdout) == (0, "Recorded a change of web: deploy v2\n")
    (change,) = list_changes(runtime)
    assert (change.summary, change.detail, change.checks) == ("deploy v2", "Fix the cart", ("web",))


def test_http_token_only_records_changes(configure):
    runtime = configure(build_check_table("web"))
    client = TestClient(
        WebApplication(runtime, StoreDeploymentControl(runtime)).serve_asgi, "http://127.0.0.1:4280"
    )

    def build_headers(token_file):
        return {"Authorization": f"Bearer {ensure_token(runtime.home, token_file)}"}

    def post_change(token_file="changes-token", **form):
        return client.post("/api/changes", data=form, headers=build_headers(token_file)).status_code

    assert post_change("metrics-token", text="deploy") == 401
    assert [post_change(), post_change(text=" "), post_change(text="deploy", check="wev")] == [400] * 3
    assert post_change(text="deploy v2", check="web") == 201
    assert [change.summary for change in list_changes(runtime)] == ["deploy v2"]
    for path in ("/", "/metrics"):
        assert client.get(path, headers=build_headers("changes-token")).status_code == 401


def test_charts_mark_the_changes_of_their_check(configure, now):
    runtime = configure(build_check_table("web") + build_check_table("db"))
    for text, checks in [("deploy web", ["web"]), ("deploy db", ["db"]), ("new switch", [])]:
        record_change(runtime, text, checks, now - timedelta(minutes=30))
    timeline = build_timeline(get_metric_history(runtime, "web", HOUR, now), [], UTC)
    assert [(mark.x, mark.label[18:]) for mark in timeline.changes] == [
        (500, "deploy web"),
        (500, "new switch"),
    ]
