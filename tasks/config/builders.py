"""Builds and validates one object from each raw table of the configuration."""

import os
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from graphlib import CycleError, TopologicalSorter
from typing import Any, cast

from pydantic import BaseModel, SecretStr

from ...models.alerts.alert import SELF_CHECK_NAME
from ...models.common.base import normalize_case
from ...models.common.config_errors import ConfigError, format_suggestion, format_unknown_name, validate_table
from ...models.common.masking import register_secret
from ...models.config.deployed import LITERAL_SECRET_PREFIX
from ...models.config.settings import Table
from ..checks import Check, get_check_class, list_check_types
lazy from ..tools import UserTool, build_tool
lazy from ..tools.mcp_settings import McpClientSettings, build_client_settings


def build_block[B: BaseModel](
    block_class: type[B], table: Table, *key_path: str, extra_keys: Iterable[str] = ()
) -> B:
    table = resolve_env_references(table, *key_path)
    return register_secrets(validate_table(block_class, table, *key_path, extra_keys=[*extra_keys, "block"]))


def build_check(name: str, table: Table) -> Check:
    for key, value in () if "type" in table else table.items():
        if isinstance(value, dict) and "type" in value:
            raise ConfigError(f'checks.{name}: a name with a dot needs quotes, like [checks."{name}.{key}"]')
    type_name = resolve_type(table.get("type"), list_check_types(), f"checks.{name}")
    table = resolve_env_references(table, "checks", name) | {"type": type_name}
    return register_secrets(validate_table(get_check_class(type_name), table, "checks", name))


def build_user_tool(name: str, table: Table) -> UserTool:
    return register_secrets(build_tool(name, resolve_env_references(table, "tools", name)))


def build_mcp_server(name: str, table: Table) -> McpClientSettings:
    return build_client_settings(name, resolve_env_references(table, "mcp", name))


def resolve_type(raw_type: object, known: Collection[str], key_path: str) -> str:
    if raw_type is None:
        raise ConfigError(f"{key_path}.type: this key is required{format_suggestion('', known)}")
    type_name = str(normalize_case(raw_type))
    if type_name not in known:
        raise ConfigError(f"{key_path}.type: unknown type {raw_type!r}{format_suggestion(type_name, known)}")
    return type_name


def require_known(key_path: str, noun: str, names: Iterable[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            raise ConfigError(f"{key_path}: {format_unknown_name(noun, name, known)}")


def validate_check_graph(checks: Mapping[str, Check]) -> None:
    if SELF_CHECK_NAME in checks:
        raise ConfigError(f"checks.{SELF_CHECK_NAME}: this name is reserved for Pulse's internal alerts")
    for name, check in checks.items():
        require_known(f"checks.{name}.depends_on", "check", check.depends_on, checks)
    try:
        TopologicalSorter({name: check.depends_on for name, check in checks.items()}).prepare()
    except CycleError as error:
        cycle: list[str] = error.args[1]
        raise ConfigError(f"checks.{cycle[0]}.depends_on: dependency cycle: {' → '.join(cycle)}") from None


def resolve_env_references(value: Any, *key_path: str) -> Any:
    """Replace each `{ env = "NAME" }` in `value` with the variable's value, and register it for masking."""
    if isinstance(value, list):
        return [resolve_env_references(item, *key_path) for item in cast(list[object], value)]
    if not isinstance(value, dict):
        return value
    table = cast(Table, value)
    if list(table) != ["env"] or not isinstance(table["env"], str):
        return {key: resolve_env_references(item, *key_path, key) for key, item in table.items()}
    # A shell that sources a file with CRLF line endings leaves a CR on each value.
    if not (env_value := os.environ.get(table["env"], "").removesuffix("\r")):
        key = ".".join(key_path)
        if table["env"].startswith(LITERAL_SECRET_PREFIX):
            raise ConfigError(f"only workers can read the secret {key}; run this on the host with pulse.toml")
        raise ConfigError(f"{key}: the environment variable {table['env']} is not set")
    register_secret(env_value.strip())
    return env_value


def register_secrets[B: BaseModel](model: B) -> B:
    for value in vars(model).values():
        for item in cast(list[object], value) if isinstance(value, list | tuple) else [value]:
            if isinstance(item, SecretStr):
                register_secret(item.get_secret_value())
    return model


def build_tables[T](tables: Mapping[str, Table], build: Callable[[str, Table], T]) -> dict[str, T]:
    return dict(zip(tables, call_all(partial(build, *item) for item in tables.items()), strict=True))


def call_all[T](functions: Iterable[Callable[[], T]]) -> list[T]:
    """Call every function and return the results, or raise their `ConfigError`s merged into one."""
    results: list[T] = []
    problems: list[str] = []
    for function in functions:
        try:
            results.append(function())
        except ConfigError as error:
            problems += error.problems
    if problems:
        raise ConfigError(*dict.fromkeys(problems))
    return results
