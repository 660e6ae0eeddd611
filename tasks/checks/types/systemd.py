"""Checks that systemd units are active and not in a crash loop."""

import re
import time
from datetime import timedelta
from fnmatch import fnmatchcase
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator

from ....models.checks.instances import Instance
from ....models.checks.readings import Reading, Status
from ....models.checks.restarts import RestartTracker
from ....models.common.base import PulseError, coerce_to_list
from ....models.common.text import format_count
from ....models.common.times import format_duration
from ....models.relations import Resource
from ....utils.commands import run_command
from ..base import Check, InspectionTool, ProbeContext
from ..failures import CheckFailure, build_reading, build_unknown, format_excerpt, format_list, tail_log

LOG_LINES = 30
MAX_INSPECTED = 3
MAX_OUTPUT_BYTES = 1_000_000

_UNIT_TYPES = "service socket target device mount automount swap timer path slice scope".split()  # noqa: SIM905
_ACTIVE_STATES = {"active", "reloading", "refreshing"}
# Excludes `Environment` and `ExecStart`, which can contain passwords.
_PROPERTIES = (
    "Description,LoadState,ActiveState,SubState,Result,ExecMainStatus,NRestarts,StateChangeTimestamp,"
    "ExecMainStartTimestampMonotonic"
)


def _normalize_unit_name(unit: str) -> str:
    if not re.fullmatch(r"[\w:.@\\-]{1,255}", unit, re.ASCII):
        raise ValueError(f'{unit!r} is not the name of a unit, like "nginx" or "backup.timer"')
    return unit if "." in unit and unit.rpartition(".")[2] in _UNIT_TYPES else f"{unit}.service"


_UnitName = Annotated[str, AfterValidator(_normalize_unit_name)]


