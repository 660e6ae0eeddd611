"""Checks that the home is writable and that its SQLite files are intact."""

import tempfile

from ...models.common.base import PulseError
from ...models.common.home import Home
from ...utils.sqlite_integrity import find_corruption


def require_writable_home(home: Home) -> None:
    try:
        home.create_directory()
        tempfile.TemporaryFile(dir=home.path).close()
    except OSError as error:
        raise PulseError(f"the home {home.path} is not writable: {error.strerror}") from error


def describe_prefect_corruption(home: Home) -> str:
    """Return the error message for a corrupt database of the local Prefect server, or ""."""
    file = home.prefect / "prefect.db"
    if not (cause := find_corruption(file)):
        return ""
    return (
        f"Prefect's database {file} is corrupt: {cause}. Stop Pulse and move {file.name}* elsewhere. "
        "The next start creates a new database, without the past runs and the saved Blocks."
    )
