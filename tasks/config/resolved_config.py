"""The configuration's checks, tasks, tools and Blocks, each built on first use."""

import fnmatch
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from pydantic import BaseModel, SecretStr

from ...models.alerts.alert import SELF_CHECK_NAME
from ...models.alerts.conditional_tasks import ConditionalTask
from ...models.briefing.settings import SECRETARY
from ...models.common.base import PulseError
from ...models.common.config_errors import ConfigError, format_suggestion, validate_table
from ...models.common.home import Home
from ...models.common.markdown import to_file_name
from ...models.config.settings import ChannelRoute, Config, Table
from ...models.deployment_names import BRIEFING
from ...models.relations import CheckRelations, Resource
from ...models.relevance.module import Module
from ...models.schedules.scheduled_tasks import ScheduledTask
from ..checks import Check
from .block_cache import CachedBlock
from .builders import (
    build_block,
    build_check,
    build_mcp_server,
    build_tables,
    build_user_tool,
    call_all,
    register_secrets,
    require_known,
    resolve_env_references,
    resolve_type,
    validate_check_graph,
)
from .defaults import get_default_checks
from .extensions import Extensions, load_extensions
from .ping_addresses import validate_ping_addresses
from .task_tables import ConfiguredTask, build_task, resolve_task_channel
lazy from ...blocks.brain import Brain
lazy from ...blocks.channels import CHANNEL_TYPES, load_channel_class
lazy from ...blocks.channels.base import Channel
lazy from ...blocks.collectors import COLLECTOR_TYPES, get_collector_class
lazy from ...blocks.collectors.base import Collector
lazy from ..orchestration.saved_blocks import load_block, parse_block_reference
lazy from ..tools import (
    BUILT_IN_TOOL_NAMES,
    QUERY_TOOL_NAMES,
    UNRESERVED_INSPECTION_TOOLS,
    UserTool,
)
lazy from ..tools.base import ToolSource
lazy from ..tools.mcp_settings import McpClientSettings, validate_tool_names

_FILE_DERIVED_ATTRIBUTES = {"_configured_checks", "_file_extensions"}


