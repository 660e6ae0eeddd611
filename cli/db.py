"""`pulse db`."""

import os
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Annotated

from cyclopts import App, Parameter, Token
from humanize import naturalsize

from ..models.common.base import PulseError
from ..models.common.home import Home
from ..models.common.text import format_count
from ..models.common.times import get_utc_now
from ..models.config.settings import Config
from ..store import Store
from ..utils.pid_lock import get_hub_pid, get_running_pid

app = App(name="db", help="Back up the database, or move it to PostgreSQL.", help_format="plaintext")


def _build_backup_name() -> str:
    return f"pulse-{get_utc_now():%Y%m%dT%H%M%SZ}.db"


def _parse_destination(_: object, tokens: Sequence[Token]) -> Path:
    """Append a file name if the argument ends in a slash. `Path` would drop that slash."""
    raw_path = tokens[0].value
    return Path(raw_path, _build_backup_name()) if raw_path.endswith("/") else Path(raw_path)


@app.command
def backup(to: Annotated[Path | None, Parameter(converter=_parse_destination)] = None, /) -> None:
    """Save the database as one SQLite file that only you can read. Pulse can keep running.

    Parameters
    ----------
    to
        A new file or a directory, which is created if it ends in a slash. Default: backups/ in the home.
    """
    home, name = Home.from_environment(), _build_backup_name()
    file = to.expanduser().absolute() if to else home.backups / name
    if file.is_dir():
        file /= name
    if file.exists():
        raise PulseError(f"{file} already exists; a backup never overwrites a file")
    with closing(_open_home_store(home)) as store:
        store.create_backup(file)
    print(f"Saved {naturalsize(file.stat().st_size)} to {file}")


@app.command
def copy(url: str, /, *, backup: Annotated[Path | None, Parameter(name="--from")] = None) -> None:
    """Copy this home's data into an empty PostgreSQL database, and check the counts. Stop Pulse first.

    Parameters
    ----------
    url
        postgresql://USER:PASSWORD@HOST/DATABASE. The password may be in PGPASSWORD or ~/.pgpass instead.
    backup
        Restore this backup instead.
    """
    home = Home.from_environment()
    _require_stopped(home)
    with (
        closing(Store(url)) as target,
        closing(_open_file_store(backup.expanduser()) if backup else _open_home_store(home)) as source,
    ):
        counts = source.copy_to(target)
    rows, tables = format_count(sum(counts.values()), "row"), format_count(len(counts), "table")
    print(f"Copied {rows} in {tables}. The counts match.")
    print(f"{source.name} is unchanged. To use the copy, put this at the top of {home.config}:\n")
    print(f'database_url = "{target.name}"')
    if "***" in target.name:
        print("\nReplace *** with the password.")
    if os.environ.get("PULSE_DATABASE_URL"):
        print("\nPULSE_DATABASE_URL is set and overrides that line; change it or unset it.")


def _require_stopped(home: Home) -> None:
    for name, pid in (("Pulse", get_running_pid(home)), ("A hub", get_hub_pid(home))):
        if pid is not None:
            raise PulseError(f"{name} is running as process {pid}; stop it, or the copy would miss rows")


def _open_home_store(home: Home) -> Store:
    """Open the database without migrating it, so that neither command changes its source."""
    url = Config.read_file(home.config).get_database_url()
    return Store(url) if url else _open_file_store(home.database)


def _open_file_store(file: Path) -> Store:
    if not file.is_file():
        raise PulseError(f"there is no database at {file}")
    return Store(file)
