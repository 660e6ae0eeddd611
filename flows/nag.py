"""The `nag` flow."""

from ..models.common.run_result import RunResult
from ..models.common.times import get_utc_now
from ..models.deployment_names import NAG
from ..tasks.nag.reminders import send_reminders
from ..tasks.runtime.context import Runtime
from ._flow import pulse_flow


@pulse_flow(NAG)
def nag() -> RunResult:
    """Send the reminders that are due, as one notification for each destination."""
    return send_reminders(Runtime.get_current(), get_utc_now())
