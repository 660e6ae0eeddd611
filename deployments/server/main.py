"""Entry point of the local Prefect server's process, which exits with its parent."""

import asyncio
import os
import re
import sqlite3
import subprocess
import sys
import zlib
from contextlib import closing, suppress
from importlib.metadata import version
from pathlib import Path

from starlette.types import ASGIApp, Message, Receive, Scope, Send
lazy import uvicorn
lazy from prefect.context import refresh_global_settings_context
lazy from prefect.logging.configuration import setup_logging
lazy from prefect.server.api.server import create_app
lazy from prefect.server.database import provide_database_interface

from ...models.common.paths import is_existing_path
from ...tasks.orchestration.environment import LOOPBACK
from ...utils.child_process import exit_with_parent
from ...utils.malloc import configure_allocator
from ...utils.pid_lock import PidLock
from ...utils.sqlite_integrity import find_corruption
from .shared_imports import import_shared_modules
lazy from ...utils.asgi_server import LowPollServer
lazy from .deferred_routes import build_routes_for_schema, defer_routes
lazy from .patches import reduce_background_polling, serialize_sqlite_writes, share_app

LOCK_FILE = "server.lock"
EPHEMERAL_OPTION = "--ephemeral"
DEPLOYMENT_CHANGED_LINE = "pulse: a deployment was started or changed"
_DEPLOYMENT_PATH = re.compile(r"/deployments/[0-9a-fA-F-]{36}(/|$)")
_DATABASE, _FIRST_START_MARKER = Path("prefect.db"), Path("first-start")


def main(port: int, *, is_ephemeral: bool) -> None:
    os.umask(0o077)
    # One server per database. The previous one may still be exiting, or serving a `pulse run`.
    PidLock(Path(LOCK_FILE)).acquire_lock(timeout_s=float("inf"))
    _discard_incomplete_database()
    if cause := find_corruption(_DATABASE):  # Prefect would write to the file before it fails
        sys.exit(f"{_DATABASE} is corrupt: {cause}")
    # Migrations leave 30 MB allocated, so they get their own process, which also runs in parallel.
    migration = not _is_migrated() and subprocess.Popen([sys.executable, "-P", "-m", __spec__.name])
    import_shared_modules()
    refresh_global_settings_context()  # a forked process has its parent's settings
    setup_logging(incremental=False)
    defer_routes()
    if not is_ephemeral:  # slow polling also delays the shutdown
        reduce_background_polling()

    async def clear_first_start_marker() -> None:
        _FIRST_START_MARKER.unlink(missing_ok=True)

    app = create_app(ephemeral=is_ephemeral)
    share_app(app)
    app.add_middleware(_report_deployment_changes)  # inside `app`, because automations call it in-process
    app.add_middleware(build_routes_for_schema)
    serialize_sqlite_writes(app)
    config = uvicorn.Config(
        app,
        host=LOOPBACK,
        port=port,
        log_level="warning",
        timeout_keep_alive=30,
        timeout_graceful_shutdown=1,
        callback_notify=clear_first_start_marker,
    )
    if migration and (exit_code := migration.wait()):
        sys.exit(exit_code)
    (uvicorn.Server if is_ephemeral else LowPollServer)(config).run()


def _report_deployment_changes(app: ASGIApp) -> ASGIApp:
    """Print `DEPLOYMENT_CHANGED_LINE` for each new run or pause, so the parent need not wait for its poll."""

    async def handle_request(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_and_notify(message: Message) -> None:
            await send(message)
            if message["type"] == "http.response.start" and message["status"] < 300:
                with suppress(OSError):  # the parent has exited, and this process is about to
                    print(DEPLOYMENT_CHANGED_LINE, flush=True)

        is_deployment_write = scope.get("method", "GET") != "GET" and _DEPLOYMENT_PATH.search(scope["path"])
        await app(scope, receive, send_and_notify if is_deployment_write else send)

    return handle_request


def _migrate_database() -> None:
    asyncio.run(provide_database_interface().create_db())
    with closing(sqlite3.connect(_DATABASE)) as db:
        db.execute(f"PRAGMA user_version = {_hash_prefect_version()}")


def _is_migrated() -> bool:
    """Return whether the installed version of Prefect was the last to migrate the database."""
    if not is_existing_path(_DATABASE):
        return False
    with closing(sqlite3.connect(_DATABASE)) as db:
        return db.execute("PRAGMA user_version").fetchone() == (_hash_prefect_version(),)


def _hash_prefect_version() -> int:
    return zlib.crc32(version("prefect").encode()) >> 1  # `user_version` is a signed 32-bit integer


def _discard_incomplete_database() -> None:
    """Delete a database whose first migration was interrupted, as by Ctrl-C. It holds no data yet."""
    if _FIRST_START_MARKER.exists():
        for file in Path().glob(f"{_DATABASE}*"):
            file.unlink()
        Path("memo_store.toml").unlink(missing_ok=True)  # records that the Block types are registered
    if not is_existing_path(_DATABASE):
        _FIRST_START_MARKER.touch()


if __name__ == "__main__":
    configure_allocator()
    exit_with_parent()
    if sys.argv[1:]:
        main(int(sys.argv[1]), is_ephemeral=EPHEMERAL_OPTION in sys.argv)
    else:
        _migrate_database()
