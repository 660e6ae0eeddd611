"""Stores sign-in credentials. No other module depends on their being files."""

from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from pydantic import Field, ValidationError

from ...models.common.base import Model
from ...models.common.home import Home, write_atomically


class StoredCredentials(Model):
    issuer: str
    """The service and app that issued it. If either changes, the tokens are not used."""
    scopes: tuple[str, ...] = ()
    secret: str = Field(repr=False)
    """The tokens, serialized by the service's SDK."""


@dataclass(frozen=True)
class TokenStore:
    home: Home
    name: str

    def load_credentials(self) -> StoredCredentials | None:
        """Return None if the file is missing or corrupt: a new sign-in fixes both."""
        try:
            return StoredCredentials.model_validate_json(self._file.read_bytes())
        except FileNotFoundError, ValidationError:
            return None

    def save_credentials(self, credentials: StoredCredentials) -> None:
        self.home.create_directory()
        self._file.parent.mkdir(mode=0o700, exist_ok=True)
        write_atomically(self._file, credentials.model_dump_json())

    def update_secret(self, old: StoredCredentials, secret: str) -> StoredCredentials:
        """Save refreshed tokens, unless the user has signed in or out since `old` was loaded."""
        new = old.model_copy(update={"secret": secret})
        if new != old and self.load_credentials() == old:
            self.save_credentials(new)
        return new

    def delete_credentials(self) -> bool:
        """Return whether credentials existed."""
        existed = self._file.exists()
        self._file.unlink(missing_ok=True)
        return existed

    @property
    def _file(self) -> Path:
        return self.home.path / "tokens" / f"{quote(self.name, safe='')}.json"
