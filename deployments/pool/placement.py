"""Assigns deployments to work queues, and rejects what a pool cannot run. It does not import Prefect."""

from collections.abc import Iterable, Iterator

from ...models.common.config_errors import ConfigError, format_suggestion
from ...models.deployment_names import AUDIT, BRIEFING, CLEANUP, CURATE, HEARTBEAT, PULSE
from ...models.pool import (
    SHARED_QUEUE,
    HostResourceKind,
    HostSettings,
    get_host_deployment_name,
    get_liveness_check_name,
)
from ...models.schedules.schedule import build_cron_schedules
from ...tasks.config.resolved_config import ResolvedConfig
from ..catalogue import DeploymentSpec, build_deployments


def build_pool_deployments(resolved: ResolvedConfig, pool: str) -> dict[str, DeploymentSpec]:
    """Return the catalogue with the pool's own `pulse` flow, and a monitor deployment for each host."""
    config, local = resolved.config, build_deployments(resolved)
    on_main_host = {BRIEFING, AUDIT, CURATE, CLEANUP}
    if config.tools or any(server.command for server in resolved.mcp_servers.values()):
        # Their tools run the user's commands, which must always see the same machine.
        on_main_host |= {HEARTBEAT, *resolved.scheduled_tasks}
    placed = {
        name: spec.model_copy(
            update={
                "entrypoint": f"{__package__}.entrypoints.{spec.entrypoint.split('.')[-2]}",
                "pool": pool,
                "queue": config.main_host if name in on_main_host else SHARED_QUEUE,
            }
        )
        for name, spec in local.items()
    }
    overrides = {
        "entrypoint": f"{__package__}.roll_call.pulse",
        "description": "Pausing it stops all checks. Run it to make every host probe its checks now. The run "
        "`liveness check` is postponed while any host is monitoring, and alerts you when none is.",
        "schedules": build_cron_schedules("7 4 * * *", config.timezone),
    }
    placed[PULSE] = placed[PULSE].model_copy(update=overrides)
    return placed | {
        get_host_deployment_name(host): _build_host_deployment(host, pool) for host in config.effective_hosts
    }


def _build_host_deployment(host: str, pool: str) -> DeploymentSpec:
    return DeploymentSpec(
        name=get_host_deployment_name(host),
        entrypoint=f"{__package__}.host_flow.monitor_host",
        description=f"Monitors {host}. Its `failover run` is postponed while a monitor run is alive.",
        when_paused=f"No check runs on {host}.",
        schedules=(),
        pool=pool,
        queue=host,
    )


def validate_placement(resolved: ResolvedConfig) -> None:
    """Raise one `ConfigError` that lists every setting that workers cannot run correctly."""
    if errors := [
        *_list_host_errors(resolved),
        *_list_name_conflicts(resolved),
        *_list_hub_dependencies(resolved),
    ]:
        raise ConfigError(*errors)


def _list_host_errors(resolved: ResolvedConfig) -> Iterator[str]:
    """Yield unmatched and duplicate host assignments. A typo would leave a check on the wrong machine."""
    hosts = resolved.config.hosts
    known: dict[HostResourceKind, Iterable[str]] = {
        "checks": resolved.checks,
        "modules": resolved.modules,
        "collectors": resolved.config.collectors,
    }
    for kind, names in known.items():
        for host, settings in hosts.items():
            for pattern in getattr(settings, kind):
                matcher = HostSettings.model_validate({kind: pattern})
                if not any(matcher.has_resource(kind, name) for name in names):
                    suggestion = format_suggestion(pattern, names)
                    yield f"hosts.{host}.{kind}: {pattern!r} matches nothing{suggestion}"
        for name in names:
            owners = [host for host, settings in hosts.items() if settings.has_resource(kind, name)]
            if len(owners) > 1:
                yield f"{kind}.{name}: the hosts {' and '.join(owners)} both list it; it can have only one"


def _list_name_conflicts(resolved: ResolvedConfig) -> Iterator[str]:
    for host in resolved.config.effective_hosts:
        if (name := get_liveness_check_name(host)) in resolved.checks or name in resolved.modules:
            yield f"{name}: this name is reserved for the liveness check of the host {host}"
        if (name := get_host_deployment_name(host)) in resolved.scheduled_tasks:
            yield f"tasks.{name}: this name is reserved for the deployment that monitors {host}"


def _list_hub_dependencies(resolved: ResolvedConfig) -> Iterator[str]:
    config = resolved.config
    for key_path in (
        *(f"channels.{name}" for name, route in config.channels.items() if route.is_peer),
        *(f"checks.{name}" for name, check in resolved.checks.items() if check.type == "peer"),
        *(f"peers.{name}" for name in config.peers),
    ):
        yield f"{key_path}: this needs the hub of `pulse up`, and workers run none"
