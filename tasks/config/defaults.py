"""The default checks, used when the configuration defines none, and the initial `pulse.toml`."""

import json
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ...models.common.home import Home, write_atomically
from ...models.common.paths import is_existing_path
from ...models.common.secret_variables import DEFAULT_SECRET_VARIABLES
from ...models.config.settings import Config, Table
lazy from ..checks.hardware import has_arrays, has_sensors, has_smart_disks
lazy from ..checks.types.log import has_system_log
lazy from .resolved_config import ResolvedConfig

SYSTEM_LOG = "system-log"
SCHEMA_PATH = Path(__file__).parents[2] / "pulse.schema.json"
"""The output of `pulse schema`. Generating it would import every check type into `pulse up`."""


class DefaultCheck(NamedTuple):
    description: str
    table: Table
    is_available: Callable[[], bool] = lambda: True
    """Whether this host has the check's target, and Pulse's user can read it."""


DEFAULT_CHECKS = {
    "disk": DefaultCheck(
        "Each writable local device: warns over 80%, fails over 90%, critical from 97%.",
        {"type": "disk", "every": "5m"},
    ),
    "memory": DefaultCheck("Fails when less than 5% is available.", {"type": "memory", "every": "1m"}),
    "tasks": DefaultCheck(
        "Open and overdue checkboxes in a Markdown file next to this one.",
        {"type": "tasks", "path": "tasks.md", "every": "10m"},
    ),
    SYSTEM_LOG: DefaultCheck(
        "Only priority crit or worse, out-of-memory kills, I/O errors and failed units.",
        {"type": "log", "system": True, "every": "1m"},
        lambda: has_system_log(),
    ),
    "smart": DefaultCheck(
        "Disk health, including pending sectors. A sleeping disk is not woken.",
        {"type": "smart", "every": "1h", "optional": True},
        lambda: has_smart_disks(),
    ),
    "raid": DefaultCheck(
        "Fails when an md array or a ZFS pool is degraded.",
        {"type": "raid", "every": "1m", "optional": True},
        lambda: has_arrays(),
    ),
    "temperature": DefaultCheck(
        "Fails when a sensor reaches its critical limit.",
        {"type": "temperature", "every": "1m", "optional": True},
        lambda: has_sensors(),
    ),
}

_INITIAL_CONFIG = """\
#:schema ./{schema}
# Pulse applies each edit to this file within seconds. `pulse doctor` validates it.

# timezone = "Europe/Berlin"        # default: the system time zone
# quiet_hours = {{ start = "23:00", end = "7:00" }}

# [server]
# port = 4200

# [brain]                           # the LLM; without ANTHROPIC_API_KEY, alerts have no diagnosis
# model = "claude-haiku-5-5"
# monthly_budget_usd = 5

# [channels.ops]                    # with no channel, alerts go to the terminal
# type = "slack"                    # or telegram, apprise
# channel = "C0123456"              # the token comes from SLACK_BOT_TOKEN

# [digests]                         # sent only when there is something to report
# morning = "08:00"                 # or false
# evening = "18:00"

# [collectors.todo]                 # with a collector, the morning briefing prioritizes your items
# type = "command"                  # or ics, imap, markdown, m365, gworkspace, clickup, python
# command = ["task", "export"]

# [heartbeat]                       # sends the prompt in heartbeat.md to the LLM
# every = "30m"
# active_hours = {{ start = "9:00", end = "22:00" }}

# [modules.papers]                  # notifies about relevant new files, and learns from feedback
# watch_directories = ["~/Downloads"]
# relevant_extensions = [".pdf"]

# Only the checks listed here run. Delete one to disable it.
{checks}
# [checks.site]
# type = "http"
# url = "http://127.0.0.1:8000/health"

# [checks.app]
# type = "log"
# path = "/var/log/app.log"
"""


def get_default_checks() -> dict[str, Table]:
    return {name: entry.table for name, entry in DEFAULT_CHECKS.items() if entry.is_available()}


def write_initial_config(home: Home) -> bool:
    """Write the initial `pulse.toml` unless one exists, and return whether it was written."""
    if is_existing_path(home.config):
        return False
    checks = "".join(
        f"\n# {DEFAULT_CHECKS[name].description}\n[checks.{name}]\n"
        + "".join(f"{key} = {json.dumps(value)}\n" for key, value in table.items())
        for name, table in get_default_checks().items()
    )
    content = _INITIAL_CONFIG.format(schema=SCHEMA_PATH.name, checks=checks)
    home.ensure_private_file(home.config.name).write_text(content)
    return True


def copy_schema(home: Home) -> None:
    """Update the schema copy that editors read. Errors are ignored, since monitoring does not need it."""
    copy = home.path / SCHEMA_PATH.name
    with suppress(OSError):
        if not copy.exists() or copy.read_bytes() != SCHEMA_PATH.read_bytes():
            write_atomically(copy, SCHEMA_PATH.read_text("ascii"))


def list_config_warnings(resolved: ResolvedConfig) -> list[str]:
    """Return warnings about disabled default checks and settings that have no effect."""
    available = get_default_checks()
    checks = resolved.checks
    disabled = [name for name, entry in DEFAULT_CHECKS.items() if not _is_covered(entry.table, checks)]
    warnings: list[str] = []
    if unlisted := [name for name in disabled if name in available]:
        warnings.append(f"Default checks disabled because pulse.toml omits them: {', '.join(unlisted)}.")
    if SYSTEM_LOG in disabled and SYSTEM_LOG not in available:
        warnings.append(f"The default check {SYSTEM_LOG} is disabled: this host has no journal or syslog.")
    return warnings + resolved.list_unmatched_globs()


def list_token_warnings(config: Config) -> list[str]:
    """Return a warning for each channel whose token is in neither its table nor the environment."""
    return [
        f"The channel {name} has no token. Add one to its table, or export {variable} and restart Pulse."
        for name, route in config.channels.items()
        if (variable := DEFAULT_SECRET_VARIABLES.get(route.type or "", {}).get("token"))
        and "token" not in (route.model_extra or {})
        and not os.environ.get(variable, "").strip()
    ]


def _is_covered(default: Table, checks: Mapping[str, object]) -> bool:
    keys = default.keys() & {"type", "system"}
    return any(all(getattr(check, key, None) == default[key] for key in keys) for check in checks.values())
