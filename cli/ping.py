"""`pulse ping`"""

import sys
from typing import Annotated

from cyclopts import Parameter

from ..models.checks.pings import Ping, PingKind
from ..models.common.base import PulseError
from ..models.common.times import get_utc_now
from ..tasks.operations.pings import get_ping_url, record_ping
from .common import open_runtime

_Flag = Annotated[bool, Parameter(negative="")]


def ping(
    name: str,
    exit_code: int = 0,
    *,
    fail: _Flag = False,
    start: _Flag = False,
    message: Annotated[str, Parameter(alias="-m", allow_leading_hyphen=True)] = "",
    url: _Flag = False,
    rotate: _Flag = False,
) -> None:
    """Report that a cron job has run, as in `backup.sh; pulse ping backup $?`. Prints nothing.

    Parameters
    ----------
    name
        A check of the type ping.
    exit_code
        The job's exit code. A non-zero code fails the check until the next successful ping.
    fail
        The same as an exit code of 1.
    start
        Report the start of a run, so that its duration is measured.
    message
        Text to show with the ping, such as the job's last line of output.
    url
        Send no ping. Print the secret URL at which a job sends pings over HTTP.
    rotate
        With --url: generate a new URL, and revoke the previous one.
    """
    exit_code = exit_code or int(fail)
    if url and (exit_code or start or message):
        raise PulseError("--url sends no ping, so it takes no exit code, --fail, --start or --message")
    if rotate and not url:
        raise PulseError("--rotate requires --url")
    if start and exit_code:
        raise PulseError("--start takes no exit code or --fail; send those when the run ends")
    runtime = open_runtime()
    if not url:
        kind = PingKind.START if start else PingKind.END
        record_ping(runtime, name, Ping(at=get_utc_now(), kind=kind, exit_code=exit_code, message=message))
        return
    print(get_ping_url(runtime, name, rotate=rotate))
    web = runtime.config.web
    if not web.enabled:
        print("Nothing serves this URL; remove `enabled = false` under [web].", file=sys.stderr)
    elif not web.public_url and sys.stdout.isatty():
        print("For a job on another machine, set `host` and `public_url` under [web].", file=sys.stderr)
