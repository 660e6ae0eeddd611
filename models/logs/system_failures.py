"""Recognizes failures of the host, which system programs log at any priority and often without keywords."""

import re

_SYSTEMD_FAILURES = (
    r"Failed with result|entered failed state|^Failed to (?:start|mount) ",
    r"killed by the OOM killer|^Killed .{0,400} due to memory",
)
_FAILURES_BY_PROGRAM = {
    "kernel": (
        r"[Oo]ut of memory: Kill|Killed process \d|Kernel panic|critical (?:medium|target) error",
        r"I/O error(?!,? (?:on )?dev (?:fd|sr)\d)",  # an empty floppy or CD drive gives these too
        r"Disk failure on |not enough operational|[Uu]ncorrectable I/O failure",
        r"active with (\d+) out of (?!\1\b)\d+ (?:devices|mirrors)",  # an array that starts degraded
        r"Remounting filesystem read-only|forced readonly|[Ff]ilesystem has been set read-only",
        r"Shutting down filesystem|Filesystem has been shut down|Aborting journal on device",
        r"(?:EXT[234]-fs error|BTRFS:? (?:error|critical)) \(device |[Cc]orruption (?:of .{1,40} )?detected",
        r"controller is down|Disabling device after reset failure|Unrecovered read error",
    ),
    "systemd": _SYSTEMD_FAILURES,
    "systemd-oomd": _SYSTEMD_FAILURES,
    "mdadm": (r"\b(?:DegradedArray|Fail|FailSpare|SparesMissing) event",),
    "zed": (
        r"\b(?:vdev|pool)_state=(?:FAULTED|DEGRADED|UNAVAIL|REMOVED|SUSPENDED)",
        r"\bclass=(?:data|io|io_failure|checksum|probe_failure|deadman)\b(?!\.)",
    ),
    "smartd": (
        r"(?<!No more )(?:Currently unreadable \(pending\)|Offline uncorrectable) sectors",
        r"FAILED SMART self-check|Failed SMART usage Attribute|SMART Failure|Critical Warning \(",
        r"(?:Self-Test Log|ATA) error count increased|reached critical limit",
    ),
    "lvm": (r"Device #\d+ of \S+ array, \S+ has failed",),
}
FAILURE_PATTERNS = {program: re.compile("|".join(rows)) for program, rows in _FAILURES_BY_PROGRAM.items()}
FAILURE_STEMS = (
    *("killed", "enough", "readonly", "aborting", r"\bshut", "controller", r"\bzed\b"),
    *("sparesmissing", r"\braid", r"\bsmartd\b"),
)
"""With `ERROR_STEMS`, every line that `FAILURE_PATTERNS` matches contains one of these within a word."""
