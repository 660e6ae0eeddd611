"""Checks the health of disks with smartctl, without waking one that sleeps."""

import json
import re
import time
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatchcase
from typing import Annotated, Any, NamedTuple

from pydantic import AfterValidator, NonNegativeInt

from ....models.checks import smart
from ....models.checks.readings import Reading, Status
from ....models.checks.smart import Counter, DiskHealth, get_field
from ....models.common.base import PulseError
from ....models.common.command_line import Command
from ....models.common.text import format_count
from ....models.common.times import DAY, HOUR, SECOND, Duration, format_duration
from ....store.checks.disk_health import DISK_HEALTH
from ....utils.commands import run_command
from .. import hardware
from ..base import InspectionTool, NonEmptyStrings, ProbeContext
from ..failures import CheckFailure, format_excerpt, format_list, normalize_cause
from ..hardware import HardwareCheck
from ..persistent_state import PersistentState

MAX_OUTPUT_BYTES = 2_000_000
MAX_CONCURRENT_DISKS = 8
MAX_SLEEP_AGE = 30 * DAY

_DEVICE = re.compile(r"(?P<path>/\S+)(?:\s+-d\s+(?P<type>\w[\w,+/]*))?")
_MISSING_SUFFIX = " (missing)"
"""Ends the key of a missing disk in `DISK_HEALTH`, since another disk may have its device name."""
_PERMISSION_HINT = 'run Pulse as root, or set command = ["sudo", "-n", "smartctl"]'


class SmartctlTimeoutError(PulseError):
    pass


class Device(NamedTuple):
    path: str
    type: str = ""

    @property
    def name(self) -> str:
        """The disks behind a RAID controller share one path, and differ in a type such as `megaraid,3`."""
        return self.path.removeprefix("/dev/") + (f" {self.type}" if re.search(r",\d", self.type) else "")


def _parse_device(text: str) -> Device:
    if not (match := _DEVICE.fullmatch(text.strip())):
        raise ValueError(f'{text!r} is not a device; write it like "/dev/sda" or "/dev/sda -d sat"')
    return Device(match["path"], match["type"] or "")


def _validate_devices(devices: tuple[str, ...]) -> tuple[str, ...]:
    for device in devices:
        _parse_device(device)
    return devices


