"""A fake `journalctl` that reads entries from a JSON Lines file next to its launcher."""

import argparse
import json
import os
import sys
from functools import cmp_to_key
from pathlib import Path

PERMISSION_ERROR = """Hint: You are currently not seeing messages from other users and the system.
      Users in groups 'adm', 'systemd-journal' can see all messages.
No journal files were opened due to insufficient permissions."""
DEFAULT_FIELDS = ("__CURSOR", "__REALTIME_TIMESTAMP", "_BOOT_ID")
MACHINE_ID = "f" * 32


class FakeJournal:
    """Installs the fake `journalctl` on the PATH."""

    def __init__(self, directory, monkeypatch):
        directory.mkdir()
        self.directory = directory
        self.entry_count = self.boot_count = 0
        self.realtime_us = 1_799_056_800_000_000
        launcher = directory / "journalctl"
        launcher.write_text(f'#!/bin/sh\nexec "{sys.executable}" -IS "{__file__}" "{directory}" "$@"\n')
        launcher.chmod(0o700)
        (directory / "entries").touch()
        monkeypatch.setenv("PATH", f"{directory}{os.pathsep}{os.environ['PATH']}")
        monkeypatch.setattr("prefect_pulse.tasks.logs.journal.BOOT_ID_FILE", directory / "boot_id")
        self.reboot()

    def reboot(self, is_volatile=False, clock_step_us=0):
        self.boot_count += 1
        self.boot_id = f"{self.boot_count:032x}"
        self.realtime_us += clock_step_us
        (self.directory / "boot_id").write_text(self.boot_id)
        if is_volatile:
            (self.directory / "entries").write_text("")

    def write_entry(self, message, priority=6, program="app", **fields):
        self.entry_count += 1
        self.realtime_us += 1
        boot_id = fields.get("_BOOT_ID", self.boot_id)
        entry = {
            "MESSAGE": message if message.isprintable() else list(message.encode()),
            "PRIORITY": str(priority),
            "SYSLOG_IDENTIFIER": program,
            "_SYSTEMD_UNIT": f"{program}.service",
            "__CURSOR": f"s={boot_id};i={self.entry_count:x};b={boot_id};t={self.realtime_us:x}",
            "_BOOT_ID": boot_id,
            "_MACHINE_ID": MACHINE_ID,
            "__REALTIME_TIMESTAMP": str(self.realtime_us),
        }
        with (self.directory / "entries").open("a") as file:
            print(json.dumps(entry | fields), file=file)

    def revoke_access(self):
        (self.directory / "denied").touch()


def parse_cursor(cursor):
    return {key: int(value, 16) for key, value in (part.split("=") for part in cursor.split(";"))}


def compare_cursors(first, second):
    """Compare as systemd does: by sequence number within one sequence, otherwise by the wall clock."""
    first, second = parse_cursor(first), parse_cursor(second)
    key = "i" if first["s"] == second["s"] else "t"
    return first[key] - second[key]


def has_unit(entry, field, units):
    return entry.get(field) in (unit if "." in unit else f"{unit}.service" for unit in units)


def main():
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("state_directory", type=Path)
    parser.add_argument("--output", choices=["json"])
    parser.add_argument("matches", nargs="*")
    parser.add_argument("--unit", action="append", default=[])
    parser.add_argument("--user-unit", action="append", default=[])
    parser.add_argument("--lines", type=int)
    for flag in ("--no-pager", "--all", "--reverse"):
        parser.add_argument(flag, action="store_true")
    for option in ("--cursor", "--output-fields", "--directory", "--field"):
        parser.add_argument(option)
    options = parser.parse_intermixed_args()
    if (options.state_directory / "denied").exists():
        sys.exit(PERMISSION_ERROR)

    entries = [json.loads(line) for line in (options.state_directory / "entries").read_text().splitlines()]
    # The entries of the released fixture have no ids, and belong to the first boot.
    entries = [{"_BOOT_ID": f"{1:032x}", "_MACHINE_ID": MACHINE_ID} | entry for entry in entries]
    if options.field:
        print(*{f"{entry[options.field]}\n" for entry in entries}, sep="", end="")
        return
    for field, value in (match.split("=") for match in options.matches):
        entries = [entry for entry in entries if entry.get(field) == value]
    if options.unit or options.user_unit:
        entries = [
            entry
            for entry in entries
            if has_unit(entry, "_SYSTEMD_UNIT", options.unit)
            or has_unit(entry, "_SYSTEMD_USER_UNIT", options.user_unit)
        ]
    entries.sort(key=lambda entry: cmp_to_key(compare_cursors)(entry["__CURSOR"]))
    if options.cursor:
        direction = -1 if options.reverse else 1
        entries = [
            item for item in entries if compare_cursors(item["__CURSOR"], options.cursor) * direction >= 0
        ]
        entries = entries[::direction][: options.lines]
    elif options.lines:
        entries = entries[-options.lines :]
    for entry in entries:
        fields = (*DEFAULT_FIELDS, *options.output_fields.split(",")) if options.output_fields else entry
        print(json.dumps({key: entry[key] for key in fields if key in entry}, separators=(",", ":")))


if __name__ == "__main__":
    main()
