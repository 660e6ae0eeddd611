"""Reads new entries of the systemd journal through `journalctl`."""

import json
import re
import shutil
import tempfile
import threading
from collections.abc import Generator, Sequence
from contextlib import closing, suppress
from datetime import datetime
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen

from ...models.logs.assembler import RecordAssembler
from ...models.logs.cursors import BootPosition, LogCursor
from ...models.logs.lines import parse_line
from ...models.logs.records import decode_line
from .read_state import LogReadState

JOURNAL_DIRECTORIES = (Path("/var/log/journal"), Path("/run/log/journal"))
BOOT_ID_FILE = Path("/proc/sys/kernel/random/boot_id")
PERMISSION_HINT = (
    "add this user to the group systemd-journal (sudo usermod -aG systemd-journal $USER) and log in again"
)
_FIELDS = "MESSAGE,PRIORITY,SYSLOG_IDENTIFIER,_COMM,_TRANSPORT"
_CURSOR = re.compile(rb'"__CURSOR" ?: ?"([^"]+)"')
_CURSOR_BOOT_ID = re.compile(r"(?:^|;)b=([0-9a-f]{32})")
_LINES_BEFORE, _LINES_AFTER = 20, 40


class JournalError(Exception):
    """A journalctl failure. The message gives the cause, and the fix if one is known."""


def has_journal() -> bool:
    # Each machine's journal is a subdirectory, whose files this user may not be able to list.
    return bool(shutil.which("journalctl")) and any(any(root.glob("*/")) for root in JOURNAL_DIRECTORIES)


