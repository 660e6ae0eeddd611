"""Parses the JSON output of smartctl 7 for ATA, NVMe and SCSI disks."""

import re
from collections.abc import Iterator, Mapping
from datetime import datetime
from typing import Any, Literal, cast

from ..common.base import Model
from ..common.times import DAY
from .readings import Status

type Counter = Literal[
    "pending_sectors", "uncorrectable_sectors", "reallocated_sectors", "uncorrected_errors", "media_errors"
]

COUNTER_STATUSES: dict[Counter, Status] = {
    "pending_sectors": Status.ERROR,
    "uncorrectable_sectors": Status.ERROR,
    "media_errors": Status.ERROR,
    "uncorrected_errors": Status.WARN,
    "reallocated_sectors": Status.WARN,
}
GROWTH_WINDOW = 7 * DAY
"""A counter that is only a warning is an error for this long after it increases."""
WEAR_WARN_PERCENT, WEAR_ERROR_PERCENT = 90, 100

# Some SSDs use these ids for other values, so the name from smartctl's drive database must match too.
_ATA_COUNTERS: dict[int, tuple[Counter, str]] = {
    5: ("reallocated_sectors", "realloc|retired|bad_bl"),
    187: ("uncorrected_errors", "uncorr|_unc_|_ue_"),
    197: ("pending_sectors", "pending_sec"),
    198: ("uncorrectable_sectors", "uncor|uerr"),
}
_NVME_WARNINGS = (
    "spare capacity is below its threshold",
    "temperature is outside its limits",
    "reliability is degraded",
    "media is read-only",
    "volatile memory backup failed",
    "persistent memory is read-only",
)
_SELF_TEST_EXIT_BIT = 128
_NVME_FAILED_TEST_RESULTS, _NVME_EXTENDED_TEST = (5, 6, 7), 2


class DiskHealth(Model):
    read_at: datetime
    model: str = ""
    serial: str = ""
    is_removable: bool = False
    """Whether it is normal for the disk to disappear."""
    passed: bool | None = None
    """The disk's own assessment, if it returned one."""
    defects: tuple[str, ...] = ()
    """The failing attributes, or the NVMe critical warnings."""
    self_test_failed: bool = False
    counters: dict[Counter, int] = {}
    increased_at: dict[Counter, datetime] = {}
    celsius: int | None = None
    percent_worn: int | None = None
    is_wear_estimated: bool = False
    """For an ATA disk, smartctl guesses `percent_worn` from an attribute whose scale varies by vendor."""

    def with_growth_since(self, previous: DiskHealth | None) -> DiskHealth:
        """Record which counters are higher than in `previous`, unless that was another disk."""
        if not previous or previous.serial != self.serial:
            return self
        increased = {
            key: self.read_at
            for key, count in self.counters.items()
            if count > previous.counters.get(key, count)
        }
        return self.model_copy(update={"increased_at": previous.increased_at | increased})

    def iter_problems(
        self, tolerated: Mapping[Counter, int], now: datetime
    ) -> Iterator[tuple[Status, str, str]]:
        """Yield the status, text and cause of each problem. A counter up to `tolerated` is none."""
        if self.passed is False:
            details = f" ({', '.join(self.defects)})" if self.defects else ""
            yield Status.CRITICAL, f"SMART health FAILED{details}", "health failed"
        else:
            yield from ((Status.ERROR, defect, defect) for defect in self.defects)
        for counter, status in COUNTER_STATUSES.items():
            if (count := self.counters.get(counter, 0)) > tolerated.get(counter, 0):
                label = counter.replace("_", " ")
                text = f"{count:,} {label.removesuffix('s') if count == 1 else label}"
                if counter in self.increased_at and now - self.increased_at[counter] < GROWTH_WINDOW:
                    status, text = Status.ERROR, f"{text} and increasing"
                yield status, text, label
        if self.self_test_failed:
            yield Status.ERROR, "a self-test failed", "self-test failed"
        if self.percent_worn and self.percent_worn >= WEAR_WARN_PERCENT:
            is_worn_out = self.percent_worn >= WEAR_ERROR_PERCENT and not self.is_wear_estimated
            status = Status.ERROR if is_worn_out else Status.WARN
            yield status, f"{self.percent_worn}% of its rated endurance is used", "worn out"


