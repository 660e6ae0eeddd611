"""Reduces the memory that Pulse and its Prefect server spend on imports. It does not import Prefect."""

import importlib
import os
import sys
import threading

from ...utils.deferred_imports import defer_imports
from ...utils.preforked_process import PreforkedProcess

_DEFERRED_PACKAGES = (
    *("amplitude", "asyncpg", "cloudpickle", "cryptography", "dateutil", "fsspec", "key_value", "pathspec"),
    *("pytz", "watchfiles", "yaml"),
)
"""Prefect and its task queue import these at start-up, for features that Pulse rarely or never uses."""
_SHARED_MODULES = (
    *("prefect.main", "prefect.client.orchestration", "prefect.events", "prefect.artifacts"),
    *("sqlalchemy", "sqlalchemy.dialects.sqlite", "sqlalchemy.dialects.postgresql"),
    *("jinja2", "jsonschema", "starlette.applications", "uvicorn", "uvloop", "httptools"),
)
_preforked: list[PreforkedProcess] = []


def import_shared_modules() -> None:
    """Import what both processes need, leaving Prefect's imports of `_DEFERRED_PACKAGES` lazy."""
    for library in ("prefect", "docket"):
        defer_imports(library, *_DEFERRED_PACKAGES)
    for name in _SHARED_MODULES:
        importlib.import_module(name)


def prefork_server() -> None:
    """Import the shared modules, and fork the process in which the server will first run."""
    if "prefect" in sys.modules:  # a program that embeds the CLI, whose state is unknown
        return
    import_shared_modules()
    # On macOS, system libraries can crash in a child that does not call exec.
    if sys.platform == "linux" and threading.active_count() == 1 and not os.environ.get("PREFECT_API_URL"):
        _preforked.append(PreforkedProcess())


def take_preforked_process() -> PreforkedProcess | None:
    return _preforked.pop() if _preforked else None
