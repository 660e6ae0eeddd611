"""Checks that Docker containers are running, healthy and not in a crash loop."""

from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from fnmatch import fnmatchcase
from typing import Annotated, Any

import httpx
from pydantic import AfterValidator, BeforeValidator

from ....models.checks.instances import Instance
from ....models.checks.readings import Reading, Status
from ....models.checks.restarts import RestartTracker
from ....models.common.base import PulseError, coerce_to_list
from ....models.common.config_errors import format_suggestion
from ....models.common.text import format_count
from ....models.common.times import SECOND
from ....models.relations import LOCAL_HOST, Resource
from ....store.checks.containers import MANUAL_STOPS
from ....store.database.connection import StoreError
from ....utils.threads import run_with_timeout
from ..base import Check, InspectionTool, ProbeContext
from ..docker_client import Container, DockerApiError, DockerClient, get_default_address, validate_address
from ..docker_metrics import MAX_MEASURED_CONTAINERS, measure_containers
from ..failures import CheckFailure, build_reading, build_unknown, format_excerpt, format_list, tail_log
from ..network import build_connection_failure, find_os_error

LOG_LINES = 30
MAX_INSPECTED = 3
STATS_TIMEOUT = 3 * SECOND
STORE_TIMEOUT = SECOND

_SIGKILL_EXIT_CODE = 137
_CLEAN_EXIT_CODES = {0, 130, 143}  # success, SIGINT, SIGTERM
_IDLE_STATES = {"created", "paused", "removing", "configured", "initialized", "stopping"}


@dataclass
class _Scan:
    """The results of one pass over the containers."""

    monitored: list[Container]
    failures: list[CheckFailure]
    is_complete: bool = True
    unhealthy_count: int = 0
    restart_counts: dict[str, int] = field(default_factory=dict[str, int])
    instances: dict[str, Instance] = field(default_factory=dict[str, Instance])
    manual_stops: dict[str, bool] = field(default_factory=dict[str, bool])


