"""`pulse check`."""

from ..models.checks.readings import Status, get_worst_status
from ..models.common.base import PulseError
from ..models.common.config_errors import format_suggestion
from ..models.common.home import Home
from ..tasks.monitor.probe import probe_all
from ..tasks.runtime.context import Runtime
from .common import JsonFlag, print_json, print_table, render_status


def check(*names: str, json: JsonFlag = False) -> int:
    """Probe each check once. Nothing is stored or sent.

    Exits with 0 if all checks pass, 1 if any warns, and 2 if any fails or is unknown.

    Parameters
    ----------
    names
        The checks to probe. Default: all.
    """
    runtime = Runtime(Home.from_environment())
    runtime.resolved.validate_all(blocks=False)
    checks = runtime.resolved.checks
    for name in names:
        if name not in checks:
            raise PulseError(f"there is no check {name!r}{format_suggestion(name, checks)}")
    results = probe_all(runtime, {name: checks[name] for name in names or checks})
    if json:
        print_json({"name": row.name, "type": row.check.type, **row.reading.model_dump()} for row in results)
    else:
        rows = ((row.name, render_status(row.reading.status), row.reading.message) for row in results)
        print_table(("Check", "State", "Reading"), rows)
    worst_status = get_worst_status(*(result.reading.status for result in results))
    return 2 if worst_status.is_failing else int(worst_status is Status.WARN)