class SmartCheck(HardwareCheck):
    inspection_tool = InspectionTool(
        "smart_report", "smartctl's attributes and logs for one disk. `part` is its name, such as `sda`."
    )

    every: Duration = HOUR
    timeout: Duration = 60 * SECOND
    devices: Annotated[NonEmptyStrings, AfterValidator(_validate_devices)] = ()
    """Devices, such as `/dev/sda` or `/dev/bus/0 -d megaraid,1`. Default: those of `smartctl --scan`."""
    ignore: NonEmptyStrings = ()
    """Devices to exclude, as paths, names or globs, and the serial numbers of removed disks."""
    tolerate: dict[Counter, NonNegativeInt] = {}
    """Counter values that are not a problem, such as `{ pending_sectors = 8 }`."""
    command: Command | None = None
    """How to run smartctl, such as `["sudo", "-n", "smartctl"]`."""

    def run_probe(self, probe: ProbeContext) -> Reading:
        deadline = time.monotonic() + 0.8 * self.timeout.total_seconds()
        try:
            devices = self._list_devices(probe, deadline)
        except PulseError as error:
            return self.build_hardware_reading([_build_read_failure("", str(error))], "", {}, {})
        state = PersistentState(probe, DISK_HEALTH, probe.name, self.timeout / 10)
        previous = state.load_value() or {}
        with ThreadPoolExecutor(MAX_CONCURRENT_DISKS) as executor:
            futures = {
                device.name: executor.submit(
                    self._read_disk, probe, device, previous.get(device.name), deadline
                )
                for device in devices
            }
        results = {name: future.result() for name, future in futures.items()}
        disks = {name: health for name, (health, _) in results.items() if health}
        failures = [failure for _, failure in results.values() if failure]
        missing = self._find_missing_disks(previous, disks)
        state.save_value(disks | missing)
        failures += [_build_missing_failure(key, disk) for key, disk in missing.items()]
        if not (disks or failures):
            failures.append(_build_read_failure("", "no disk with SMART found; set `devices`"))
        for name, health in disks.items():
            failures += self._list_failures(probe, name, health)
        metrics = {
            f"{key} {name}": float(value)
            for name, health in disks.items()
            if health.read_at == probe.now
            for key, value in (
                *health.counters.items(),
                ("celsius", health.celsius),
                ("percent_worn", health.percent_worn),
            )
            if value is not None
        }
        summaries = [_format_summary(probe, name, health) for name, health in disks.items()]
        data: dict[str, object] = {
            "disks": [{"device": name} | disk.model_dump() for name, disk in disks.items()]
        }
        ok_message = f"{format_count(len(disks), 'disk')} passed: {format_list(summaries)}"
        return self.build_hardware_reading(failures, ok_message, data, metrics)

    def inspect_target(self, probe: ProbeContext, part: str) -> str:
        deadline = time.monotonic() + self.timeout.total_seconds()
        devices = {device.name: device for device in self._list_devices(probe, deadline)}
        if not part:
            return self.run_probe(probe).message
        if not (device := devices.get(part.partition(": ")[0].removeprefix("/dev/"))):
            raise PulseError(
                f"{part!r} is not a disk of this check, which covers {format_list(list(devices))}"
            )
        return self._run_smartctl(probe, _build_arguments(device), deadline)

    def _list_devices(self, probe: ProbeContext, deadline: float) -> list[Device]:
        devices = list(map(_parse_device, self.devices))
        if not devices:  # unlike --scan-open, --scan sends no command to a disk
            entries: list[Any] = get_field(self._read_json(probe, ["--scan"], deadline), "devices") or []
            # --scan reports SATA and USB disks as `scsi`, a type that would hide their ATA attributes.
            devices = [
                Device(entry["name"], "" if entry["type"] == "scsi" else entry["type"]) for entry in entries
            ]
        return [device for device in devices if not self._is_ignored(device.name)]

    def _run_smartctl(self, probe: ProbeContext, arguments: list[str], deadline: float) -> str:
        if not (program := self.command or hardware.find_program("smartctl")):
            raise PulseError("smartctl is not installed; install smartmontools 7.0 or later")
        command = [*([program] if isinstance(program, str) else program), *arguments]
        result = run_command(
            command, probe.home.path, deadline - time.monotonic(), max_bytes=MAX_OUTPUT_BYTES
        )
        if result.exit_code is None:
            raise SmartctlTimeoutError("smartctl timed out")
        return result.stdout or result.stderr

    def _read_json(self, probe: ProbeContext, arguments: list[str], deadline: float) -> object:
        output = self._run_smartctl(probe, ["--json", *arguments], deadline)
        try:
            return json.loads(output)
        except ValueError, RecursionError:
            raise PulseError(
                f"expected JSON from smartctl 7.0 or later, got: {format_excerpt(output)}"
            ) from None

    def _read_disk(
        self, probe: ProbeContext, device: Device, previous: DiskHealth | None, deadline: float
    ) -> tuple[DiskHealth | None, CheckFailure | None]:
        """Return the disk's health, or `previous` if it cannot be read now, and any read failure."""
        try:
            document = self._read_json(probe, _build_arguments(device), deadline)
            health = smart.parse_health(document, probe.now)
        except SmartctlTimeoutError:
            text = f"{device.name} did not respond to smartctl"
            return previous, CheckFailure(Status.ERROR, text, text, device.name)
        except PulseError as error:
            return previous, _build_read_failure(device.name, str(error))
        except ValueError, TypeError:
            return previous, _build_read_failure(device.name, "smartctl's JSON has an unexpected format")
        if (sleep_mode := smart.get_sleep_mode(document)) == "SLEEP":  # smartctl's name for a failed query
            text = f"{device.name} did not report its power mode; it is in SLEEP mode, or has failed"
            return previous, CheckFailure(Status.WARN, text, f"{device.name} no power mode")
        if sleep_mode:
            if previous and probe.now - previous.read_at < MAX_SLEEP_AGE:
                return previous, None
            text = f"{device.name} is asleep, and has no recent SMART data"
            return previous, CheckFailure(Status.WARN, text, f"{device.name} asleep")
        if health.passed is not None or health.counters:
            is_removable = hardware.is_removable(device.path, health.model)
            return health.with_growth_since(previous).model_copy(update={"is_removable": is_removable}), None
        if not self.devices and (smart.is_unsupported(document) or hardware.is_empty_reader(device.path)):
            return None, None
        reason = smart.get_messages(document) or "no SMART data; SMART is unsupported or disabled"
        if (
            "No such device" in reason
            or "No such file" in reason
            or (previous and "INQUIRY failed" in reason)
        ):
            return previous, CheckFailure(
                Status.ERROR, f"{device.name} is missing", f"{device.name} missing", device.name
            )
        return previous, _build_read_failure(device.name, reason)

    def _list_failures(self, probe: ProbeContext, name: str, health: DiskHealth) -> list[CheckFailure]:
        failures = [
            CheckFailure(status, text, f"{cause} on {name}", f"{name}: {cause}")
            for status, text, cause in health.iter_problems(self.tolerate, probe.now)
        ]
        failures.sort(key=lambda failure: -failure.status.rank)
        identity = ", ".join(filter(None, [health.model, health.serial and f"serial {health.serial}"]))
        first_label = f"{name} ({identity})" if identity else name
        return [
            failure._replace(text=f"{name if index else first_label}: {failure.text}")
            for index, failure in enumerate(failures)
        ]

    def _find_missing_disks(
        self, stored: dict[str, DiskHealth], disks: dict[str, DiskHealth]
    ) -> dict[str, DiskHealth]:
        """Return the internal disks of `stored` that a scan no longer finds, and that no new disk replaces.

        They are compared by serial number, because device names can change at a reboot.
        """
        known = {disk.serial or name: disk for name, disk in stored.items()}
        current = {disk.serial or name: disk for name, disk in disks.items()}
        new_count = sum(key not in known and not disk.is_removable for key, disk in current.items())
        missing = [
            (name.removesuffix(_MISSING_SUFFIX), disk)
            for name, disk in stored.items()
            if not (self.devices or disk.is_removable or (disk.serial or name) in current)
            and not self._is_ignored(name)
            and not self._is_ignored(disk.serial or name.removesuffix(_MISSING_SUFFIX))
        ]
        return {(disk.serial or name) + _MISSING_SUFFIX: disk for name, disk in missing[new_count:]}

    def _is_ignored(self, name: str) -> bool:
        return any(fnmatchcase(name, glob.removeprefix("/dev/")) for glob in self.ignore)


