"""Builds `[tasks.NAME]` tables and resolves their channels."""

from ...models.alerts.conditional_tasks import ConditionalTask
from ...models.common.config_errors import ConfigError, format_unknown_name, validate_table
from ...models.config.settings import Config, Table
from ...models.deployment_names import BUILTIN_DEPLOYMENTS
from ...models.schedules.schedule import ScheduleSettings
from ...models.schedules.scheduled_tasks import ScheduledTask

ConfiguredTask = ConditionalTask | ScheduledTask


def build_task(name: str, table: Table) -> ConfiguredTask:
    schedule_keys = table.keys() & ScheduleSettings.model_fields.keys()
    if "when" in table and schedule_keys:
        raise ConfigError(f"tasks.{name}: set either a condition (when) or a schedule ({min(schedule_keys)})")
    if "when" in table or not schedule_keys:
        return validate_table(ConditionalTask, table, "tasks", name, extra_keys=ScheduleSettings.model_fields)
    return validate_table(ScheduledTask, table, "tasks", name)


def resolve_task_channel(name: str, task: ConfiguredTask, config: Config) -> ConfiguredTask:
    """Return `task` with its channel, given by name, conversation address or type, resolved to a name."""
    if isinstance(task, ScheduledTask):
        if name.casefold() in BUILTIN_DEPLOYMENTS:
            raise ConfigError(f"tasks.{name}: this name is reserved for a built-in deployment")
        if set(name) & set("/%&<>"):
            raise ConfigError(f"tasks.{name}: a deployment name cannot contain / % & < or >")
        if task.address and (owning_channel := _find_channel(task.address, config)):
            return task.model_copy(update={"channel": owning_channel, "address": ""})
    if not task.channel:
        return task
    of_type = (route_name for route_name, route in config.routes.items() if route.type == task.channel)
    if not (channel := _find_channel(task.channel, config) or next(of_type, None)):
        problem = format_unknown_name("channel", task.channel, config.routes)
        raise ConfigError(f"tasks.{name}.channel: {problem}")
    return task.model_copy(update={"channel": channel})


def _find_channel(name_or_address: str, config: Config) -> str | None:
    if name_or_address in config.routes:
        return name_or_address
    for name, route in config.routes.items():
        if name_or_address in (str((route.model_extra or {}).get(key)) for key in ("channel", "chat_id")):
            return name
    return None
