"""`pulse breaker`."""

from cyclopts import App

from ..models.common.times import get_utc_now
from ..tasks.briefing.circuit_breaker import reset_breaker
from .common import console, open_runtime, sanitize_text

app = App(name="breaker", help="Reset a collector's circuit breaker.", help_format="plaintext")


@app.command
def reset(name: str, /) -> None:
    """Close a collector's circuit breaker. `pulse status` shows the state of each.

    Parameters
    ----------
    name
        The collector's name.
    """
    runtime = open_runtime()
    with runtime.store.write_transaction() as db:
        message = reset_breaker(runtime, db, name, get_utc_now(), by="the command line")
    console.print(sanitize_text(message), soft_wrap=True)