def get_field(document: object, *path: str) -> Any:
    """Return the value at `path` in nested objects, or None."""
    for key in path:
        document = cast(dict[str, object], document).get(key) if isinstance(document, dict) else None
    return document


def get_messages(document: object) -> str:
    messages: list[object] = get_field(document, "smartctl", "messages") or []
    return "; ".join(str(get_field(message, "string")) for message in messages)


def get_sleep_mode(document: object) -> str | None:
    """Return the power mode because of which smartctl skipped the disk, such as `STANDBY`."""
    match = re.search(r"Device is in (.*?) mode", get_messages(document))
    return match and match[1]


def is_unsupported(document: object) -> bool:
    """Return whether the device has no SMART, like a virtual disk, a card reader or a RAID volume."""
    if get_field(document, "smart_support", "available") is False:
        return True
    pattern = "Unknown USB bridge|Unsupported USB|please try adding|no medium|medium not present"
    return bool(re.search(pattern, get_messages(document), re.IGNORECASE))


def _has_failed_self_test(document: object) -> bool:
    """Return whether a self-test failed, and no extended self-test has passed since."""
    # For NVMe, smartctl sets no bit of its exit status. The log has the newest test first.
    entries: list[object] = get_field(document, "nvme_self_test_log", "table") or []
    for entry in entries:
        result = get_field(entry, "self_test_result", "value")
        if result in _NVME_FAILED_TEST_RESULTS:
            return True
        if result == 0 and get_field(entry, "self_test_code", "value") == _NVME_EXTENDED_TEST:
            break
    return bool((get_field(document, "smartctl", "exit_status") or 0) & _SELF_TEST_EXIT_BIT)


def parse_health(document: object, now: datetime) -> DiskHealth:
    counters: dict[Counter, int] = {}
    defects: list[str] = []
    attributes: list[object] = get_field(document, "ata_smart_attributes", "table") or []
    for attribute in attributes:
        name = str(get_field(attribute, "name"))
        counter, name_pattern = _ATA_COUNTERS.get(get_field(attribute, "id"), (None, ""))
        # `raw.value` can pack several numbers; `raw.string` starts with the count.
        raw_count = re.match(
            r"\d+", str(get_field(attribute, "raw", "string") or get_field(attribute, "raw", "value"))
        )
        if counter and raw_count and re.search(name_pattern, name, re.IGNORECASE):
            counters[counter] = int(raw_count[0])
        if get_field(attribute, "when_failed") == "now":
            defects.append(f"{name} is at or below its threshold")

    nvme_log = get_field(document, "nvme_smart_health_information_log")
    warning_bits: int = get_field(nvme_log, "critical_warning") or 0
    defects += [text for bit, text in enumerate(_NVME_WARNINGS) if warning_bits >> bit & 1]
    if (count := get_field(nvme_log, "media_errors")) is not None:
        counters["media_errors"] = count

    if (count := get_field(document, "scsi_grown_defect_list")) is not None:
        counters["reallocated_sectors"] = count
    if scsi_log := get_field(document, "scsi_error_counter_log"):
        counts = (get_field(scsi_log, key, "total_uncorrected_errors") for key in ("read", "write", "verify"))
        counters["media_errors"] = sum(filter(None, counts))
    if text := get_field(document, "smart_status", "scsi", "ie_string"):
        defects.append(str(text))

    wear = (
        get_field(nvme_log, "percentage_used"),
        get_field(document, "scsi_percentage_used_endurance_indicator"),
        get_field(document, "endurance_used", "current_percent"),
    )
    return DiskHealth(
        read_at=now,
        model=get_field(document, "model_name") or get_field(document, "scsi_model_name") or "",
        serial=get_field(document, "serial_number") or "",
        passed=get_field(document, "smart_status", "passed"),
        defects=tuple(defects),
        self_test_failed=_has_failed_self_test(document),
        counters=counters,
        celsius=get_field(document, "temperature", "current") or None,
        percent_worn=next((percent for percent in wear if percent is not None), None),
        is_wear_estimated=bool(attributes),
    )
