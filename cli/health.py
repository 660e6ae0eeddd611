"""`pulse health`."""

from ..models.common.times import get_utc_now
from ..tasks.operations.health import find_health_error
from .common import open_runtime, print_line


def health() -> int:
    """Exit with 0 if Pulse is running its checks, and with 1 if not. A failing check does not count."""
    error = find_health_error(open_runtime(), get_utc_now())
    print_line(error or "Pulse is running.")
    return 1 if error else 0
