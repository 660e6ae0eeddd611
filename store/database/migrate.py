"""Schema versions and migrations."""

from pathlib import Path

import sqlalchemy as sa
lazy from alembic import command
lazy from alembic.config import Config

from ...models.common.base import PulseError

MIGRATIONS_DIRECTORY = Path(__file__).parents[1] / "migrations"
VERSION_TABLE = "pulse_version"


def list_versions() -> list[str]:
    # Versions are read from the file names: importing Alembic would double the time of a short command.
    return sorted(file.name[:4] for file in (MIGRATIONS_DIRECTORY / "versions").glob("[0-9]*.py"))


def get_version(db: sa.Connection) -> str | None:
    """Return the schema version, or None for an empty database. Raise `PulseError` if it is unknown."""
    if not sa.inspect(db).has_table(VERSION_TABLE):
        return None
    current = db.scalar(sa.select(sa.column("version_num", sa.String)).select_from(sa.table(VERSION_TABLE)))
    if current and current not in list_versions():
        raise PulseError(f"a newer Pulse wrote this database (schema {current}); upgrade Pulse to open it")
    return current


def upgrade_schema(db: sa.Connection, target_version: str) -> None:
    config = Config(attributes={"connection": db, "version_table": VERSION_TABLE})
    config.set_main_option("script_location", str(MIGRATIONS_DIRECTORY).replace("%", "%%"))
    command.upgrade(config, target_version)
