"""`pulse why`."""

from typing import Annotated

from cyclopts import Parameter, validators

from ..deployments.catalogue import build_deployments
from ..models.common.times import get_utc_now
from ..tasks.operations.why import explain_name, resolve_names
from ..tasks.pool import is_deployed
from ..utils.pid_lock import get_running_pid
from .common import JsonFlag, console, open_runtime, print_json, print_line
from .events import print_events


def why(
    name: str | None = None,
    *,
    last: Annotated[int, Parameter(alias="-n", validator=validators.Number(gte=0, lte=10**9))] = 15,
    json: JsonFlag = False,
) -> None:
    """Show the current state of something, and why its notifications were sent or suppressed.

    Parameters
    ----------
    name
        A check, incident number, module, path, collector, channel, peer or deployment, or hub or brain.
        Default: the open incidents.
    last
        How many of its latest events to show.
    """
    runtime, now = open_runtime(), get_utc_now()
    deployments = build_deployments(runtime.resolved)
    is_running = get_running_pid(runtime.home) or is_deployed(runtime)
    for index, subject in enumerate(resolve_names(runtime, name)):
        result = explain_name(runtime, subject, now, deployments=deployments, last=last, redact_private=False)
        reasons = result.reasons if is_running else ["Pulse is not running.", *result.reasons]
        if json:
            print_json([{"kind": "summary", "name": subject, "reasons": reasons}])
            print_json({"kind": "event", **event.model_dump()} for event in result.events)
            continue
        print_line("\n".join(["", *reasons] if index else reasons))
        if result.events:
            console.print()
            print_events(result.events, runtime.config.timezone, show_subjects=False)
