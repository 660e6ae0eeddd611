"""`pulse pause` and `pulse resume`."""

from datetime import timedelta
from typing import Annotated

from cyclopts import Parameter

from ..deployments.pause_state import push_pause_states, set_deployment_paused
from ..models.pause import parse_pause_duration
from ..tasks.orchestration.environment import Endpoint
from ..utils.pid_lock import get_running_pid
from .common import JsonFlag, open_runtime, print_json


def pause(
    deployment: str = "pulse",
    *,
    duration: Annotated[str | None, Parameter(name="--for")] = None,
    json: JsonFlag = False,
) -> None:
    """Pause a deployment, in Pulse and in Prefect. It stays paused across restarts.

    Parameters
    ----------
    deployment
        Pausing pulse stops the checks; pausing respond sends alerts without a diagnosis.
    duration
        Resume it after this long, such as 2h. A later pause or resume replaces the duration.
    """
    parsed_duration = None if duration is None else parse_pause_duration(duration)
    _apply_pause_state(deployment, paused=True, json=json, duration=parsed_duration)


def resume(deployment: str = "pulse", *, json: JsonFlag = False) -> None:
    """Resume a paused deployment.

    Parameters
    ----------
    deployment
        Such as pulse or respond.
    """
    _apply_pause_state(deployment, paused=False, json=json)


def _apply_pause_state(name: str, *, paused: bool, json: bool, duration: timedelta | None = None) -> None:
    runtime = open_runtime()
    endpoint = Endpoint.from_environment(runtime.home, runtime.config)
    result = set_deployment_paused(runtime, name, paused=paused, by="the command line", duration=duration)
    # A running Pulse updates Prefect within seconds. Without one, no local server is running either.
    sync_error = ""
    if get_running_pid(runtime.home) is None and not endpoint.is_local:
        sync_error = push_pause_states(runtime, endpoint)
    if json:
        end = {"until": result.until} if result.until else {}
        print_json([{"deployment": result.deployment, "paused": paused, "changed": result.changed} | end])
        return
    print(result.message)
    if sync_error:
        print(f"Prefect at {endpoint.ui_url} is unavailable: {sync_error}. The next `pulse up` updates it.")
