"""Parses /proc/mdstat and the output of `zpool status -p`."""

import re
from typing import NamedTuple

from .readings import Status

_MD_HEADER = re.compile(r"(?P<name>md\S*) : (?P<state>\w+)(?: ?\([\w-]+\))?(?: (?P<level>\w+)(?= |$))?")
_MD_FAILED_MEMBER = re.compile(r"(\S+)\[\d+\](?:\([WJ]\))*\(F\)")
_MD_MEMBER_COUNTS = re.compile(r"\[(\d+)/(\d+)\]")
_MD_PROGRESS = re.compile(r"(recovery|resync|reshape|check|repair) ?= *([\d.]+%|[A-Z]+)")
_MD_CONTAINER = re.compile(r"super external:(imsm|ddf)")
_MD_REDUNDANCY = {"raid4": 1, "raid5": 1, "raid6": 2}

_ZFS_DEVICE = re.compile(r"^\s+(\S+) +([A-Z]+)(?: +(\d\S*) +(\d\S*) +(\d\S*))?", re.MULTILINE)
_ZFS_GROUP = re.compile(r"(mirror|raidz\d?|draid\S*|replacing|spare)-\d+")
_ZFS_FAILED_STATES = {"DEGRADED", "FAULTED", "OFFLINE", "REMOVED", "UNAVAIL"}


class Array(NamedTuple):
    """An md array or a ZFS pool."""

    name: str
    kind: str
    status: Status
    state: str
    """A stable phrase that follows the name, such as `is degraded`."""
    details: tuple[str, ...] = ()
    failed_count: int = 0
    activity: str = ""
    """A rebuild or scrub in progress."""

    def format_summary(self) -> str:
        details = ", ".join(filter(None, [*self.details[:10], self.activity]))
        return f"{self.name} ({self.kind}) {self.state}" + (f": {details}" if details else "")


def split_mdstat(text: str) -> dict[str, str]:
    """Return each array's lines by its name."""
    return {
        match[1]: match[0] for match in re.finditer(r"^(md\S*) : .*(?:\n[ \t]+\S.*)*", text, re.MULTILINE)
    }


def split_zpool_status(text: str) -> dict[str, str]:
    """Return each pool's lines by its name."""
    sections = re.split(r"^(?= *pool: \S)", text, flags=re.MULTILINE)[1:]
    return {section.partition("pool:")[2].partition("\n")[0].strip(): section for section in sections}


def parse_md_array(name: str, text: str) -> Array | None:
    """Return None for a firmware RAID container, which is always inactive."""
    if _MD_CONTAINER.search(text):
        return None
    header = _MD_HEADER.match(text)
    state, level = (header["state"], header["level"] or "md") if header else ("", "md")
    failed = [f"{member} failed" for member in _MD_FAILED_MEMBER.findall(text)]
    counts = _MD_MEMBER_COUNTS.search(text)
    total, working = map(int, counts.groups()) if counts else (0, 0)
    progress = _MD_PROGRESS.search(text)
    array = Array(
        name,
        level,
        Status.OK,
        "is healthy",
        (*([f"{working} of {total} devices active"] if counts else []), *failed),
        max(total - working, len(failed)),
        f"{progress[1]} {progress[2].lower()}" if progress else "",
    )
    is_lost = total - working > _MD_REDUNDANCY.get(level, total - 1) if counts else bool(failed)
    if state == "inactive":
        return array._replace(status=Status.CRITICAL, state="is inactive")
    if state == "broken" or is_lost:
        return array._replace(status=Status.CRITICAL, state="has failed")
    if state != "active" or not (counts or level in ("raid0", "linear")):
        return array._replace(status=Status.UNKNOWN, state="has an unrecognized state")
    if working < total:
        return array._replace(status=Status.ERROR, state="is degraded")
    return array._replace(status=Status.ERROR, state="has a failed device") if failed else array


def parse_zfs_pool(name: str, text: str) -> Array:
    state = match[1] if (match := re.search(r"^ *state: (\w+)", text, re.MULTILINE)) else ""
    rows: list[tuple[str, ...]] = _ZFS_DEVICE.findall(
        text.partition("\nconfig:")[2].partition("\nerrors:")[0]
    )
    failed = [
        f"{device} {device_state.lower()}"
        for device, device_state, *_ in rows
        if device_state in _ZFS_FAILED_STATES and device != name and not _ZFS_GROUP.fullmatch(device)
    ]
    io_errors = [
        f"{device} has {read} read, {write} write and {checksum} checksum errors"
        for device, _, read, write, checksum in rows
        if {read, write, checksum} - {"", "0"}
    ]
    activity = ""
    if scan := re.search(r"(resilver|scrub)\S* (?:\(.*\) )?in progress", text):
        percent = re.search(r"([\d.]+%) done", text)
        activity = f"{scan[1]} {percent[1] if percent else 'in progress'}"
    errors = match[1].strip() if (match := re.search(r"^errors: ([^,\n]*)", text, re.MULTILINE)) else ""
    has_data_errors = bool(re.match(r"\d+ data error|Permanent errors", errors))
    details = (*([errors] if has_data_errors else []), *failed, *io_errors)
    pool = Array(name, "zfs", Status.OK, "is healthy", details, len(failed), activity)
    if state in ("FAULTED", "OFFLINE", "REMOVED", "SUSPENDED", "UNAVAIL"):
        return pool._replace(status=Status.CRITICAL, state=f"is {state.lower()}")
    if has_data_errors:
        return pool._replace(status=Status.CRITICAL, state="has corrupt data")
    if state == "DEGRADED":
        return pool._replace(status=Status.ERROR, state="is degraded")
    if failed:  # a cache device or a spare
        return pool._replace(status=Status.ERROR, state="has a failed device")
    if state != "ONLINE" or not (rows and errors):
        return pool._replace(status=Status.UNKNOWN, state="has an unrecognized state")
    return pool._replace(status=Status.WARN, state="has corrected I/O errors") if io_errors else pool
