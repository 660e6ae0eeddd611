"""Databases that are migrated once and then copied, because migration dominates a first start."""

import atexit
import fcntl
import os
import shutil
import tempfile
from functools import cache
from pathlib import Path

from prefect_pulse.deployments.server.supervisor import ServerSupervisor
from prefect_pulse.models.common.home import Home
from prefect_pulse.store import Store
from prefect_pulse.tasks.orchestration.environment import Endpoint
from support.polling import find_free_port, wait_until

# Set by the first process of a test run, so that its workers use the same directory.
_temp_directory = tempfile.TemporaryDirectory(prefix="pulse-templates-")
TEMPLATE_DIRECTORY = Path(os.environ.setdefault("TESTS_TEMPLATE_DIRECTORY", _temp_directory.name))
# With TESTS_DATABASE=postgres, each test's home gets a database on a temporary server.
ON_POSTGRES = os.environ.get("TESTS_DATABASE") == "postgres"


@cache
def get_database_url(home):
    """Return the URL of the database for `home`, or None for SQLite."""
    if not ON_POSTGRES:
        return None
    server, template = _get_postgres_template()
    return server.create_database(f"TEMPLATE {template}")


def ensure_database(home):
    if not ON_POSTGRES and not home.database.exists():
        shutil.copy(_get_sqlite_template(), home.database)


def ensure_prefect_database(home):
    if not home.prefect.exists():
        shutil.copytree(_get_prefect_template(), home.prefect)


@cache
def _get_sqlite_template():
    home = Home(Path(_temp_directory.name) / "pulse")
    Store.open_and_migrate(home).close()
    return home.database


@cache
def _get_postgres_template():
    from support.postgres_server import PostgresServer

    server = PostgresServer(durable=False).__enter__()
    atexit.register(server.__exit__)
    # As in most installations, the default collation is linguistic and not bytewise.
    url = server.create_database("TEMPLATE template0 LOCALE_PROVIDER icu ICU_LOCALE 'en-u-ka-shifted'")
    Store.open_and_migrate(Home(Path(_temp_directory.name)), url).close()
    return server, url.rpartition("/")[2]


def _get_prefect_template():
    home = Home(TEMPLATE_DIRECTORY / "server")
    with (TEMPLATE_DIRECTORY / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not home.prefect.exists():
            server = ServerSupervisor(home, Endpoint.from_local_port(home, find_free_port()))
            server.start()
            wait_until(server.is_healthy, 180)
            server.stop(timeout_s=30)
    return home.prefect
