"""Loads `states/0.2.0`: a home directory and database rows that release 0.2.0 (commit 2e51c33) wrote.

The files are frozen. If a test fails on them, fix the migration or the code and leave the files unchanged.
In `tables.json`, timestamps are UTC, intervals are seconds and binary values are base64.
"""

import base64
import json
import os
import re
import shutil
from contextlib import closing
from datetime import date, datetime, timedelta
from pathlib import Path
from string import Template

import sqlalchemy as sa

from prefect_pulse.store import Store
from prefect_pulse.store.database import migrate
from support.database_templates import get_database_url

STATE_DIRECTORY = Path(__file__).parent / "states/0.2.0"
SCHEMA_VERSION = "0001"
SAVED_AT = datetime.fromisoformat("2027-01-04T09:25:39Z")
_DECODERS = {
    sa.DateTime: datetime.fromisoformat,
    sa.Date: date.fromisoformat,
    sa.LargeBinary: base64.b64decode,
}


def load_state(home, *, slack_url, llm_url):
    """Write the files and the unmigrated database into `home`. Return the rows by table name."""
    substitutions = {"HOME": home.path, "SLACK_URL": slack_url, "LLM_URL": llm_url}
    for name in ("app.log", "flood.log", "todo.json"):
        shutil.copy(STATE_DIRECTORY / name, home.path)
    for name in ("app", "flood"):
        substitutions[f"{name.upper()}_INODE"] = (home.path / f"{name}.log").stat().st_ino
    home.config.write_text(Template((STATE_DIRECTORY / "pulse.toml").read_text()).substitute(substitutions))

    # A placeholder that is a whole JSON string stands for an integer.
    text = re.sub(r'"(\$\{\w+_INODE\})"', r"\1", (STATE_DIRECTORY / "tables.json").read_text("utf-8"))
    tables = json.loads(Template(text).safe_substitute(substitutions))
    for row in tables["facts"]:
        if row["key"].startswith("log/cursor/"):
            for position in row["value"]["positions"]:
                os.utime(position["path"], ns=(position["changed_ns"],) * 2)

    with (
        closing(Store(get_database_url(home) or home.database)) as store,
        store.write_transaction(no_timeout=True) as db,
    ):
        if db.dialect.name == "postgresql":  # The test database is cloned from a template at the head schema.
            db.exec_driver_sql("DROP SCHEMA public CASCADE; CREATE SCHEMA public")
        migrate.upgrade_schema(db, SCHEMA_VERSION)
        for name, rows in tables.items():
            _insert_rows(db, name, rows)
    return tables


def _insert_rows(db, table_name, rows):
    types = {column["name"]: column["type"].as_generic() for column in sa.inspect(db).get_columns(table_name)}
    if table_name == "check_states":
        types["every"] = sa.Interval()  # SQLite reflects an interval as DATETIME.
    table = sa.table(table_name, *(sa.column(name, column_type) for name, column_type in types.items()))
    for row in rows:
        db.execute(table.insert().values({name: _decode_value(row[name], types[name]) for name in row}))
    if db.dialect.name == "postgresql" and isinstance(types.get("id"), sa.Integer):
        sequence = sa.func.pg_get_serial_sequence(table_name, "id")
        db.execute(sa.select(sa.func.setval(sequence, max(row["id"] for row in rows))))


def _decode_value(value, column_type):
    if value is None:
        return sa.null()
    if isinstance(column_type, sa.Interval):
        return timedelta(seconds=value)
    decoder = _DECODERS.get(type(column_type))
    return decoder(value) if decoder else value
