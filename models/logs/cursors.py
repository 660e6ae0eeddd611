"""The stored read position of a log check."""

from hashlib import blake2b
from io import BufferedIOBase

from ..common.base import Model

FINGERPRINT_BYTES = 512


def compute_fingerprint(stream: BufferedIOBase, offset: int) -> str:
    """Hash the first bytes and those before `offset`, to detect a replaced or truncated file."""
    stream.seek(0)
    first = stream.read(min(offset, FINGERPRINT_BYTES))
    stream.seek(max(offset - FINGERPRINT_BYTES, 0))
    return blake2b(first + stream.read(min(offset, FINGERPRINT_BYTES)), digest_size=8).hexdigest()


class FilePosition(Model):
    """The read position in one file, identified by inode and content because rotation renames files."""

    path: str
    origin: str
    """The path before rotation."""
    inode: int
    offset: int = 0
    fingerprint: str = ""
    """A hash of the file's first bytes and of the bytes just before `offset`."""
    in_long_line: bool = False
    """Whether `offset` is inside an overlong line, whose remainder is skipped."""
    finished: tuple[int, int] | None = None
    """The size and mtime when the file was fully read. It is not reopened until they change."""
    changed_ns: int = 0

    def matches_stream(self, stream: BufferedIOBase) -> bool:
        return not self.fingerprint or compute_fingerprint(stream, self.offset) == self.fingerprint


class BootPosition(Model):
    """The read position in one boot. Across boots, journalctl seeks by the wall clock, which may be wrong."""

    machine_id: str
    cursor: str = ""
    """Empty at the start of the boot."""
    has_ended: bool = False
    """Whether the machine has rebooted since. The position is dropped once the boot is fully read."""


class LogCursor(Model):
    sources: tuple[str, ...] = ()
    """The configured sources. A source added by an edit is read from its end, as on first start."""
    positions: tuple[FilePosition, ...] = ()
    newest_ns: int = 0
    """The latest mtime seen in any file. A rotated file with a later mtime has unread lines."""
    journal: str = ""
    """A cursor for the whole journal, as version 0.2.0 stored it. The next probe converts it to `boots`."""
    boots: dict[str, BootPosition] = {}
    """The boots that may have unread entries, by boot id."""
    known_boot_ids: tuple[str, ...] = ()
    """The boots that were listed last. Any other boot is read from its start."""
