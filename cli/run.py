"""`pulse run`."""

import sys
from contextlib import redirect_stdout
from typing import Annotated, Any

from cyclopts import Parameter
from pydantic_core import from_json

from ..deployments.catalogue import find_deployment
from ..deployments.server.shared_imports import prefork_server
from ..models.common.base import PulseError
from ..models.common.text import format_count
from ..models.common.times import SECOND
from ..tasks.pool import is_served
from .common import JsonFlag, console, open_runtime, print_json, sanitize_text
from .process import install_signal_handlers, log_to_terminal, schedule_exit
lazy from ..deployments.runner.run_once import run_once

SEND_TIMEOUT = 30 * SECOND


def run(
    flow: str,
    *,
    param: Annotated[tuple[str, ...], Parameter(alias="-p", negative="", json_list=False)] = (),
    json: JsonFlag = False,
) -> int:
    """Run a flow now, send what it queued, and exit. It works with or without `pulse up`.

    Exits with 0 if the flow completed, 1 if it did not, 2 for a usage or configuration error, and 3 if a
    notification could not be sent.

    Parameters
    ----------
    flow
        The name of a deployment, such as pulse or upkeep.
    param
        A parameter of the flow, as NAME=VALUE. May be repeated.
    """
    prefork_server()
    runtime = open_runtime()
    deployment, parameters = find_deployment(runtime.resolved, flow), dict(map(_parse_parameter, param))
    install_signal_handlers()
    log_to_terminal()
    if not is_served(runtime):
        runtime.resolved.validate_all()

    # The terminal channel writes to stdout, which --json reserves for data.
    with redirect_stdout(sys.stderr if json else sys.stdout):
        result = run_once(runtime, deployment, parameters, SEND_TIMEOUT, _print_stderr)
    if json:
        print_json([result])
    else:
        summary = f"{result.deployment}: {result.state}. {result.message}".strip()
        console.print(sanitize_text(summary, "green" if result.succeeded else "red"), soft_wrap=True)
    if result.unsent:
        _print_stderr(f"{format_count(result.unsent, 'notification')} could not be sent; see `pulse status`.")
    code = 1 if not result.succeeded else 3 if result.unsent else 0
    schedule_exit(code)
    return code


def _parse_parameter(argument: str) -> tuple[str, Any]:
    """Parse NAME=VALUE. As in `prefect deployment run`, the value is JSON if valid, else a string."""
    name, separator, value = argument.partition("=")
    if not (separator and name.strip()):
        raise PulseError(f"--param takes NAME=VALUE, not {argument!r}")
    try:
        return name.strip(), from_json(value)
    except ValueError:
        return name.strip(), value


def _print_stderr(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
