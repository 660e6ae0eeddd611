"""The deployments that a configuration defines. It does not import Prefect."""

from collections.abc import Iterator
from datetime import time
from pkgutil import resolve_name
from typing import Any

from pydantic import Field
lazy from prefect import Flow

from ..models import deployment_names as names
from ..models.common.base import Model, PulseError
from ..models.common.config_errors import format_suggestion
from ..models.config.settings import Config
from ..models.schedules.schedule import (
    Schedule,
    build_cron_schedules,
    build_daily_schedules,
    build_interval_schedules,
)
from ..tasks.config.resolved_config import ResolvedConfig

_REQUIRED_SECTIONS = {
    names.HEARTBEAT: "[heartbeat]",
    names.CURATE: "[curate]",
    names.BRIEFING: "[collectors.NAME]",
    names.SCORING: "[modules.NAME]",
}


class DeploymentSpec(Model):
    name: str
    entrypoint: str
    """The flow, as `module.function`."""
    description: str
    when_paused: str
    """A sentence that describes the effect of pausing it."""
    schedules: tuple[Schedule, ...]
    """Never empty: Prefect's UI can pause a deployment only through its schedule's toggle."""
    parameters: dict[str, Any] = {}
    enabled: bool | None = Field(default=None, exclude=True)
    """The configuration's `enabled` value, if any. Changing it sets the paused flag."""
    concurrency_limit: int = 1
    """The maximum number of concurrent runs from Prefect's queue."""
    pool: str | None = None
    queue: str | None = None
    """The work queue that `pulse deploy` assigns."""

    def load_flow(self) -> Flow[..., Any]:
        return resolve_name(self.entrypoint)


def build_deployments(resolved: ResolvedConfig) -> dict[str, DeploymentSpec]:
    return {deployment.name: deployment for deployment in _iter_deployments(resolved)}


def find_deployment(resolved: ResolvedConfig, name: str) -> DeploymentSpec:
    """Return the deployment `name`, ignoring case. Prefect's form, `pulse/pulse`, is also accepted."""
    normalized_name = name.strip().rpartition("/")[2].casefold()
    for deployment in _iter_deployments(resolved):
        if deployment.name.casefold() == normalized_name:
            return deployment
    if section := _REQUIRED_SECTIONS.get(normalized_name):
        raise PulseError(f"there is no {normalized_name} deployment until pulse.toml has a {section} section")
    raise PulseError(f"there is no deployment {name!r}{format_suggestion(name, build_deployments(resolved))}")


def _iter_deployments(resolved: ResolvedConfig) -> Iterator[DeploymentSpec]:
    """Yield the user's tasks last, so that finding a built-in deployment runs none of the user's Python."""
    config = resolved.config
    yield from _iter_standard_deployments(config)
    yield from _iter_optional_deployments(config)
    if resolved.modules:
        yield DeploymentSpec(
            name=names.SCORING,
            entrypoint="prefect_pulse.flows.scoring.scoring",
            description="Scores signals and trains on labels. It shows the "
            "[recent scores](/v2/artifacts/key/pulse-scores) and each module's learning curve. "
            "Run it with `signals` to submit signals from the network.",
            when_paused="Signals and labels are queued until it is resumed.",
            schedules=build_cron_schedules("37 4 * * *", config.timezone),
            concurrency_limit=4,
        )
    for name, task in resolved.scheduled_tasks.items():
        yield DeploymentSpec(
            name=name,
            entrypoint="prefect_pulse.flows.scheduled.scheduled_task",
            description="A scheduled task: calls the LLM with its prompt, and sends the response.",
            when_paused="The task does not run.",
            schedules=task.build_schedules(config.timezone),
            parameters={"task": name},
        )


