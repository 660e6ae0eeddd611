"""`pulse action`"""

import getpass
import os
import sys
from contextlib import redirect_stdout
from typing import Annotated

from cyclopts import Parameter, validators

from ..models.actions.formatting import format_offer_command
from ..models.actions.runs import ActionRun, Outcome, VerificationResult
from ..models.common.times import get_utc_now
from ..store import StoreError
from ..tasks.actions.runner import ActionRunner
from ..tasks.operations import actions
from ..tasks.pool import is_served
from ..tasks.runtime.context import Runtime
from .common import JsonFlag, open_runtime, print_json, print_line
from .process import install_signal_handlers
lazy from ..tasks.foreground_actions import follow_run

_INTERNAL_FIELDS = {"fingerprint", "is_reported", "owner", "recovery_timeout", "timeout"}


def action(
    name: str | None = None,
    /,
    *,
    check: str | None = None,
    attempt: Annotated[int, Parameter(validator=validators.Number(gte=1))] = 1,
    json: JsonFlag = False,
) -> int:
    """Approve an action for its open incident, and wait for the result. It works with or without `pulse up`.

    Exits with 0 if the check passes afterwards, 1 if it still fails or the command failed, 2 if nothing was
    approved, and 3 if the result is unknown.

    Parameters
    ----------
    name
        The action. Default: list the actions.
    check
        The check whose incident it is for, if several are open.
    attempt
        The number of the attempt. Each runs at most once for an incident, so a second run needs 2.
    """
    runtime = open_runtime()
    ActionRunner(runtime).advance_runs()  # settles the runs that a dead process left active
    if name is None:
        _print_actions(runtime, json)
        return 0
    if not is_served(runtime):
        runtime.resolved.validate_all()
    by = f"{_get_user_name()} on the command line"
    run, is_new = actions.approve_by_name(runtime, name, check, attempt, now=get_utc_now(), by=by)
    if is_new:
        print(f"Approved for incident #{run.incident_id} of {run.check}: {run.command}", file=sys.stderr)
    else:
        print(f"Attempt {attempt} was already approved; nothing more was started.", file=sys.stderr)
    install_signal_handlers()
    # The terminal channel writes to stdout, which is reserved for the result.
    with redirect_stdout(sys.stderr):
        try:
            run = follow_run(runtime, run, lambda current: print(f"{current.headline}…", flush=True))
        except KeyboardInterrupt:
            print("Interrupted. The approval is not withdrawn; `pulse events --type action` has the result.")
            return 130
        except StoreError as error:
            print(f"The result is unknown: {error}")
            return 3
    _print_result(runtime, run, json)
    return _get_exit_code(run) if is_new else 2


def _get_user_name() -> str:
    try:
        return getpass.getuser()
    except OSError:  # a container may run with a UID that has no passwd entry
        return f"UID {os.getuid()}"


def _get_exit_code(run: ActionRun) -> int:
    if run.outcome is Outcome.UNKNOWN or run.verification is VerificationResult.UNVERIFIED:
        return 3
    return (
        0
        if run.verification
        in (VerificationResult.FIXED, VerificationResult.PASSING, VerificationResult.ALREADY_PASSING)
        else 1
    )


def _print_result(runtime: Runtime, run: ActionRun, json: bool) -> None:
    if json:
        print_json([run.model_dump(exclude=_INTERNAL_FIELDS)])
        return
    if run.output:
        print_line(run.output)
    print_line(f"{run.headline}. {run.explanation}", "red" if _get_exit_code(run) else "green")
    if command := actions.find_next_command(runtime, run):
        print_line(f"To run it again: {command}", "dim")


def _print_actions(runtime: Runtime, json: bool) -> None:
    summaries = actions.list_actions(runtime)
    if json:
        print_json(
            {
                "name": summary.name,
                "command": summary.action.masked_command,
                **summary.action.model_dump(include={"checks", "description"}),
                "offers": [
                    {
                        "incident_id": offer.incident.id,
                        "check": offer.incident.check,
                        "attempt": offer.attempt,
                    }
                    for offer in summary.offers
                ],
                "active_runs": [run.model_dump(exclude=_INTERNAL_FIELDS) for run in summary.active_runs],
            }
            for summary in summaries
        )
        return
    if not summaries:
        print_line("No action is configured. Add an [actions.NAME] table with `command` and `checks`.")
    for summary in summaries:
        settings = summary.action
        print_line(f"{summary.name} (for {', '.join(settings.checks)})", "bold")
        states = [
            *(f"{run.headline}. {run.explanation}" for run in summary.active_runs),
            *(
                f"Available for incident #{offer.incident.id}: {format_offer_command(offer)}"
                for offer in summary.offers
            ),
        ]
        for line in (
            settings.description,
            f"$ {settings.masked_command}",
            *(states or ["No incident is open."]),
        ):
            if line:
                print_line(f"  {line}")
