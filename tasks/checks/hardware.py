"""Finds disks, arrays and sensors. It reads only kernel metadata, so it runs no program and wakes no disk."""

import os
import re
import shutil
from pathlib import Path

from ...models.checks.readings import Reading, Status
from .base import Check
from .failures import CheckFailure, build_reading

ROOT = Path("/")
"""The parent of `sys`, `proc` and `dev`."""

_CAP_SYS_RAWIO, _CAP_SYS_ADMIN = 17, 21
_VIRTUAL_DISK = re.compile(
    r"qemu|vmware|vbox|virtual|msft|google|nvme_card|amazon|xen|blockvolume|lio-org|iscsi|linode|^(do|hc) ",
    re.IGNORECASE,
)
_DISK_SENSOR_CHIP = "drivetemp"


class HardwareCheck(Check):
    optional: bool = False
    """Only warn if the hardware is absent or unreadable. The default checks set it."""

    def build_hardware_reading(
        self,
        failures: list[CheckFailure],
        ok_message: str,
        data: dict[str, object],
        metrics: dict[str, float],
    ) -> Reading:
        if self.optional:
            failures = [
                failure._replace(status=Status.WARN) if failure.status is Status.UNKNOWN else failure
                for failure in failures
            ]
        return build_reading(failures, ok_message, data, metrics)


def read_attribute(path: Path) -> str:
    """Return the text of a file in sysfs or procfs, or "" if it cannot be read."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def find_program(name: str) -> str | None:
    """Return the path of `name`. The PATH of a service or of a normal user often lacks `sbin`."""
    directories = [*os.get_exec_path(), "/usr/local/sbin", "/usr/sbin", "/sbin"]
    return shutil.which(name, path=os.pathsep.join(directories))


def get_disk_vendor(device: str) -> str:
    """Return the SCSI vendor of a device such as `/dev/sda`. It is `ATA` for a SATA disk."""
    return read_attribute(_get_sysfs_path(device) / "device/vendor")


def is_removable(device: str, model: str) -> bool:
    """Return whether `device` is on USB, has removable media, or is a virtual volume."""
    path = _get_sysfs_path(device)
    is_usb = any(re.fullmatch(r"usb\d+", part) for part in path.resolve().parts)
    return is_usb or read_attribute(path / "removable") == "1" or bool(_VIRTUAL_DISK.search(model))


def is_empty_reader(device: str) -> bool:
    path = _get_sysfs_path(device)
    return read_attribute(path / "removable") == "1" and read_attribute(path / "size") == "0"


def _get_sysfs_path(device: str) -> Path:
    return ROOT / "sys/block" / Path(device).resolve().name


def has_smart_disks() -> bool:
    """Return whether smartctl is installed, and this process may query a physical disk with it."""
    for disk in (ROOT / "sys/block").glob("*"):
        if not disk.name.startswith(("sd", "nvme")) or not os.access(ROOT / "dev" / disk.name, os.R_OK):
            continue
        identity = " ".join(read_attribute(disk / "device" / name) for name in ("vendor", "model"))
        capability = _CAP_SYS_ADMIN if disk.name.startswith("nvme") else _CAP_SYS_RAWIO
        if not _VIRTUAL_DISK.search(identity) and _has_capability(capability):
            return find_program("smartctl") is not None
    return False


def _has_capability(number: int) -> bool:
    match = re.search(r"^CapEff:\s*([\da-f]+)", read_attribute(ROOT / "proc/self/status"), re.MULTILINE)
    return bool(match and int(match[1], 16) >> number & 1)


def has_zfs() -> bool:
    return os.access(ROOT / "dev/zfs", os.F_OK) and find_program("zpool") is not None


def has_arrays() -> bool:
    """Return whether there is an md array, or an imported ZFS pool that this process may query."""
    if re.search(r"^md\S* : ", read_attribute(ROOT / "proc/mdstat"), re.MULTILINE):
        return True
    has_pool = any((ROOT / "proc/spl/kstat/zfs").glob("*/state"))
    return has_pool and os.access(ROOT / "dev/zfs", os.R_OK | os.W_OK) and has_zfs()


def list_sensor_chips() -> list[tuple[str, Path]]:
    """Return the driver name and directory of each hwmon chip, except those that can wake a disk."""
    chips = [(read_attribute(path / "name"), path) for path in sorted((ROOT / "sys/class/hwmon").glob("*"))]
    return [(name or path.name, path) for name, path in chips if name != _DISK_SENSOR_CHIP]


def has_sensors() -> bool:
    return any(
        os.access(file, os.R_OK) for _, chip in list_sensor_chips() for file in chip.glob("temp*_input")
    )
