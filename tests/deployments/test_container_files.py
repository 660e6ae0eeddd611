import yaml

from prefect_pulse.models.common.times import HOUR
from prefect_pulse.tasks.checks.docker_client import SYSTEM_SOCKET
from prefect_pulse.tasks.checks.types.log import SYSLOG_FILES
from prefect_pulse.tasks.logs.journal import JOURNAL_DIRECTORIES
from prefect_pulse.tasks.operations.health import find_health_error
from prefect_pulse.utils.pid_lock import acquire_home_lock
from support.container_files import ROOT, get_instruction
from support.simulation import build_http_checks


def test_compose_file_mounts_what_the_initial_checks_read(configure):
    service = yaml.safe_load((ROOT / "compose.yaml").read_text())["services"]["pulse"]
    targets = [
        item["target"] if isinstance(item, dict) else item.split(":")[1] for item in service["volumes"]
    ]
    resolved = configure((ROOT / "container.toml").read_text()).resolved
    resolved.validate_all(blocks=False)
    for path in (*resolved.checks["disk"].paths, *SYSLOG_FILES, *JOURNAL_DIRECTORIES):
        assert any(path.is_relative_to(target) for target in targets), path
    assert SYSTEM_SOCKET in targets
    assert get_instruction("FROM", f"AS {service['build']['target']}")
    assert resolved.config.web.host == "127.0.0.1"
    assert get_instruction("USER") == "10001:10001" and "user" not in service


def test_health_fails_when_stopped_or_stale_but_not_for_a_failing_check(simulate):
    simulation = simulate(build_http_checks("shop"))
    runtime = simulation.runtime
    simulation.probe_until_confirmed(shop="error")
    assert find_health_error(runtime, simulation.now) == "Pulse is not running."
    lock = acquire_home_lock(runtime.home)
    assert find_health_error(runtime, simulation.now) is None
    assert "stale" in find_health_error(runtime, simulation.now + HOUR)
    lock.release_lock()
