"""Host liveness in a work pool, and which host handles which work."""

from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta

from ..models.alerts.alert import Alert
from ..models.checks.readings import Reading, Status
from ..models.common.times import MINUTE, SECOND, format_duration, get_utc_now
from ..models.config.settings import Config
from ..models.pool import get_liveness_check_name
from ..store import Db, StoreError, alerts, deployed_config
from ..store.brain import diagnosis_requests
from ..store.checks import states
from ..store.database import named_leases
from ..utils.pid_lock import get_running_pid
from .checks import Check, ProbeContext
from .runtime.context import Runtime


class HostLivenessCheck(Check):
    """Fails when no monitor run has renewed the host's lease for `silent_after`."""

    type: str = "host"
    host: str
    silent_after: timedelta

    def run_probe(self, probe: ProbeContext) -> Reading:
        # A database outage says nothing about the host, and has its own alert.
        with suppress(StoreError), probe.store.read_transaction() as db:
            probe.saved_state["reading"] = self._evaluate_lease(
                named_leases.get_lease(db, named_leases.get_host_lease_name(self.host))
            )
        return probe.saved_state.get("reading") or Reading(
            status=Status.WARN, message="the database is unavailable"
        )

    def _evaluate_lease(self, lease: named_leases.Lease | None) -> Reading:
        if lease and lease.age < self.silent_after:
            return Reading(status=Status.OK, message=f"{self.host} is {_describe_lease(lease)}")
        duration = f" for {format_duration(lease.age)}" if lease else ""
        message = (
            f"{self.host} has not reported{duration}, so its checks are not running. "
            "The machine or its worker is down, or cannot reach Prefect or the database."
        )
        return Reading(status=Status.ERROR, message=message, cause="silent")


def build_liveness_checks(config: Config) -> dict[str, Check]:
    return {
        get_liveness_check_name(name): HostLivenessCheck(
            host=name, silent_after=host.silent_after, every=min(10 * SECOND, host.silent_after / 15)
        )
        for name, host in config.effective_hosts.items()
    }


def get_local_checks(runtime: Runtime) -> dict[str, Check]:
    """Return the checks that this host runs. Host liveness checks run only on the leader."""
    return {
        name: check
        for name, check in runtime.resolved.checks.items()
        if runtime.is_local("checks", name) and not isinstance(check, HostLivenessCheck)
    }


def list_remote_modules(runtime: Runtime) -> list[str]:
    return [name for name in runtime.resolved.modules if not runtime.is_local("modules", name)]


def get_last_reading(runtime: Runtime, name: str) -> Reading:
    """Return the stored reading of another host's check, which cannot be probed from this host."""
    with runtime.store.read_transaction() as db:
        state = states.get_states(db, [name]).get(name)
    if state and get_utc_now() - state.checked_at <= state.every + MINUTE:
        return state.reading
    message = f"its host {runtime.get_host(name)} has sent no recent reading"
    return Reading(status=Status.UNKNOWN, message=message, cause="no recent reading")


def is_for_this_host(runtime: Runtime, db: Db, batch: Sequence[Alert]) -> bool:
    """Return whether this host diagnoses `batch`. The LLM's tools need the check's host, if it is up."""
    host = runtime.get_host(batch[0].check) if batch else None
    return (
        not host
        or host == runtime.host
        or not named_leases.is_held(db, named_leases.get_host_lease_name(host))
    )


def filter_local_requests(runtime: Runtime, db: Db, wake_ids: list[int]) -> list[int]:
    if runtime.host is None:
        return wake_ids
    requests = filter(None, (diagnosis_requests.get_request(db, wake_id) for wake_id in wake_ids))
    return [
        request.id
        for request in requests
        if is_for_this_host(runtime, db, alerts.get_alerts(db, request.alert_ids[:1]))
    ]


def describe_pool_status(runtime: Runtime) -> str:
    """Return the pool's status as a phrase that follows "Pulse is", or "" if it is not deployed."""
    with runtime.store.read_transaction() as db:
        if not (deployed := deployed_config.get_deployed_config(db)):
            return ""
        host_leases = {
            host: named_leases.get_lease(db, named_leases.get_host_lease_name(host))
            for host in deployed.build_config().effective_hosts
        }
    hosts = ", ".join(f"{host} is {_describe_lease(lease)}" for host, lease in host_leases.items())
    return f"deployed to the work pool {deployed.pool}: {hosts}"


def is_deployed(runtime: Runtime) -> bool:
    with runtime.store.read_transaction() as db:
        return deployed_config.get_config_version(db) is not None


def is_running(runtime: Runtime) -> bool:
    """Return whether `pulse up` or a worker runs the checks."""
    return has_leader(runtime) if is_deployed(runtime) else bool(get_running_pid(runtime.home))


def is_served(runtime: Runtime) -> bool:
    """Return whether `pulse up` or a pool's workers process this home's runs and queues."""
    return get_running_pid(runtime.home) is not None or is_deployed(runtime)


def has_leader(runtime: Runtime) -> bool:
    with runtime.store.read_transaction() as db:
        return named_leases.is_held(db, named_leases.LEADER_LEASE)


def _describe_lease(lease: named_leases.Lease | None) -> str:
    return "monitoring" if lease and lease.is_held else "waiting for its worker"
