"""User-defined checks and LLM tasks written in Python."""

import inspect
import runpy
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel

from ...models.alerts.conditional_tasks import ConditionalTask
from ...models.common.config_errors import ConfigError, validate_table
from ...models.common.text import format_exception
from ...models.config.settings import validate_name
from ...models.relevance.module import Module
from ...models.schedules.scheduled_tasks import ScheduledTask
from ..checks import Check, get_check_class
from .task_tables import ConfiguredTask

if TYPE_CHECKING:  # not lazy: a dataclass resolves its field types, which would import Prefect
    from ...blocks.brain import Brain


class CheckType(StrEnum):
    CONDITIONAL = "conditional"
    SCHEDULED = "scheduled"


@dataclass
class PulseCheck:
    """A check without LLM calls: a function that returns `{"status": "ok" | "warn" | "error", ...}`."""

    name: str
    check_func: Callable[[], Any]
    interval_seconds: float | None = None
    """Default: the `pulse_interval` of its `PulseBrain`, or a minute."""
    timeout_seconds: float | None = None
    severity: str | None = None
    depends_on: tuple[str, ...] | list[str] | str = ()


@dataclass
class BrainTask:
    """An LLM prompt that runs on a schedule or when `condition_func` becomes true."""

    name: str
    check_type: CheckType
    prompt_template: str
    condition_func: Callable[[dict[str, Any]], object] | None = None
    check: str | None = None
    """The name or glob of the checks whose data is evaluated. Default: every check."""
    schedule_time: str | None = None
    interval_seconds: float | None = None
    cron: str | None = None
    only_if_changed: bool = False
    send_to_platform: str | None = None
    """The name or the type of a channel in the configuration."""
    send_to_channel: str | None = None
    """A conversation in that channel. For a conditional task it must be a configured one."""


@dataclass(frozen=True)
class Extensions:
    checks: dict[str, Check] = field(default_factory=dict[str, Check])
    tasks: dict[str, ConfiguredTask] = field(default_factory=dict[str, ConfiguredTask])
    brain: Brain | None = None
    modules: dict[str, Module] = field(default_factory=dict[str, Module])
    watch_dirs: tuple[Path, ...] = ()
    receives_all_signals: bool = False
    """Whether a handler receives every signal, including those that match no module."""

    def with_module(self, name: str, fingerprint: Module | Mapping[str, object]) -> Extensions:
        """Return a copy with the module added. Relative directories resolve from the working directory."""
        table = dict(fingerprint)
        table.pop("module_id", None)
        module = _build_model(Module, table, f"the module {name!r}")
        directories = tuple(path.expanduser().absolute() for path in module.watch_directories)
        module = module.model_copy(update={"watch_directories": directories})
        return replace(self, modules=self.modules | {validate_name(name): module})

    def with_check(self, check: PulseCheck, default_interval: float | None = None) -> Extensions:
        table = {
            "type": "python",
            "function": check.check_func,
            "every": default_interval if check.interval_seconds is None else check.interval_seconds,
            "timeout": check.timeout_seconds,
            "severity": check.severity,
            "depends_on": check.depends_on,
        }
        instance = _build_model(get_check_class("python"), table, f"the check {check.name!r}")
        return replace(self, checks=self.checks | {validate_name(check.name): instance})

    def with_task(self, task: BrainTask) -> Extensions:
        is_scheduled = CheckType(task.check_type) is CheckType.SCHEDULED
        instance = _build_scheduled_task(task) if is_scheduled else _build_conditional_task(task)
        return replace(self, tasks=self.tasks | {validate_name(task.name): instance})


def _build_scheduled_task(task: BrainTask) -> ScheduledTask:
    if [task.schedule_time, task.interval_seconds, task.cron].count(None) != 2:
        raise ValueError(f"the task {task.name!r} needs one of schedule_time, interval_seconds and cron")
    table = {
        "at": task.schedule_time,
        "every": task.interval_seconds,
        "cron": task.cron,
        "prompt": task.prompt_template,
        "only_if_changed": task.only_if_changed,
        "channel": task.send_to_platform,
        "address": task.send_to_channel,
    }
    return _build_model(ScheduledTask, table, f"the task {task.name!r}")


def _build_conditional_task(task: BrainTask) -> ConditionalTask:
    if task.condition_func is None:
        raise ValueError(f"the conditional task {task.name!r} needs a condition_func")
    try:
        inspect.signature(task.condition_func).bind({})
    except TypeError:
        raise ValueError(f"the condition_func of {task.name!r} must take one argument, the data") from None
    channel = task.send_to_channel or task.send_to_platform
    condition, prompt = task.condition_func, task.prompt_template
    return ConditionalTask(when=condition, prompt=prompt, check=task.check, channel=channel)


def _build_model[M: BaseModel](model: type[M], table: Mapping[str, object], label: str) -> M:
    try:
        return validate_table(model, {key: value for key, value in table.items() if value is not None})
    except ConfigError as error:
        raise ValueError(f"{label}: {'; '.join(error.problems)}") from None


def load_extensions(file: Path) -> Extensions:
    if str(file.parent) not in sys.path:
        sys.path.append(str(file.parent))  # so that it can import sibling modules
    extensions = Extensions()
    try:
        namespace = runpy.run_path(str(file), run_name="pulse_custom")
        for check in namespace.get("CUSTOM_PULSE_CHECKS", ()):
            extensions = extensions.with_check(check)
        for task in namespace.get("CUSTOM_BRAIN_TASKS", ()):
            extensions = extensions.with_task(task)
    except (Exception, SystemExit) as error:
        raise ConfigError(f"python: failed to load {file}: {format_exception(error)}") from error
    return extensions