class DockerCheck(Check):
    delayed_metrics = ("cpu_percent *",)
    inspection_tool = InspectionTool(
        "container_status",
        "A container's state, exit code, health checks and last log lines. `part` is its name. "
        "Default: the failing containers.",
    )

    containers: Annotated[tuple[str, ...], BeforeValidator(coerce_to_list)] = ()
    """Containers or Compose services that must be running. Default: fail on any unhealthy or crashed one."""
    ignore: Annotated[tuple[str, ...], BeforeValidator(coerce_to_list)] = ()
    """Containers to exclude, as names or globs."""
    host: Annotated[str, AfterValidator(validate_address)] | None = None
    """Default: `DOCKER_HOST`, or the local socket."""

    def list_resources(self) -> list[Resource]:
        return [Resource("container", name, self.host or LOCAL_HOST) for name in self.containers]

    def run_probe(self, probe: ProbeContext) -> Reading:
        address = ""
        try:
            address = self.host or get_default_address()
            client = DockerClient(address, probe.home, self.timeout)
            scan = self._scan_containers(client, probe)
        except DockerApiError as error:
            status = Status.CRITICAL if error.status >= 500 else Status.UNKNOWN
            return Reading(status=status, message=str(error), cause=f"status {error.status}")
        except PulseError as error:
            return build_unknown(str(error), "bad address")
        except (httpx.HTTPError, OSError) as error:
            return self._handle_connection_error(address, error, probe)
        probe.saved_state["has_responded"] = True
        if scan.is_complete:
            _save_manual_stops(probe, scan.manual_stops)
        running = [container for container in scan.monitored if container.state == "running"]
        failing = [failure.part for failure in scan.failures if failure.part]
        counts: dict[str, float] = {"running_count": len(running), "failing_count": len(failing)}
        client.limit_deadline(STATS_TIMEOUT)
        metrics, limits = measure_containers(client, running, probe)
        for name, restart_count in list(scan.restart_counts.items())[:MAX_MEASURED_CONTAINERS]:
            metrics[f"restarts {name}"] = restart_count
        data = counts | {"unhealthy_count": scan.unhealthy_count, "failing": failing, "limits": limits}
        ok_message = f"{format_count(len(running), 'container')} running, none failing"
        reading = build_reading(scan.failures, ok_message, data, counts | metrics)
        return reading.model_copy(update={"instances": scan.instances})

    def inspect_target(self, probe: ProbeContext, part: str) -> str:
        address = self.host or get_default_address()
        try:
            client = DockerClient(address, probe.home, self.timeout)
            scan = self._scan_containers(client, probe)
            monitored = scan.monitored
            names = [part] if part else [failure.part for failure in scan.failures]
            selected = [container for name in names for container in _find_by_name(name, monitored)]
            if part and not selected and part not in self.containers:
                known_names = format_list([container.name for container in monitored]) or "none"
                raise PulseError(f"this check does not cover a container {part!r}; it covers {known_names}")
            overview = format_list([f"{container.name}: {container.status}" for container in monitored], "\n")
            details = [_describe_container(client, container) for container in selected[:MAX_INSPECTED]]
        except (httpx.HTTPError, OSError) as error:
            return self._handle_connection_error(address, error, probe).message
        return "\n\n".join([*details, overview or "There is no such container."])

    def _scan_containers(self, client: DockerClient, probe: ProbeContext) -> _Scan:
        selected = existing = client.list_containers()
        failures: list[CheckFailure] = []
        if self.containers:
            by_name = {name: _find_by_name(name, existing) for name in self.containers}
            selected = list(dict.fromkeys(container for group in by_name.values() for container in group))
            for name in (name for name, group in by_name.items() if not group):
                hint = format_suggestion(name, [container.name for container in existing])
                hint = hint if hint.endswith("?") else ""  # do not list containers outside this check
                text = f"{name} does not exist{hint}"
                failures.append(CheckFailure(Status.CRITICAL, text, f"{name} missing", name))
        monitored = [row for row in selected if not any(fnmatchcase(row.name, glob) for glob in self.ignore)]
        tracker = probe.saved_state.setdefault("restarts", RestartTracker(self.interval))
        tracker.prune_histories(probe.now)
        scan, uninspected = _Scan(monitored, failures), dict[str, list[str]]()
        for container in monitored:
            try:
                failure = self._find_failure(container, client, probe, scan)
            except DockerApiError as error:
                if error.status != 404:  # 404: removed since it was listed
                    uninspected.setdefault(f"status {error.status}", []).append(container.name)
                elif self.containers:
                    failures.append(_build_failure(container, "was removed"))
            except TimeoutError, httpx.TimeoutException:
                uninspected.setdefault("timeout", []).append(container.name)
            else:
                failures += [failure] if failure else []
        for reason, names in uninspected.items():
            text = f"failed to inspect {format_list(names)}: {reason}"
            failures.append(CheckFailure(Status.UNKNOWN, text, f"not inspected: {reason}"))
        scan.is_complete = not uninspected
        return scan

    def _find_failure(
        self, container: Container, client: DockerClient, probe: ProbeContext, scan: _Scan
    ) -> CheckFailure | None:
        if container.state in ("running", "restarting"):
            return _check_started_container(container, client, probe, scan)
        if container.state == "dead":
            return _build_failure(container, "is dead")
        failure = None
        if container.has_exited:
            failure = _check_exited_container(container, client, probe, scan)
        elif container.state not in _IDLE_STATES:
            failure = _build_failure(
                container, f"has the unrecognized state {container.state!r}", Status.UNKNOWN
            )
        if self.containers and (failure is None or failure.status is Status.UNKNOWN):
            return _build_failure(container, "is not running")
        return failure

    def _handle_connection_error(self, address: str, error: Exception, probe: ProbeContext) -> Reading:
        cause = find_os_error(error)
        if isinstance(cause, PermissionError):
            message = f"permission denied for {address}; add Pulse's user to the docker group"
            return build_unknown(message, "no permission")
        if isinstance(cause, FileNotFoundError) and not probe.saved_state.get("has_responded"):
            return build_unknown(f"there is no socket {address}; start Docker, or set `host`", "no socket")
        return build_connection_failure(f"Docker at {address}", error, self.timeout).to_reading()


def _find_by_name(name: str, containers: list[Container]) -> list[Container]:
    exact_matches = [container for container in containers if container.name == name]
    return exact_matches or [container for container in containers if name and container.service == name]


def _build_failure(
    container: Container, problem: str, status: Status = Status.CRITICAL, detail: str = ""
) -> CheckFailure:
    cause = f"{container.name} {problem}"
    return CheckFailure(status, f"{cause} ({detail or container.status})", cause, container.name)


def _check_started_container(
    container: Container, client: DockerClient, probe: ProbeContext, scan: _Scan
) -> CheckFailure | None:
    """Inspect the container, because the list omits the restart count and, in Podman, the health."""
    details = client.inspect_container(container.id)
    state, is_running = details["State"], container.state == "running"
    restart_count = scan.restart_counts[container.name] = details["RestartCount"]
    started_at = datetime.fromisoformat(state["StartedAt"])
    uptime = probe.now - started_at if is_running else timedelta()
    scan.instances[f"Container {container.name}"] = Instance(
        id=state["StartedAt"],
        started_at=started_at,
        image=details["Config"].get("Image", ""),
        image_id=details.get("Image", ""),
    )
    tracker: RestartTracker = probe.saved_state["restarts"]
    crash_loop = tracker.detect_crash_loop(container.id, restart_count, uptime, probe.now)
    health: dict[str, Any] = state.get("Health") or {}
    is_unhealthy = is_running and health.get("Status") == "unhealthy"
    scan.unhealthy_count += is_unhealthy
    if crash_loop or not is_running:
        return _build_failure(container, "is restarting", detail=crash_loop)
    return _build_failure(container, "is unhealthy") if is_unhealthy else None


