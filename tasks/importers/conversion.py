"""Converts an export to TOML whose enabled tables are valid. No host is contacted."""

import os
from pathlib import Path
from typing import Any, Literal, cast

from ...models.alerts.maintenance import MaintenanceWindow
from ...models.common.base import PulseError
from ...models.common.config_errors import ConfigError, validate_table
from ...models.config.settings import MAX_CONFIG_BYTES
from ...models.importers.plan import ImportPlan, Settings, Table
from ...models.importers.rendering import ImportResult, render_plan
from ...models.importers.secret_values import Secret, has_variables
from ..checks import Check, get_check_class
from ..config.ping_addresses import validate_ping_addresses
from .source_files import read_json
lazy from ...models.importers.gatus import convert_gatus
lazy from ...models.importers.healthchecks import convert_healthchecks
lazy from ...models.importers.kuma import convert_kuma
lazy from .gatus_files import read_gatus_config
lazy from .kuma_files import read_kuma_export

SourceTool = Literal["gatus", "kuma", "healthchecks"]

# Valid values that stand in for a variable, whose value is unknown until Pulse starts.
_PLACEHOLDERS = {"url": "https://example.invalid", "proxy": "http://example.invalid"}
_DEFAULT_PLACEHOLDER = "placeholder-for-a-variable"


def convert_export(tool: SourceTool, path: Path) -> ImportResult:
    """Raise `PulseError` if `path` is unreadable or is not an export of `tool`."""
    try:
        plan = _read_plan(tool, path)
    except OSError as error:
        raise PulseError(f"cannot read {error.filename or path}: {error.strerror}") from error
    except PulseError as error:
        raise PulseError(f"cannot import {path}: {error}") from error
    _disable_invalid_tables(plan)
    plan.resolve_references()
    result = render_plan(plan)
    if len(result.toml.encode(errors="replace")) > MAX_CONFIG_BYTES:
        raise PulseError(f"the TOML exceeds the {MAX_CONFIG_BYTES // 1_000_000} MB limit of pulse.toml")
    return result


def write_env_file(path: Path, result: ImportResult) -> None:
    """Create `path` with mode 0600. An existing file is accepted only if it is private and identical."""
    content = result.render_env_file().encode(errors="replace")
    try:
        if path.is_file() and not path.stat().st_mode & 0o077 and path.read_bytes() == content:
            return
        with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as stream:
            stream.write(content)
    except FileExistsError:
        raise PulseError(f"--env-file: {path} exists; delete it or choose another path") from None
    except OSError as error:
        raise PulseError(f"--env-file: cannot write {path}: {error.strerror}") from error


def _read_plan(tool: SourceTool, path: Path) -> ImportPlan:
    match tool:
        case "gatus":
            return convert_gatus(read_gatus_config(path), os.environ)
        case "kuma":
            return convert_kuma(read_kuma_export(path))
        case "healthchecks":
            return convert_healthchecks(read_json(path))


def _disable_invalid_tables(plan: ImportPlan) -> None:
    """Comment out each check or window that Pulse would reject, so that the rest of the file loads."""
    ping_checks: dict[object, tuple[str, Check]] = {}
    for item in plan.items:
        for table in item.enabled_tables if item.section != "channels" else ():
            is_check = table.section == "checks"
            model = get_check_class(table.settings["type"]) if is_check else MaintenanceWindow
            try:
                instance = validate_table(model, _reveal_settings(table.settings))
                if isinstance(instance, Check) and instance.type == "ping":
                    _reserve_ping_addresses(table, instance, ping_checks)
            except ConfigError as error:
                table.is_enabled = False
                problems = "; ".join(_redact_problem(problem, table) for problem in error.problems)
                item.notes.append(f"commented out: {table.name} is invalid: {problems}")


def _reserve_ping_addresses(table: Table, check: Check, owners: dict[object, tuple[str, Check]]) -> None:
    """Add the slug and token of `check` to `owners`. Raise `ConfigError` if an earlier check has one."""
    addresses = [table.settings[key] for key in ("slug", "token") if key in table.settings]
    validate_ping_addresses(
        dict(owners[address] for address in addresses if address in owners) | {table.name: check}
    )
    owners.update(dict.fromkeys(addresses, (table.name, check)))


def _reveal_settings(settings: Settings) -> Settings:
    placeholders = _PLACEHOLDERS | ({"host": "example.invalid:1"} if settings.get("type") == "tcp" else {})
    return {
        key: _reveal_secrets(value, placeholders.get(key, _DEFAULT_PLACEHOLDER))
        for key, value in settings.items()
    }


def _reveal_secrets(value: Any, placeholder: str) -> Any:
    if isinstance(value, Secret):
        return placeholder if has_variables(value.value) else value.value
    if isinstance(value, dict):
        return {key: _reveal_secrets(entry, placeholder) for key, entry in cast(Settings, value).items()}
    if isinstance(value, list):
        return [_reveal_secrets(entry, placeholder) for entry in cast(list[object], value)]
    return value


def _redact_problem(problem: str, table: Table) -> str:
    """Omit the details of a problem with a secret, because they may quote it."""
    key = problem.partition(":")[0].partition(".")[0]
    value = table.settings.get(key)
    entries = cast(list[object], value) if isinstance(value, list) else [value]
    is_secret = any(isinstance(entry, Secret) for entry in entries)
    return f"{key}: invalid value" if is_secret and key != "token" else problem  # these never quote a token
