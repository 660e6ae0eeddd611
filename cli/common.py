"""Helpers that the commands share: loading the runtime, and terminal output."""

import sys
from collections.abc import Iterable
from datetime import datetime, tzinfo

from pydantic_core import to_json
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ..models.checks.readings import Status
from ..models.common.config_errors import ConfigError
from ..models.common.home import Home
from ..models.common.text import remove_control_characters
from ..models.config.settings import Config
from ..tasks.relevance.module_registry import load_registered_modules
from ..tasks.runtime.context import Runtime
from .plain_output import JsonFlag as JsonFlag

# Markup is disabled and control characters are removed, because much of the output comes from logs.
console = Console(markup=False, highlight=False, emoji=False)
_STATUS_STYLES: dict[str, str] = {
    Status.OK: "green",
    Status.WARN: "yellow",
    Status.UNKNOWN: "magenta",
    Status.ERROR: "red",
    Status.CRITICAL: "bold red",
    "stale": "yellow",
}


def open_runtime() -> Runtime:
    """Load the runtime. If pulse.toml is invalid, use the last good configuration, as `pulse up` does."""
    home = Home.from_environment()
    try:
        return load_registered_modules(Runtime(home)).set_current()
    except ConfigError as error:
        if not home.last_good_config.exists():
            raise
        print(f"{error}\nUsing the last good configuration.", file=sys.stderr)
        runtime = Runtime(home, Config.parse_toml(home.last_good_config.read_bytes()))
        return load_registered_modules(runtime).set_current()


def print_line(text: str, style: str = "") -> None:
    console.print(sanitize_text(text, style), soft_wrap=True)


def print_json(objects: Iterable[object]) -> None:
    for item in objects:
        print(to_json(item, inf_nan_mode="null").decode())


def sanitize_text(text: str, style: str = "") -> Text:
    return Text(remove_control_characters(text), style)


def render_status(status: str) -> Text:
    """Render a `Status`, or a check's condition such as `stale`."""
    return Text(status, _STATUS_STYLES.get(status, "dim"))


def format_local_time(timestamp: datetime, zone: tzinfo) -> str:
    return f"{timestamp.astimezone(zone):%Y-%m-%d %H:%M:%S}"


def print_table(headers: Iterable[str], rows: Iterable[Iterable[str | Text]]) -> None:
    table = Table(box=None, pad_edge=False, header_style="dim")
    for header in headers:
        table.add_column(header, overflow="fold")
    for row in rows:
        table.add_row(*(sanitize_text(cell) if isinstance(cell, str) else cell for cell in row))
    console.print(table)