class SystemdCheck(Check):
    inspection_tool = InspectionTool(
        "unit_status",
        "A systemd unit's state, result and last journal lines. `part` is its name. "
        "Default: the failing units.",
    )

    units: Annotated[tuple[_UnitName, ...], BeforeValidator(coerce_to_list)] = ()
    """Units that must be active. Default: fail on any failed unit, and any service in a crash loop."""
    ignore: Annotated[tuple[str, ...], BeforeValidator(coerce_to_list)] = ()
    """Units to exclude, as names or globs."""
    user: bool = False
    """Query the user's service manager, as `systemctl --user` does."""

    def run_probe(self, probe: ProbeContext) -> Reading:
        try:
            states = self._get_monitored_states(probe)
        except TimeoutError as error:
            return Reading(status=Status.CRITICAL, message=str(error), cause="timeout")
        except PulseError as error:
            return build_unknown(str(error))
        tracker = probe.saved_state.setdefault("restarts", RestartTracker(self.interval))
        tracker.prune_histories(probe.now)
        failures: list[CheckFailure] = []
        for unit, state in states.items():
            restart_count = _get_restart_count(state)
            crash_loop = tracker.detect_crash_loop(unit, restart_count, _get_uptime(state), probe.now)
            if crash_loop and state["ActiveState"] not in ("failed", "inactive"):
                cause = f"{unit} is restarting"
                failures.append(CheckFailure(Status.CRITICAL, f"{cause} ({crash_loop})", cause, unit))
            elif state["ActiveState"] == "failed" or (self.units and not _is_active(state)):
                failures.append(_build_failure(unit, state))
        ok_message = f"{format_count(len(self.units), 'unit')} active: {format_list(self.units)}"
        metrics: dict[str, float] = {"failing_count": len(failures)}
        data = metrics | {"failing": [failure.part for failure in failures]}
        reading = build_reading(failures, ok_message if self.units else "no unit has failed", data, metrics)
        # A oneshot service, as a timer starts, is never in the state `running`.
        instances = {
            f"Unit {unit}": Instance(id=start, started_at=probe.now - _get_uptime(state))
            for unit, state in states.items()
            if state.get("SubState") == "running"
            and _is_restart_monitored(unit)
            and (start := state.get("ExecMainStartTimestampMonotonic"))
        }
        return reading.model_copy(update={"instances": instances})

    def list_resources(self) -> list[Resource]:
        return [Resource.from_unit(unit) for unit in self.units]

    def inspect_target(self, probe: ProbeContext, part: str) -> str:
        monitored = {
            unit: state
            for unit, state in self._get_monitored_states(probe).items()
            if self.units or state["ActiveState"] == "failed" or _get_restart_count(state)
        }
        selected = [unit for unit in monitored if not part or unit in (part, f"{part}.service")]
        if part and not selected:
            covered = format_list(list(monitored)) or "none"
            raise PulseError(f"this check does not cover a unit {part!r}; it covers {covered}")
        selected.sort(key=lambda unit: (_is_active(monitored[unit]), -_get_restart_count(monitored[unit])))
        reports = [self._describe_unit(probe, unit, monitored[unit]) for unit in selected[:MAX_INSPECTED]]
        return "\n\n".join(reports) or "No unit has failed."

    def _describe_unit(self, probe: ProbeContext, unit: str, state: dict[str, str]) -> str:
        options = (f"--unit={unit}", f"--lines={LOG_LINES}", "--output=short-iso")
        try:
            log = self._run_program(probe, "journalctl", *options)
        except (PulseError, TimeoutError) as error:
            log = str(error)
        properties = (f"{key}: {value}" for key, value in state.items() if value)
        return "\n".join([f"{unit}:", *properties, "Last journal lines:", *tail_log(log, LOG_LINES)])

    def _list_units(self, probe: ProbeContext) -> list[str]:
        """Return the failed units, and the services that are running or starting."""
        options = ("--state=failed,running,activating", "--plain", "--no-legend", "--full")
        table = self._run_program(probe, "systemctl", "list-units", *options)
        # Some versions put a bullet before a failed unit, even with --plain.
        rows = [line.lstrip("●×* ").split() for line in table.splitlines() if line.strip()]  # noqa: RUF001
        units = [row[0] for row in rows if "failed" in row[2:4] or _is_restart_monitored(row[0])]
        ignored = [*self.ignore, *(f"{glob}.service" for glob in self.ignore)]
        return [unit for unit in units if not any(fnmatchcase(unit, glob) for glob in ignored)]

    def _get_monitored_states(self, probe: ProbeContext) -> dict[str, dict[str, str]]:
        units = self.units or self._list_units(probe)
        if not units:
            return {}
        output = self._run_program(probe, "systemctl", "show", f"--property={_PROPERTIES}", "--", *units)
        blocks = [dict(re.findall(r"^(\w+)=(.*)", block, re.MULTILINE)) for block in output.split("\n\n")]
        blocks = [block for block in blocks if "ActiveState" in block]
        if len(blocks) != len(units):
            raise PulseError(f"systemctl did not describe {format_list(units)}: {format_excerpt(output)}")
        return dict(zip(units, blocks, strict=True))

    def _run_program(self, probe: ProbeContext, program: str, *arguments: str) -> str:
        result = run_command(
            [program, "--no-pager", *(["--user"] if self.user else []), *arguments],
            probe.home.path,
            self.timeout.total_seconds() / 2,  # a probe makes up to two calls
            environment={"SYSTEMD_COLORS": "0"},
            max_bytes=MAX_OUTPUT_BYTES,
        )
        if result.exit_code is None:
            raise TimeoutError(f"{program} did not respond within {format_duration(self.timeout / 2)}")
        # In a chroot, systemctl reports on stderr that it ignores the request, and exits with 0.
        if result.exit_code or (not result.stdout.strip() and "ignoring" in result.stderr.lower()):
            hint = "run Pulse on the host itself, as a user who may ask systemd"
            raise PulseError(f"{program} failed: {format_excerpt(result.stderr).rstrip('.')}; {hint}")
        if result.is_truncated:
            raise PulseError(f"the output of {program} exceeds {MAX_OUTPUT_BYTES:,} bytes; set `units`")
        return result.stdout


def _is_restart_monitored(unit: str) -> bool:
    return unit.endswith(".service") and "getty" not in unit  # a getty restarts after each logout


def _get_restart_count(state: dict[str, str]) -> int:
    return int(state.get("NRestarts") or 0)  # only services have it


def _get_uptime(state: dict[str, str]) -> timedelta:
    """Return the time since the main process started. systemd and `time.monotonic` use the same clock."""
    start_s = int(state.get("ExecMainStartTimestampMonotonic") or 0) / 1e6
    return timedelta(seconds=time.monotonic() - start_s)


def _is_active(state: dict[str, str]) -> bool:
    return state["ActiveState"] in _ACTIVE_STATES


def _build_failure(unit: str, state: dict[str, str]) -> CheckFailure:
    if state.get("LoadState") == "not-found" and state["ActiveState"] == "inactive":
        return CheckFailure(Status.CRITICAL, f"{unit} does not exist", f"{unit} missing", unit)
    result, code = state.get("Result", "success"), state.get("ExecMainStatus", "0")
    details = [
        state.get("SubState") if state.get("SubState") != state["ActiveState"] else "",
        state.get("LoadState") if state.get("LoadState") != "loaded" else "",
        "" if result == "success" else result if code == "0" else f"{result} {code}",
    ]
    summary = f"{unit} is {state['ActiveState']} ({', '.join(filter(None, details))})".removesuffix(" ()")
    return CheckFailure(Status.CRITICAL, f"{summary}, expected active", summary, unit)


CHECK = SystemdCheck
