"""`pulse doctor`."""

from ..models.common.base import PulseError
from ..models.common.home import Home
from ..tasks.doctor import run_diagnostics
from .common import JsonFlag, print_json, print_table, render_status


def doctor(
    *, send: bool = False, channel: str | None = None, call_llm: bool = False, json: JsonFlag = False
) -> int:
    """Test the configuration, each check, the LLM and the channels. By default, it costs nothing.

    Exits with 2 if a problem prevents checks, diagnoses or notifications.

    Parameters
    ----------
    send
        Also deliver a test notification to each channel. Otherwise nothing is sent.
    channel
        With --send, deliver only to this channel.
    call_llm
        Also send one call to each model that may cost money. It counts toward the budget.
    """
    if channel and not send:
        raise PulseError("--channel requires --send")
    results = run_diagnostics(
        Home.from_environment(), send=send, channels=[channel] if channel else (), call_llm=call_llm
    )
    if json:
        print_json(result._asdict() for result in results)
    else:
        rows = ((result.subject, render_status(result.status), result.text) for result in results)
        print_table(("Component", "State", "Result"), rows)
    return 2 if any(result.status.is_failing for result in results) else 0