def _build_missing_failure(key: str, disk: DiskHealth) -> CheckFailure:
    identifier = key.removesuffix(_MISSING_SUFFIX)
    label = f"{disk.model} {identifier}".strip()
    text = f'the disk {label} is missing; if it was removed on purpose, add "{identifier}" to `ignore`'
    return CheckFailure(Status.ERROR, text, f"{identifier} missing", identifier)


def _build_arguments(device: Device) -> list[str]:
    # Without a type, smartctl's autodetection can spin up a SATA disk before it tests the power mode.
    device_type = device.type or ("sat" if hardware.get_disk_vendor(device.path) == "ATA" else "auto")
    return ["--all", "--nocheck=standby", f"--device={device_type}", device.path]


def _build_read_failure(name: str, reason: str) -> CheckFailure:
    hint = f"; {_PERMISSION_HINT}" if re.search("Permission denied|not permitted", reason) else ""
    text = f"{name}: {format_excerpt(reason, 300)}" if name else reason
    return CheckFailure(Status.UNKNOWN, text + hint, normalize_cause(text))


def _format_summary(probe: ProbeContext, name: str, health: DiskHealth) -> str:
    if health.read_at < probe.now:
        return f"{name} (asleep, read {format_duration(probe.now - health.read_at)} ago)"
    return f"{name} ({health.celsius} °C)" if health.celsius else name


CHECK = SmartCheck
