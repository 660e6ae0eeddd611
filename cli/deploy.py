"""`pulse deploy`."""

import shlex
from typing import Annotated

from cyclopts import Parameter

from ..models.common.base import PulseError
from ..models.common.home import Home
from ..models.pool import HOST_VARIABLE, SHARED_QUEUE
from ..tasks.runtime.context import Runtime
from .common import JsonFlag, open_runtime, print_json, print_table
lazy from ..deployments.pool import deploying


def deploy(
    *,
    pool: str | None = None,
    withdraw: Annotated[bool, Parameter(negative="")] = False,
    json: JsonFlag = False,
) -> None:
    """Run Pulse on the workers of a Prefect work pool, with PostgreSQL. Run it again after each edit.

    It stores the configuration in the database and the secrets in a Block, and registers every deployment
    on the server in PREFECT_API_URL. Pauses are kept.

    Parameters
    ----------
    pool
        A process work pool. It is created if it is missing.
    withdraw
        Stop the monitor runs, and delete the deployments and the Block. The history is kept.
    """
    if bool(pool) == withdraw:
        raise PulseError("pass either --pool NAME or --withdraw")
    runtime = Runtime(Home.from_environment()) if pool else open_runtime()

    if not pool:
        changed = deploying.withdraw_from_pool(runtime)
        if json:
            print_json([{"withdrawn": changed}])
        else:
            print(
                "Pulse was withdrawn; its monitor runs stop in seconds."
                if changed
                else "Nothing is deployed."
            )
        return
    deployed = deploying.deploy_to_pool(runtime, pool).values()
    if json:
        print_json({"deployment": spec.name, "pool": pool, "queue": spec.queue} for spec in deployed)
        return
    print_table(("Deployment", "Queue"), ((spec.name, spec.queue or "") for spec in deployed))
    print("\nEach host needs one worker, with PREFECT_API_URL and PULSE_DATABASE_URL set:")
    for host in runtime.config.effective_hosts:
        command = f"prefect worker start --pool {shlex.quote(pool)} -q {host} -q {SHARED_QUEUE}"
        print(f"  {HOST_VARIABLE}={host} {command}")
    if runtime.config.python:
        print(f"Each worker also needs its own copy of {runtime.config.python}.")
    if not runtime.config.channels:
        print("No channel is configured, so alerts are printed in a worker's output.")
