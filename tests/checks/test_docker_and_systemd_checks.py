from dataclasses import replace

import pytest

from fakes.docker import FakeDocker
from fakes.server import FakeServer, Response
from fakes.systemd import FakeSystemd
from prefect_pulse.models.common.base import PulseError
from prefect_pulse.models.common.times import MINUTE, SECOND
from support.check_helpers import build_check, get_config_error, probe_fixture  # noqa: F401


@pytest.fixture
def docker(monkeypatch, now):
    with FakeDocker() as docker:
        docker.now = now
        monkeypatch.setenv("DOCKER_HOST", docker.url)
        monkeypatch.delenv("DOCKER_TLS_VERIFY", raising=False)
        yield docker


@pytest.fixture
def systemd(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    return FakeSystemd(tmp_path / "bin")


def test_docker_ignores_cleanly_stopped_containers(probe, docker):
    docker.add_container("web", health="healthy")
    docker.add_container("new", health="starting")
    docker.add_container("asleep", "paused")
    docker.stop_container(docker.add_container("slow"))
    docker.add_container("long-ago", "exited", code=137, restart="unless-stopped")
    for code in (0, 143):
        docker.add_container(f"stopped-{code}", "exited", code=code)
    assert build_check("docker").run_probe(probe).message == "2 containers running, none failing"


def test_docker_fails_on_unhealthy_restarting_or_crashed_container(probe, docker):
    docker.add_container("api", health="unhealthy")
    docker.add_container("db", "exited", code=137, oom=True)
    docker.add_container("job", "exited", code=1)
    docker.add_container("loop", "restarting", code=2)
    docker.add_container("test-1", "exited", code=1)
    reading = build_check("docker", ignore="test-*").run_probe(probe)
    assert (reading.status, reading.parts) == ("critical", ("api", "db", "job", "loop"))
    assert (
        reading.cause == "api is unhealthy, db ran out of memory, job crashed with exit 1, loop is restarting"
    )
    assert reading.data["unhealthy_count"] == 1


def test_named_containers_must_exist_and_run(probe, docker):
    docker.add_container("shop-web-1", service="web")
    docker.add_container("postgres", "exited")
    docker.add_container("other", "exited", code=1)
    assert build_check("docker", containers="web").run_probe(probe).status == "ok"
    reading = build_check("docker", containers=["web", "postgres", "postgress"]).run_probe(probe)
    assert reading.parts == ("postgres", "postgress")
    assert "postgress does not exist; did you mean 'postgres'?" in reading.message


def test_docker_daemon_outage_is_critical_and_missing_socket_is_unknown(probe, docker):
    assert build_check("docker", host="absent/docker.sock").run_probe(probe).cause == "no socket"
    assert build_check("docker").run_probe(probe).status == "ok"
    docker.outage = Response({"message": "layer store is broken"}, 500)
    assert build_check("docker").run_probe(probe).status == "critical"
    docker.stop()
    assert build_check("docker").run_probe(probe).status == "critical"


def test_docker_over_tcp_detects_non_docker_server(probe, docker):
    def probe_server(server, **keys):
        return build_check("docker", host=server.url.replace("http", "tcp"), **keys).run_probe(probe)

    with FakeServer(docker.handle_request) as remote:
        assert probe_server(remote).status == "ok"
    for page in ("<html>", {"hello": 1}):
        with FakeServer(lambda _, page=page: Response(page)) as website:
            assert probe_server(website).status == "unknown"
    with FakeServer(lambda _: hanging_server.stopping.wait() and None) as hanging_server:
        assert probe_server(hanging_server, timeout="200ms").cause == "timeout"
    for invalid in ("ssh://nas", "tcp://nas:port"):
        assert "is not an address" in get_config_error("docker", host=invalid)


@pytest.mark.parametrize("tty", [False, True])
def test_container_status_includes_log_but_not_environment(probe, docker, tty):
    docker.add_container(
        "api", health="unhealthy", tty=tty, log=[*map(str, range(99)), "login with token=abcdef"]
    )
    docker.add_container("vault")
    check = build_check("docker", containers="api")
    report = check.inspect_target(probe, "")
    assert "Failed to connect" in report and "\n98\nlogin with token=***\n" in report
    assert "in-the-" not in report and "vault" not in report
    for part in ("vault", "../../info"):
        with pytest.raises(PulseError, match="does not cover"):
            check.inspect_target(probe, part)
    assert {request.method for request in docker.requests} == {"GET"}


def test_container_status_tolerates_unreadable_log(probe, docker):
    docker.add_container("api", "exited", code=3, log=None)
    assert "ExitCode: 3" in build_check("docker").inspect_target(probe, "api")


def test_systemd_fails_on_any_failed_unit(probe, systemd):
    systemd.add_unit("nginx.service")
    systemd.add_unit("once.service", "inactive", "dead")
    assert build_check("systemd").run_probe(probe).message == "no unit has failed"
    systemd.add_unit("backup.service", "failed", "failed", Result="exit-code", ExecMainStatus="2")
    systemd.add_unit("motd-news.service", "failed", "failed")
    reading = build_check("systemd", ignore="motd-news").run_probe(probe)
    assert (reading.status, reading.parts) == ("critical", ("backup.service",))
    assert reading.message == "backup.service is failed (exit-code 2), expected active"


def test_named_units_must_be_active(probe, systemd):
    systemd.add_unit("php8.2-fpm.service", "reloading", "reload")
    systemd.add_unit("app.service", "activating", "auto-restart")
    systemd.add_unit("sync.service", manager="user")
    assert build_check("systemd", units="php8.2-fpm").run_probe(probe).status == "ok"
    assert build_check("systemd", units="sync", user=True).run_probe(probe).status == "ok"
    reading = build_check("systemd", units=["sync", "php8.2-fpm", "app"]).run_probe(probe)
    assert reading.cause == "app.service is activating (auto-restart), sync.service missing"
    assert "is not the name of a unit" in get_config_error("systemd", units="a *")


@pytest.mark.parametrize(
    ("failure_mode", "timeout", "status"),
    [("not booted", 60, "unknown"), ("chroot", 60, "unknown"), ("hang", 1, "critical")],
)
def test_unresponsive_systemd_is_never_ok(probe, systemd, failure_mode, timeout, status):
    systemd.set_failure_mode(failure_mode)
    assert build_check("systemd", timeout=timeout).run_probe(probe).status == status


def test_missing_systemctl_is_unknown(probe, systemd):
    (systemd.directory / "systemctl").unlink()
    assert build_check("systemd").run_probe(probe).message.startswith("systemctl can't be run")


def test_unit_status_includes_journal_of_covered_units_only(probe, systemd):
    systemd.add_unit("app.service", "failed", "failed", journal=["bind: address in use"])
    systemd.add_unit("ssh.service")
    report = build_check("systemd").inspect_target(probe, "app")
    assert "ActiveState: failed" in report and "address in use" in report and "in-the-" not in report
    for part in ("ssh", "--all", "*"):
        with pytest.raises(PulseError, match="does not cover"):
            build_check("systemd").inspect_target(probe, part)


def probe_docker(probe, docker, **keys):
    return build_check("docker", **keys).run_probe(replace(probe, now=docker.now))


@pytest.mark.parametrize("period", [15 * SECOND, 4 * MINUTE])
def test_container_crash_loop_fails_until_it_ends(probe, docker, period):
    container = docker.add_container("api", restart="always")
    statuses = [probe_docker(probe, docker).status]
    for _ in range(4):
        docker.crash_container(container)
        docker.now += period
        statuses.append((reading := probe_docker(probe, docker)).status)
    assert statuses == ["ok", "ok", "ok", "critical", "critical"]
    assert (reading.cause, reading.metrics["restarts api"]) == ("api is restarting", 4)
    docker.now += 14 * MINUTE + 59 * SECOND
    assert probe_docker(probe, docker).status == "ok"


def test_first_probe_detects_crash_loop_from_uptime(probe, docker):
    docker.add_container("stable")["RestartCount"] = 50
    container = docker.add_container("api", restart="always")
    for _ in range(3):
        docker.crash_container(container)
    assert [probe_docker(probe, docker).parts for _ in range(2)] == [("api",), ("api",)]
    container["RestartCount"] = 0  # `docker restart`
    assert probe_docker(probe, docker).status == "ok"


def test_killed_container_fails_unless_it_was_stopped(probe, docker):
    killed = docker.add_container("killed")
    docker.add_event(killed, "kill", signal="1")
    docker.crash_container(killed, 137)
    docker.stop_container(docker.add_container("stopped"))
    reading = probe_docker(probe, docker)
    assert (reading.status, reading.cause) == ("critical", "killed was killed")

    docker.events.clear()
    assert probe_docker(replace(probe, saved_state={}), docker) == reading
    reading = probe_docker(replace(probe, name="new", saved_state={}), docker)
    assert (reading.status, reading.parts) == ("unknown", ("killed", "stopped"))


def test_podman_health_is_read_from_inspection(probe, docker):
    docker.is_podman = True
    docker.add_container("api", health="unhealthy")
    assert probe_docker(probe, docker).cause == "api is unhealthy"


def test_uninspected_container_or_unrecognized_state_is_unknown(probe, docker):
    container = docker.add_container("api", "unknown")
    assert probe_docker(probe, docker).status == "unknown"
    container["State"]["Status"] = "running"
    docker.overrides["json"] = lambda _: Response("forbidden", 403)
    assert probe_docker(probe, docker).message == "failed to inspect api: status 403"
    docker.overrides["json"] = lambda _: docker.stopping.wait() and None
    assert probe_docker(probe, docker, timeout="1s").message == "failed to inspect api: timeout"


def test_docker_reports_metrics_for_each_container(probe, docker):
    container = docker.add_container("token-api")
    assert "cpu_percent token-api" not in probe_docker(probe, docker).metrics
    docker.now += MINUTE
    container["cpu_seconds"] += 90
    reading = probe_docker(probe, docker)
    assert reading.metrics == {
        "running_count": 1,
        "failing_count": 0,
        "memory_bytes token-api": 200_000_000,
        "cpu_percent token-api": 150,
        "restarts token-api": 0,
    }
    assert reading.data["limits"] == {"memory_bytes token-api": 10**9}


def test_unreadable_stats_do_not_fail_docker_check(probe, docker):
    docker.add_container("api")
    for handler in (
        lambda _: Response("", 500),
        lambda _: Response({}),
        lambda _: docker.stopping.wait() and None,
    ):
        docker.overrides["stats"] = handler
        reading = probe_docker(probe, docker, timeout="1s")
        assert reading.status == "ok" and "memory_bytes api" not in reading.metrics


@pytest.mark.parametrize("keys", [{}, {"units": "app"}])
def test_unit_crash_loop_fails(probe, systemd, keys):
    check, causes = build_check("systemd", **keys), []
    systemd.add_unit("app.service")
    systemd.add_unit("getty@tty1.service")
    for _ in range(4):
        causes.append(check.run_probe(probe).cause)
        systemd.crash_unit("app.service")
        systemd.crash_unit("getty@tty1.service")
    assert causes == ["", "", "", "app.service is restarting"]
    assert check.run_probe(replace(probe, saved_state={})).status == "critical"
    assert "NRestarts: 4" in check.inspect_target(probe, "")


def test_truncated_systemctl_output_is_unknown(probe, systemd):
    systemd.add_unit("app.service", Description="x" * 1_000_000)
    assert build_check("systemd").run_probe(probe).status == "unknown"