@dataclass
class ResolvedConfig:
    """Builds each part on first use, so that `pulse check` does not import Prefect."""

    home: Home
    config: Config
    extensions: Extensions = field(default_factory=Extensions)
    """Objects registered through `PulseBrain` or `PulseRegistry`."""

    def __post_init__(self) -> None:
        self._channels: dict[str, Channel] = {}  # not a field: resolving its type would import Prefect
        self._saved_blocks: dict[str, CachedBlock[Any]] = {}

    def with_extensions(self, extensions: Extensions) -> ResolvedConfig:
        """Return a copy with `extensions`. Checks built from files are reused, since there may be many."""
        copy = replace(self, extensions=extensions)
        vars(copy).update({key: vars(self)[key] for key in vars(self).keys() & _FILE_DERIVED_ATTRIBUTES})
        return copy

    def validate_all(self, *, blocks: bool = True) -> None:
        """Build all that needs no network access, and raise one `ConfigError` with every problem."""
        validators: list[Callable[[], object]] = [self._validate_references, self._validate_modules]
        if blocks:
            validators.append(self._validate_brain)
            validators += [partial(self._validate_channel, name) for name in self.config.routes]
            validators += [partial(self._validate_collector, name) for name in self.config.collectors]
        call_all(validators)

    def register_all_secrets(self) -> None:
        """Register the configured secrets for masking, by building all that is valid. It imports Prefect."""
        with suppress(PulseError):
            self.validate_all()

    @cached_property
    def checks(self) -> dict[str, Check]:
        checks = self._configured_checks | self._file_extensions.checks | self.extensions.checks
        validate_check_graph(checks)
        return checks

    @cached_property
    def ping_key(self) -> str | None:
        """`[web] ping_key`. A reference is resolved only here, because `pulse ping` runs without it."""
        if isinstance(key := self.config.web.ping_key, dict):
            table = resolve_env_references({"ping_key": key}, "web")
            key = validate_table(type(self.config.web), table, "web").ping_key
        return key.get_secret_value() if isinstance(key, SecretStr) else None

    @cached_property
    def relations(self) -> CheckRelations:
        resources = {
            name: [*check.list_resources(), *([Resource("service", check.service)] if check.service else [])]
            for name, check in self.checks.items()
        }
        return CheckRelations({name: check.depends_on for name, check in self.checks.items()}, resources)

    @cached_property
    def conditional_tasks(self) -> dict[str, ConditionalTask]:
        return {name: task for name, task in self._tasks.items() if isinstance(task, ConditionalTask)}

    @cached_property
    def scheduled_tasks(self) -> dict[str, ScheduledTask]:
        return {name: task for name, task in self._tasks.items() if isinstance(task, ScheduledTask)}

    @cached_property
    def tools(self) -> dict[str, UserTool]:
        return build_tables(self.config.tools, build_user_tool)

    @cached_property
    def mcp_servers(self) -> dict[str, McpClientSettings]:
        if servers := build_tables(self.config.mcp, build_mcp_server):
            validate_tool_names(servers, self.config.tools)
        return servers

    @property
    def tool_sources(self) -> list[ToolSource]:
        return [*self.tools.values(), *self.mcp_servers.values()]

    @cached_property
    def modules(self) -> dict[str, Module]:
        """The modules of the configuration and of the extensions, with absolute directories."""
        modules = self.config.modules | self.extensions.modules
        for name, module in modules.items():
            directories = self._resolve_directories(module.watch_directories)
            modules[name] = module.model_copy(update={"watch_directories": directories})
        return modules

    @cached_property
    def watch_dirs(self) -> tuple[Path, ...]:
        """The directories that extensions watch in addition to those of the modules."""
        return self._resolve_directories(self.extensions.watch_dirs)

    def list_unmatched_globs(self) -> list[str]:
        """Return a warning for each glob that matches no check, which may be only temporarily removed."""
        tables = {f"channels.{name}": route.checks for name, route in self.config.channels.items()}
        tables |= {f"maintenance.{name}": window.checks for name, window in self.config.maintenance.items()}
        tables |= {f"actions.{name}": action.checks for name, action in self.config.actions.items()}
        tables |= {f"peers.{name}": access.checks for name, access in self.config.peers.items()}
        return [
            f"{key_path}.checks: {pattern!r} matches no check{format_suggestion(pattern, self.checks)}"
            for key_path, patterns in tables.items()
            for pattern in patterns
            if not fnmatch.filter([*self.checks, *self.modules, SELF_CHECK_NAME], pattern)
        ]

    @property
    def brain(self) -> Brain:
        """The `Brain` Block. Raises `PulseError` if a saved Block cannot be loaded."""
        if self.extensions.brain:
            return register_secrets(self.extensions.brain)
        if "block" in self.config.brain:
            return self._get_saved_block(Brain, self.config.brain, "brain")
        return self._configured_brain

    def get_channel(self, name: str) -> Channel:
        """Return the cached channel. Raise `PulseError` if a saved Block cannot be loaded."""
        route = self.config.routes[name]
        table = route.model_extra or {}
        if "block" in table:
            channel = self._get_saved_block(Channel, table, f"channels.{name}")
        elif (channel := self._channels.get(name)) is None:
            block_class = load_channel_class(resolve_type(route.type, CHANNEL_TYPES, f"channels.{name}"))
            channel = build_block(block_class, table, "channels", name, extra_keys=ChannelRoute.model_fields)
        if channel is not self._channels.get(name):
            channel.set_home(self.home)
            self._channels[name] = channel
        return channel

    def build_collector(self, name: str) -> Collector:
        """Build a new collector instance. Raise `PulseError` if a saved Block cannot be loaded."""
        table = dict(self.config.collectors[name])
        raw_type = table.pop("type", None)
        if "block" in table:
            collector = self._get_saved_block(Collector, table, f"collectors.{name}").model_copy(deep=True)
        else:
            block_class = get_collector_class(resolve_type(raw_type, COLLECTOR_TYPES, f"collectors.{name}"))
            collector = build_block(block_class, table, "collectors", name, extra_keys=["type"])
        if collector.private and not self.config.briefing.channel:
            raise ConfigError(
                f"briefing.channel: required because the collector {name} is private; "
                f"choose from {', '.join(self.config.routes)}"
            )
        return collector

    @cached_property
    def _configured_brain(self) -> Brain:
        return build_block(Brain, self.config.brain, "brain")

    @cached_property
    def _configured_checks(self) -> dict[str, Check]:
        tables = get_default_checks() if self.config.checks is None else self.config.checks
        return build_tables(tables, build_check)

    @cached_property
    def _tasks(self) -> dict[str, ConfiguredTask]:
        tasks = build_tables(self.config.tasks, build_task)
        tasks |= self._file_extensions.tasks | self.extensions.tasks
        return {name: resolve_task_channel(name, task, self.config) for name, task in tasks.items()}

    def _validate_references(self) -> None:
        call_all([lambda: self.checks, lambda: self._tasks, lambda: self.tools, lambda: self.mcp_servers])
        call_all([lambda: self.ping_key, lambda: validate_ping_addresses(self.checks)])
        for name, task in self.conditional_tasks.items():
            if task.check and not set(task.check) & set("*?["):
                require_known(f"tasks.{name}.check", "check", [task.check], self.checks)
        for name, action in self.config.actions.items():
            literal_names = [check for check in action.checks if not set(check) & set("*?[")]
            require_known(f"actions.{name}.checks", "check", literal_names, self.checks)
        for name, access in self.config.peers.items():
            tools = [
                *sorted(BUILT_IN_TOOL_NAMES | QUERY_TOOL_NAMES | UNRESERVED_INSPECTION_TOOLS),
                *self.config.tools,
            ]
            require_known(f"peers.{name}.tools", "tool", access.tools, tools)
        if heartbeat := self.config.heartbeat:
            known = [*self.checks, *self.config.tools]
            require_known("heartbeat.gate", "check or tool", heartbeat.gate, known)

    def _validate_modules(self) -> None:
        for name, module in self.modules.items():
            if name == SELF_CHECK_NAME or name in self.checks:
                raise ConfigError(f"modules.{name}: this name is reserved or already used by a check")
            if module.channel is not None:
                require_known(f"modules.{name}.channel", "channel", [module.channel], self.config.routes)

    def _resolve_directories(self, paths: tuple[Path, ...]) -> tuple[Path, ...]:
        return tuple(Path(os.path.normpath(self.home.resolve_path(path))) for path in paths)

    def _validate_brain(self) -> object:
        table = self.config.brain
        return parse_block_reference(Brain, table, "brain") if "block" in table else self.brain

    def _validate_channel(self, name: str) -> object:
        table = self.config.routes[name].model_extra or {}
        if "block" in table:
            return parse_block_reference(Channel, table, f"channels.{name}")
        return self.get_channel(name)

    def _validate_collector(self, name: str) -> object:
        others = [BRIEFING, SECRETARY, *(other for other in self.config.collectors if other != name)]
        if to_file_name(name).casefold() in (to_file_name(other).casefold() for other in others):
            raise ConfigError(f"collectors.{name}: this name is reserved or too similar to another one")
        table = {key: value for key, value in self.config.collectors[name].items() if key != "type"}
        if "block" in table:
            return parse_block_reference(Collector, table, f"collectors.{name}")
        return self.build_collector(name)

    @cached_property
    def _file_extensions(self) -> Extensions:
        file = self.config.python
        return load_extensions(self.home.resolve_path(file)) if file else Extensions()

    def _get_saved_block[B: BaseModel](self, block_class: type[B], table: Table, key_path: str) -> B:
        if key_path not in self._saved_blocks:
            self._saved_blocks[key_path] = CachedBlock(
                lambda: register_secrets(load_block(self.home, self.config, block_class, table, key_path))
            )
        return self._saved_blocks[key_path].get_block()