class JournalReader:
    def __init__(self, units: Sequence[str], directory: Path | None, timeout: float) -> None:
        self._directory_options = [f"--directory={directory}"] if directory else []
        self._units = units
        self._unit_options = _build_unit_options(units)
        self._timeout = timeout
        self.sources = (f"the journal in {directory}" if directory else "the journal", *units)

    def read_records(self, cursor: LogCursor | None, state: LogReadState) -> LogCursor | None:
        """Read new records into `state` and return the new cursor, or None if no start position is known."""
        try:
            if cursor is None or cursor.sources != self.sources:
                return self._find_end()
            cursor = self._convert_cursor(cursor.journal) if cursor.journal else self._add_new_boots(cursor)
        except JournalError as error:
            state.errors.append(str(error))
            return cursor
        boots = dict(cursor.boots)
        for boot_id, position in cursor.boots.items():
            boots[boot_id] = position.model_copy(
                update={"cursor": self._read_boot(boot_id, position.cursor, state)}
            )
            if state.behind_bytes or state.errors:
                break
            if position.has_ended:
                del boots[boot_id]
        return cursor.model_copy(update={"boots": boots})

    def read_context(self, position: str, cursor: LogCursor) -> list[str]:
        boot_matches = [f"_BOOT_ID={boot_id}" for boot_id in _CURSOR_BOOT_ID.findall(position)]
        options = [*self._unit_options, *boot_matches, f"--cursor={position}"]
        try:
            before = list(self._iter_entries(*options, "--reverse", f"--lines={_LINES_BEFORE}"))
            after = list(self._iter_entries(*options, f"--lines={_LINES_AFTER}"))
        except JournalError:
            return []
        return [parse_line(decode_line(raw)).text for raw in dict([*reversed(before), *after]).values()]

    def read_last_entries(self, entry_count: int, until: datetime | None = None) -> list[bytes]:
        """Return the last `entry_count` entries as JSON, oldest first. Raise `JournalError`."""
        options = [*self._unit_options, f"--lines={entry_count}"]
        if until is None:
            return [raw.rstrip() for _, raw in self._iter_entries(*options)]
        entries = self._iter_entries(*options, "--reverse", f"--until=@{int(until.timestamp()) + 1}")
        return [raw.rstrip() for _, raw in entries][::-1]

    def list_empty_units(self) -> list[str]:
        """Return the units that have no entries. If the journal is unreadable, the probe reports that."""
        empty_units: list[str] = []
        for unit in self._units:
            with suppress(JournalError):
                if not list(self._iter_entries(*_build_unit_options([unit]), "--lines=1")):
                    empty_units.append(unit)
        return empty_units

    def _find_end(self) -> LogCursor:
        """Return the cursor after the last entry of each machine."""
        boot_ids = self._list_values("_BOOT_ID")
        matches = [f"_MACHINE_ID={machine_id}" for machine_id in self._list_values("_MACHINE_ID")]
        # If the clock is behind, the last entry by time belongs to an earlier boot than the current one.
        if (current_id := _read_current_boot_id()) in boot_ids:
            matches.append(f"_BOOT_ID={current_id}")
        boots: dict[str, BootPosition] = {}
        for match in matches:
            boots |= self._find_last_position(match)
        return LogCursor(sources=self.sources, boots=boots, known_boot_ids=tuple(sorted({*boot_ids, *boots})))

    def _convert_cursor(self, journal_cursor: str) -> LogCursor:
        """Convert a cursor for the whole journal to a position in each boot that may have newer entries."""
        end, current_id = self._find_end(), _read_current_boot_id()
        cursor_ids = _CURSOR_BOOT_ID.findall(journal_cursor)
        boots: dict[str, BootPosition] = {}
        for boot_id in cursor_ids:
            boots |= self._find_last_position(f"_BOOT_ID={boot_id}")
        for boot_id, position in (boots | end.boots).items():
            is_new = cursor_ids and boot_id == current_id and boot_id not in cursor_ids
            boots[boot_id] = position.model_copy(update={"cursor": "" if is_new else journal_cursor})
        return end.model_copy(update={"boots": boots})

    def _add_new_boots(self, cursor: LogCursor) -> LogCursor:
        if not self._directory_options and _read_current_boot_id() in cursor.boots:
            return cursor
        boot_ids = self._list_values("_BOOT_ID")
        new_boots: dict[str, BootPosition] = {}
        for boot_id in sorted(set(boot_ids) - {*cursor.known_boot_ids, *cursor.boots}):
            new_boots |= self._find_last_position(f"_BOOT_ID={boot_id}")
        rebooted_machines = {position.machine_id for position in new_boots.values()}
        boots = dict(cursor.boots)
        for boot_id, position in cursor.boots.items():
            if position.machine_id in rebooted_machines and boot_id != _read_current_boot_id():
                boots[boot_id] = position.model_copy(update={"has_ended": True})
        boots |= {boot_id: BootPosition(machine_id=last.machine_id) for boot_id, last in new_boots.items()}
        return LogCursor(sources=self.sources, boots=boots, known_boot_ids=boot_ids or cursor.known_boot_ids)

    def _find_last_position(self, match: str) -> dict[str, BootPosition]:
        """Return the position of the last entry that has `match`, by its boot id."""
        lines = self._iter_output("--output=json", "--output-fields=_MACHINE_ID", match, "--lines=1")
        return {
            entry["_BOOT_ID"]: BootPosition(machine_id=entry.get("_MACHINE_ID", ""), cursor=entry["__CURSOR"])
            for entry in (json.loads(line) for line in lines if _CURSOR.search(line))
        }

    def _list_values(self, field: str) -> tuple[str, ...]:
        return tuple(sorted({line.decode().strip() for line in self._iter_output(f"--field={field}")}))

    def _read_boot(self, boot_id: str, start: str, state: LogReadState) -> str:
        assembler = RecordAssembler(state.rules)
        last_read = record_start = before_open = start
        # Not --after-cursor: before systemd 255 that drops an entry when the cursor's own is filtered out.
        cursor_options = [f"--cursor={start}"] if start else []
        try:
            options = [*self._unit_options, f"_BOOT_ID={boot_id}", *cursor_options]
            with closing(self._iter_entries(*options)) as entries:
                for position, raw in entries:
                    if position == start:
                        continue
                    if assembler.line_count and state.is_exhausted:
                        state.behind_bytes += len(raw)  # a lower bound: the backlog size is unknown
                        break
                    was_open = assembler.open_record
                    for record in assembler.process_block(raw):
                        state.add_record(record, record_start)
                    if assembler.open_record is not was_open:
                        record_start, before_open = position, last_read
                    last_read = position
        except JournalError as error:
            state.errors.append(str(error))
        state.line_count += assembler.line_count
        if assembler.open_record and state.behind_bytes and before_open != start:
            return before_open  # the next probe rereads the whole record
        state.add_record(assembler.close_record(), record_start)
        return last_read

    def _iter_entries(self, *options: str) -> Generator[tuple[str, bytes]]:
        with closing(self._iter_output("--output=json", f"--output-fields={_FIELDS}", *options)) as lines:
            for raw in lines:
                if match := _CURSOR.search(raw):
                    yield match[1].decode(), raw

    def _iter_output(self, *options: str) -> Generator[bytes]:
        command = ["journalctl", "--no-pager", "--all", *self._directory_options, *options]
        with tempfile.TemporaryFile() as errors:
            try:
                process = Popen(command, stdin=DEVNULL, stdout=PIPE, stderr=errors)
            except OSError as error:
                raise JournalError(f"journalctl can't be run: {error.strerror}") from error
            watchdog = threading.Timer(self._timeout, process.kill)
            watchdog.start()
            with process:
                try:
                    yield from (raw for raw in process.stdout or () if raw.endswith(b"\n"))
                    process.wait()
                finally:
                    watchdog.cancel()
                    process.kill()
            errors.seek(0)
            stderr_text = " ".join(errors.read(2000).decode(errors="replace").split())
        if "insufficient permissions" in stderr_text or "not seeing messages from" in stderr_text:
            raise JournalError(f"the journal can't be read: {PERMISSION_HINT}")
        if process.returncode < 0:
            raise JournalError(f"journalctl timed out after {self._timeout:g} s")
        if process.returncode or "No journal files were found" in stderr_text:
            raise JournalError(f"journalctl failed: {stderr_text or f'exit code {process.returncode}'}")


def _build_unit_options(units: Sequence[str]) -> list[str]:
    """Select each of `units` both as a system unit and as a unit of this user."""
    return [f"{option}={unit}" for unit in units for option in ("--unit", "--user-unit")]


def _read_current_boot_id() -> str:
    try:
        return BOOT_ID_FILE.read_text().strip().replace("-", "")
    except OSError:
        return ""
