"""Writes a service's unit, and the environment file that holds its secrets."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, cast

from ...models.common.base import PulseError
from ...models.common.home import Home, write_atomically
from ...models.common.secret_variables import DEFAULT_SECRET_VARIABLES
from ...models.config.settings import Config
from ...models.service_units import ServiceUnit, format_environment, parse_variable_names
from ...tasks.orchestration.environment import Endpoint

_PATH_VARIABLES = ("PULSE_REGISTRY", "PULSE_AUDIT_LOG", "PULSE_CONV_DIR", "SSL_CERT_FILE", "SSL_CERT_DIR")
"""These are made absolute, because a service has a different working directory."""
_HUB_VARIABLES = (
    "PULSE_DATABASE_URL",
    "PULSE_AGENT_NAME",
    "PULSE_WS_PORT",
    "PULSE_API_PORT",
    *_PATH_VARIABLES,
)
_MONITOR_VARIABLES = (
    *(name for keys in DEFAULT_SECRET_VARIABLES.values() for name in keys.values()),
    *("DOCKER_HOST", "DOCKER_TLS_VERIFY", "DOCKER_CERT_PATH"),
    *("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY"),
    *("http_proxy", "https_proxy", "all_proxy", "no_proxy"),
    *("CLAUDE_CONFIG_DIR", "PATH"),
)
_FILE_HEADER = '# The service\'s environment, one NAME="value" a line. Restart it after an edit.\n'


class EnvironmentChanges(NamedTuple):
    added: list[str]
    kept: list[str]
    """Variables whose value in the file differs from this shell's, and is kept."""
    missing: list[str]
    """Variables that the configuration requires, and that neither the file nor this shell has."""


def write_unit(unit: ServiceUnit, *, force: bool) -> Path:
    file = unit.get_path(Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config"))
    if not force and file.exists() and file.read_bytes() != unit.render_file().encode():
        raise PulseError(f"{file} exists, and differs. Replace it with --force, or choose another --name.")
    unit.home.create_directory()
    file.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(file, unit.render_file())
    file.chmod(0o644)  # systemd warns about a stricter mode, since it exposes units to all users
    return file


def write_environment(unit: ServiceUnit, config: Config, *, hub: bool) -> EnvironmentChanges:
    """Add the variables that Pulse would read from this shell. Existing values are never changed."""
    action_variables = (name for action in config.actions.values() for name in action.pass_environment)
    required = [] if hub else sorted({*_iter_env_references(config.model_dump()), *action_variables})
    shell_values = _read_shell_variables([*_HUB_VARIABLES, *(() if hub else _MONITOR_VARIABLES), *required])
    # After `eval "$(pulse env)"` these name Pulse's own server, which the service finds by itself.
    if not hub and not (endpoint := Endpoint.from_environment(unit.home, config)).is_local:
        shell_values |= endpoint.environment
    file = unit.environment_file
    text = file.read_text("utf-8-sig").rstrip("\n") + "\n" if file.exists() else _FILE_HEADER
    existing = parse_variable_names(text)
    added = {name: value for name, value in shell_values.items() if name not in existing}
    write_atomically(file, text + format_environment(added))
    differing = [
        name for name, value in shell_values.items() if format_environment({name: value}) not in text
    ]
    missing = [name for name in required if name not in shell_values and name not in existing]
    return EnvironmentChanges(list(added), [name for name in differing if name in existing], missing)


def _read_shell_variables(names: list[str]) -> dict[str, str]:
    values = {name: value for name in names if (value := os.environ.get(name))}
    for name in values.keys() & set(_PATH_VARIABLES):
        values[name] = str(Home(Path.cwd()).resolve_path(values[name].strip()))
    return values


def _iter_env_references(value: object) -> Iterator[str]:
    """Yield the NAME of each `{ env = "NAME" }` in `value`."""
    if isinstance(value, dict):
        table = cast(dict[str, object], value)
        if list(table) == ["env"] and isinstance(table["env"], str):
            yield table["env"]
        value = list(table.values())
    if isinstance(value, list):
        for item in cast(list[object], value):
            yield from _iter_env_references(item)