def _iter_standard_deployments(config: Config) -> Iterator[DeploymentSpec]:
    zone = config.timezone
    yield DeploymentSpec(
        name=names.PULSE,
        entrypoint="prefect_pulse.flows.pulse.pulse",
        description="Each hourly monitor run shows the [status table](/v2/artifacts/key/pulse-status), "
        "the [open incidents](/v2/artifacts/key/pulse-incidents) and the "
        "[cost chart](/v2/artifacts/key/pulse-cost). Run it to probe every check now.",
        when_paused="No check runs until it is resumed.",
        schedules=build_cron_schedules("0 * * * *", zone),
    )
    yield DeploymentSpec(
        name=names.RESPOND,
        entrypoint="prefect_pulse.flows.respond.respond",
        description="Diagnoses alerts with the LLM. Each run shows its tool calls, diagnosis and cost. "
        "The scheduled run only processes diagnosis requests that are still pending.",
        when_paused="Alerts are sent without a diagnosis.",
        schedules=build_cron_schedules("47 4 * * *", zone),
        concurrency_limit=4,
    )
    yield DeploymentSpec(
        name=names.UPKEEP,
        entrypoint="prefect_pulse.flows.upkeep.upkeep",
        description="Deletes expired data from Pulse's database and from Prefect's.",
        when_paused="Both databases grow until it is resumed.",
        schedules=build_cron_schedules("17 4 * * *", zone),
    )
    yield DeploymentSpec(
        name=names.CLEANUP,
        entrypoint="prefect_pulse.flows.cleanup.cleanup",
        description="Measures the [caches](/v2/artifacts/key/pulse-caches) of brew, npm, pip, Chrome and "
        "Playwright. It deletes only from those in `cleanup.delete`.",
        when_paused="No cache is measured or cleaned.",
        schedules=build_cron_schedules(config.cleanup.cron, zone),
    )
    yield DeploymentSpec(
        name=names.NAG,
        entrypoint="prefect_pulse.flows.nag.nag",
        description="Sends reminders of your commitments, with no LLM call. It runs whenever a reminder is "
        "due; the yearly schedule only provides the pause toggle.",
        when_paused="No reminder is sent. Those that become due are sent as one notification on resume.",
        schedules=build_cron_schedules("0 12 1 1 *", zone),
    )
    yield DeploymentSpec(
        name=names.INTAKE,
        entrypoint="prefect_pulse.flows.intake.intake",
        description="Creates incidents from a Prefect event, or from an Alertmanager, Grafana or custom "
        "webhook body. Run it with `body`; the yearly schedule only provides the pause toggle.",
        when_paused="Webhooks get HTTP 503, and their incidents send no reminders.",
        schedules=build_cron_schedules("0 12 1 1 *", zone),
        concurrency_limit=8,
    )
    yield DeploymentSpec(
        name=names.AUDIT,
        entrypoint="prefect_pulse.flows.audit.audit",
        description="Finds noisy checks, source drift and errors in the vault, and "
        "[recommends](/v2/artifacts/key/pulse-audit) changes. It changes nothing.",
        when_paused="The audit does not run.",
        schedules=build_cron_schedules(config.audit.cron, zone),
    )


def _iter_optional_deployments(config: Config) -> Iterator[DeploymentSpec]:
    zone = config.timezone
    if heartbeat := config.heartbeat:
        yield DeploymentSpec(
            name=names.HEARTBEAT,
            entrypoint="prefect_pulse.flows.heartbeat.heartbeat",
            description="Calls the LLM with `heartbeat.md`, and notifies you if it finds a problem.",
            when_paused="The heartbeat makes no calls.",
            schedules=build_interval_schedules(heartbeat.every, heartbeat.active_hours, zone),
            enabled=heartbeat.enabled,
        )
    if config.collectors:
        yield DeploymentSpec(
            name=names.BRIEFING,
            entrypoint="prefect_pulse.flows.briefing.briefing",
            description="Runs the collectors, and sends the [briefing](/v2/artifacts/key/briefing) with the "
            "system summary. See each [collector's status](/v2/artifacts/key/pulse-collectors). "
            "Run it with `reset` to close a circuit breaker.",
            when_paused="Nothing is collected, and no morning briefing is sent.",
            schedules=build_daily_schedules(config.briefing_time or time(8), zone),
            enabled=config.briefing_time is not None,
        )
    for name, part, time_of_day in (
        (names.MORNING_BRIEFING, "morning", None if config.collectors else config.digests.morning),
        (names.EVENING_SUMMARY, "evening", config.digests.evening),
    ):
        if time_of_day is not None:
            yield DeploymentSpec(
                name=name,
                entrypoint="prefect_pulse.flows.digest.digest",
                description="Summarizes incidents, warnings, logs, disks, tasks and cost, if any changed.",
                when_paused="This digest is not sent.",
                schedules=build_daily_schedules(time_of_day, zone),
                parameters={"part": part},
            )
    if config.curate:
        yield DeploymentSpec(
            name=names.CURATE,
            entrypoint="prefect_pulse.flows.curate.curate",
            description="Uses the LLM to turn finished Claude Code transcripts into notes in the vault.",
            when_paused="No transcript is sent to the LLM until it is resumed.",
            schedules=build_cron_schedules(config.curate.cron, zone),
        )