def _check_exited_container(
    container: Container, client: DockerClient, probe: ProbeContext, scan: _Scan
) -> CheckFailure | None:
    exit_code = container.exit_code
    if exit_code is None:
        exit_code = client.inspect_container(container.id)["State"]["ExitCode"]
    if exit_code in _CLEAN_EXIT_CODES:
        return None
    if exit_code != _SIGKILL_EXIT_CODE:
        return _build_failure(container, f"crashed with exit {exit_code}")
    details = client.inspect_container(container.id)
    if details["State"].get("OOMKilled"):
        return _build_failure(container, "ran out of memory")
    # `docker stop` also sends SIGKILL to a program that is slow to exit, which is not a crash.
    if details["HostConfig"]["RestartPolicy"]["Name"] in ("always", "unless-stopped"):
        return None  # Docker would have restarted it after a crash
    key = f"{container.id} {details['State']['FinishedAt']}"
    is_manual = _load_manual_stops(probe).get(key)
    if is_manual is None:
        is_manual = _is_manual_stop(container, details["State"], client)
    if is_manual is None:
        problem = "was killed, and Docker has no record of a stop; start, remove or `ignore` it"
        return _build_failure(container, problem, Status.UNKNOWN)
    scan.manual_stops[key] = is_manual
    return None if is_manual else _build_failure(container, "was killed")


def _is_manual_stop(container: Container, state: dict[str, Any], client: DockerClient) -> bool | None:
    """Return whether `docker stop` or `docker kill` ended the container, or None if no event tells."""
    started_at, finished_at = (datetime.fromisoformat(state[key]) for key in ("StartedAt", "FinishedAt"))
    try:
        events = client.list_events(container.id, started_at, finished_at + SECOND)
    except DockerApiError:  # a socket proxy may deny /events
        return None
    # `docker kill --signal HUP` also logs a kill event.
    actions = {event["Action"] for event in events if event["Actor"]["Attributes"].get("signal", "9") == "9"}
    return True if actions & {"stop", "kill"} else False if "die" in actions else None


def _load_manual_stops(probe: ProbeContext) -> dict[str, bool]:
    """Return the stored results of `_is_manual_stop`. The check also works while the database fails."""

    def read_stops() -> dict[str, bool]:
        with probe.store.read_transaction() as db:
            return MANUAL_STOPS.get(db, probe.name) or {}

    if "manual_stops" not in probe.saved_state:
        probe.saved_state["manual_stops"] = {}
        with suppress(StoreError, TimeoutError):
            probe.saved_state["manual_stops"] = run_with_timeout(STORE_TIMEOUT, read_stops)
    return probe.saved_state["manual_stops"]


def _save_manual_stops(probe: ProbeContext, stops: dict[str, bool]) -> None:
    def write_stops() -> None:
        with probe.store.write_transaction() as db:
            MANUAL_STOPS.put(db, probe.name, stops)

    if stops != probe.saved_state.get("manual_stops", {}) and not probe.dry_run:
        probe.saved_state["manual_stops"] = stops
        with suppress(StoreError, TimeoutError):
            run_with_timeout(STORE_TIMEOUT, write_stops)


def _describe_container(client: DockerClient, container: Container) -> str:
    """Report only allowlisted fields, because the others include the environment and the command line."""
    details = client.inspect_container(container.id)
    state: dict[str, Any] = details["State"]
    keys = ("Status", "ExitCode", "OOMKilled", "Error", "StartedAt", "FinishedAt")
    fields = {key: state.get(key) for key in keys}
    fields |= {"RestartCount": details.get("RestartCount"), "Image": details["Config"].get("Image")}
    lines = [f"{container.name}:", *(f"{key}: {value}" for key, value in fields.items() if value != "")]
    health: dict[str, Any] = state.get("Health") or {}
    health_log: list[dict[str, Any]] = health.get("Log") or []
    for entry in health_log:
        output = format_excerpt(entry["Output"])
        lines.append(f"Health check at {entry['End']}, exit {entry['ExitCode']}: {output}")
    try:
        log = client.get_logs(container.id, LOG_LINES, details["Config"].get("Tty", False))
    except DockerApiError as error:  # some logging drivers can't be read back
        log = str(error)
    return "\n".join([*lines, "Last log lines:", *tail_log(log, LOG_LINES)])


CHECK = DockerCheck
