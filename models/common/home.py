"""The home directory and the paths of Pulse's files in it."""

import os
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Home:
    path: Path

    @classmethod
    def from_environment(cls) -> Home:
        return cls(Path(os.environ.get("PULSE_HOME") or "~/.pulse").expanduser().absolute())

    @property
    def config(self) -> Path:
        return self.path / "pulse.toml"

    @property
    def last_good_config(self) -> Path:
        return self.path / "last-good.toml"

    @property
    def database(self) -> Path:
        return self.path / "pulse.db"

    @property
    def backups(self) -> Path:
        return self.path / "backups"

    @property
    def registry(self) -> Path | None:
        """The hub's peer registry, or None if the hub is disabled. `PULSE_REGISTRY` may not exist."""
        if env_path := os.environ.get("PULSE_REGISTRY", "").strip():
            return Home(Path.cwd()).resolve_path(env_path)
        return file if (file := self.path / "agent-registry.json").exists() else None

    @property
    def prefect(self) -> Path:
        return self.path / "prefect"

    def resolve_path(self, path: str | Path) -> Path:
        """Resolve a configured path relative to the home directory, not the working directory."""
        return self.path / os.path.expanduser(path)  # noqa: PTH111 (Path's raises for an unknown user)

    def create_directory(self) -> None:
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)

    def ensure_secret(self, name: str, initial_value: str) -> str:
        """Read the file `name`, creating it with `initial_value` if missing. May raise `OSError`."""
        file = self.path / name
        if not file.exists():
            self.create_directory()
            # The hard link is atomic, so concurrent commands read the same value.
            with tempfile.NamedTemporaryFile("w", dir=self.path) as temp_file, suppress(FileExistsError):
                print(initial_value, file=temp_file, flush=True)
                os.link(temp_file.name, file)
        return file.read_text(encoding="utf-8-sig", errors="replace").strip()

    def ensure_private_file(self, name: str) -> Path:
        """Return the path of the file `name`, created empty with mode 0600 if missing."""
        self.create_directory()
        file = self.path / name
        if not file.exists():
            file.touch(mode=0o600)
        return file


def write_atomically(file: Path, text: str) -> None:
    """Replace `file` atomically and durably with `text`, with mode 0600."""
    descriptor, temp_path = tempfile.mkstemp(dir=file.parent, prefix=".pulse-", suffix=".tmp")
    try:
        with os.fdopen(descriptor, "wb") as stream:
            stream.write(text.encode())
            stream.flush()
            os.fsync(descriptor)
        Path(temp_path).replace(file)
    finally:
        Path(temp_path).unlink(missing_ok=True)
