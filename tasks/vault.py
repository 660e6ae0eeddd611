"""The directory of Markdown notes. It holds copies: the database is the source of truth."""

from contextlib import suppress
from dataclasses import dataclass
from hashlib import sha256
from itertools import count
from pathlib import Path, PurePosixPath

from ..models.common.base import PulseError
from ..models.common.home import write_atomically
from ..models.common.paths import is_existing_path, is_file
from ..models.common.times import get_utc_now
from ..store import Store, vault
from .runtime.context import Runtime


class VaultError(PulseError):
    """A note cannot be read or written."""


@dataclass(frozen=True)
class Vault:
    """A note is identified by its path within the vault, such as `Agents/mail/windows/2027-01-04.md`.

    Call its methods outside a transaction, since they open their own.
    """

    root: Path
    store: Store

    @classmethod
    def from_runtime(cls, runtime: Runtime) -> Vault:
        return cls(runtime.home.resolve_path(runtime.config.vault), runtime.store)

    def resolve_path(self, note: str) -> Path:
        """Return the absolute path of `note`. Raise `VaultError` if `..` or a symlink leaves the vault."""
        try:
            file = (self.root / note).resolve()
        except (OSError, RuntimeError, ValueError) as error:
            raise VaultError(f"failed to resolve {note} in the vault: {error}") from error
        if self.root.resolve() not in file.parents:
            raise VaultError(f"{note} is outside the vault {self.root}")
        return file

    def resolve_case(self, note: str) -> str:
        """Return `note`, or a file in the same directory whose name differs only in case."""
        path = PurePosixPath(note)
        with suppress(OSError):  # reading the note reports the error
            names = {child.name for child in (self.root / path.parent).iterdir()}
            matches = (name for name in names if name.casefold() == path.name.casefold())
            return note if path.name in names else str(path.with_name(min(matches, default=path.name)))
        return note

    def read_note(self, note: str, limit: int = 1_000_000) -> str | None:
        """Return the first `limit` characters of `note`, or None if it does not exist."""
        file = self.resolve_path(note)
        try:
            if not is_file(file):
                return None
            with file.open(encoding="utf-8-sig", errors="replace") as stream:
                return stream.read(limit)
        except OSError as error:
            raise VaultError(f"failed to read {file}: {error.strerror}") from error

    def write_note(self, note: str, text: str) -> bool:
        """Write atomically. Return False without writing if the user created or edited the file."""
        file = self.resolve_path(note)
        try:
            old_hash = _hash_content(file.read_bytes()) if is_existing_path(file) else ""
            new_hash = _hash_content(text.encode())
            with self.store.write_transaction() as db:
                if old_hash not in ("", new_hash, *vault.get_digests(db, str(self.root), note)):
                    return False
                # Record both hashes as Pulse's until the file is replaced, in case the process crashes.
                vault.save_digests(db, str(self.root), note, [old_hash, new_hash], get_utc_now())
            if old_hash != new_hash:
                self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
                file.parent.mkdir(parents=True, exist_ok=True)
                write_atomically(file, text)
        except OSError as error:
            raise VaultError(f"failed to write {file}: {error.strerror}") from error
        with self.store.write_transaction() as db:
            vault.save_digests(db, str(self.root), note, [new_hash], get_utc_now())
        return True

    def write_unique_note(self, note: str, text: str) -> str:
        """Write `note`, or `NAME (2).md` if that file is the user's. Return the path written."""
        path, numbers = PurePosixPath(note), count(2)
        while not self.write_note(note, text):
            note = str(path.with_stem(f"{path.stem} ({next(numbers)})"))
        return note

    def list_written_notes(self) -> list[str]:
        """Return the notes that Pulse wrote, including any that the user has since edited or deleted."""
        with self.store.read_transaction() as db:
            return vault.list_paths(db, str(self.root))


def _hash_content(content: bytes) -> str:
    return sha256(content).hexdigest()
